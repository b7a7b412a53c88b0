"""A flow that pays the approved lines of an invoice."""

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field

from tests.workflow.web.refunds import moved_on
from vidima import END, START, Flow, Input, Patch, PolicyResult, Replace, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM
from workflow.runtime.registry import add_flow


class Line(BaseModel):
    what: str
    amount_usd: Annotated[Decimal, Field(lt=5000)]
    taxed: bool = True


class Invoice(State):
    vendor: Input[str] = Input("Acme")
    cost_centre: Input[str] = Input("reviewer")
    amounts: Input[list[int]] = Input(list(range(1, 41)))
    lines: Replace[list[Line]]
    policy: Replace[PolicyResult]


def total(invoice):
    return sum(line.amount_usd for line in invoice.lines)


class Invoices:
    """The flow, with each list that it paid and that it saw rejected. The policy allows up to $1,000."""

    def __init__(self, *, rechecks=False, version=1, **gate_options):
        self.paid, self.rejected, self.error = [], [], None
        self.flow = flow = Flow("invoices", Invoice, version=version)

        @flow.pure(writes=[Invoice.lines])
        def read(invoice, ctx):
            return Invoice.lines.set(
                [Line(what=f"Part {at}", amount_usd=Decimal(amount)) for at, amount in enumerate(invoice.amounts)]
            )

        @flow.pure(writes=[Invoice.policy])
        def check(invoice, ctx):
            return Invoice.policy.set(PolicyResult(allowed=total(invoice) <= 1000, reason="Up to $1,000", version="1"))

        options = {"per_item": True, "editable": ["*.amount_usd"], "recheck": check if rechecks else None}
        gate = flow.gate("lines", subject=Invoice.lines, evidence=[Invoice.policy], **options | gate_options)

        @flow.non_idempotent(approval=gate)
        def pay(invoice, ctx, lines):
            """Transfers each line to the vendor.

            This paragraph is for engineers.
            """
            assert invoice.lines == lines.value
            self.paid.append([line.amount_usd for line in lines.value])
            self.rejected.append([line.what for line in ctx.rejected_items(gate)])
            if self.error:
                raise self.error
            return Patch()

        flow.chain(START, read, check, gate)
        flow.outcomes(gate, approved=pay, rejected=END)
        flow.chain(pay, END)

    def waiting(self, by=PROGRAM, **values):
        add_flow(self.flow)
        return moved_on(start_thread(self.flow, values, by=by).id)


THIRTY_EIGHT = [Decimal("5.50") if amount == 6 else amount for amount in range(1, 41) if amount not in (4, 18)]
