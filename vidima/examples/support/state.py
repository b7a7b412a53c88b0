"""The state of a ticket's thread."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from vidima import Append, Input, Passage, PolicyResult, Replace, State, Sum

Intent = Literal[
    "fraud", "lost_or_stolen", "refund", "fees", "top_up", "cash", "exchange", "transfer", "identity", "card_payment",
    "card", "account", "other",
]  # fmt: skip


class Classification(BaseModel):
    intent: Intent


class Reply(BaseModel):
    text: str = Field(min_length=1)
    refund_usd: Decimal = Field(default=Decimal(0), ge=0, lt=1_000_000, decimal_places=2)
    citations: tuple[str, ...] = ()


class Ticket(State):
    text: Input[str] = Input(help="The customer's message.")
    intent: Replace[Intent]
    passages: Append[Passage]
    feedback: Append[str]
    reply: Replace[Reply]
    drafts: Sum[int]
    policy: Replace[PolicyResult]
    refunded_usd: Replace[Decimal]
