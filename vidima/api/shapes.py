"""What several operations take or give."""

from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from workflow.rules.words import Status, StepStatus

# Already text, in the one spelling that commands print too.
Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]


class Body(BaseModel):
    """A misspelt name is refused, not dropped."""

    model_config = ConfigDict(extra="forbid")


class Cost(BaseModel):
    usd: str | None = Field(description="Decimal text, or null if a model's price is unknown.")
    model_input_tokens: int
    model_output_tokens: int
    tool_calls: int


class Summary(BaseModel):
    id: UUID
    flow: str
    version: int
    status: Status
    reason: str = Field(description="Why it has that status, in a sentence.")
    outcome: Literal["approved", "rejected", "expired"] | None = Field(
        description="How its last gate ended. Null if it met none, or if that gate has not ended in one of these ways."
    )
    current_nodes: list[str]
    branch_path: list[str] = Field(description="The nodes visited so far.")
    facts: dict[str, Any]
    cost: Cost
    created_at: Time
    finished_at: Time | None


class Step(BaseModel):
    """One attempt at one visit of a node."""

    step_id: str
    node: str
    visit: int
    item: int | None = Field(description="Its index, inside a map.")
    attempt: int
    status: StepStatus
    reason: str
    trigger: str | None
    policy: str
    started_at: Time
    finished_at: Time | None
    input_ref: str
    output_ref: str | None
    error_ref: str | None
    prompt_version: str | None
    model: str | None
    tool_name: str | None
    tool_version: str | None
    idempotency_key: str | None
    cost: Cost


class Unread(BaseModel):
    """A value that was sent, and that no wait has taken."""

    wait: str
    value: Any = Field(description="Null once erased.")
    sent_by: str
    sent_at: Time


class Details(Summary):
    state: dict[str, Any] = Field(description="Every field that is set, inputs included. Empty once erased.")
    steps: list[Step] = Field(description="Oldest first.")
    unread: list[Unread] = Field(description="Oldest first.")
