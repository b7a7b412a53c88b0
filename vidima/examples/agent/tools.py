"""What the model can do. Whose account it is comes from the thread's input, where no message can change it."""

from decimal import Decimal
from typing import Annotated

from pydantic import Field

from vidima import Context, NotPerformed, tool
from vidima.examples.services import client as services

from .state import Dispute
from .statements import STATEMENTS, Payment


@tool(version="1", price="0.0005")
def list_payments(dispute: Dispute) -> list[Payment]:
    """The customer's recent card payments."""
    return STATEMENTS[dispute.customer]


@tool(version="1")
def refund(
    payment_id: str,
    amount_usd: Annotated[Decimal, Field(gt=0, decimal_places=2)],
    reason: str,
    dispute: Dispute,
    ctx: Context,
) -> str:
    """Pay back all or part of one payment. A colleague approves it first, and reads your reason."""
    payment = next((each for each in STATEMENTS[dispute.customer] if each.id == payment_id), None)
    if payment is None or amount_usd > payment.amount_usd:
        raise NotPerformed(f"The customer has no payment {payment_id} of at least ${amount_usd}.")
    services.pay(amount_usd, ticket=ctx.thread_id, reference=ctx.key)
    return _refunded(amount_usd)


def find_refund(dispute: Dispute, ctx: Context) -> str | None:
    """After a crash, the ledger can show that the refund was paid."""
    paid = services.amount_paid(reference=ctx.key)
    return _refunded(paid) if paid else None


def _refunded(amount_usd: Decimal) -> str:
    return f"Refunded ${amount_usd:.2f}."
