"""A small refund flow whose every part can be watched and varied."""

from decimal import Decimal
from itertools import count
from types import SimpleNamespace

from vidima import (
    END,
    START,
    Append,
    Choice,
    Flow,
    Input,
    Patch,
    PolicyResult,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
)  # fmt: skip

DRAFT = Prompt("draft", "Refund for {{ text }}. {{ feedback }}", version="7")


class Claim(State):
    text: Input[str]
    amount: Replace[Decimal]
    policy: Replace[PolicyResult]
    feedback: Append[str]
    note: Replace[str] = Replace("private")


def refunds(*, first_amount=500, meddle=False, reads=None, **gate_options):
    """The model names a different amount each time it is asked. A zero amount needs no review."""
    flow, amounts = Flow("refunds", Claim, facts=[Claim.amount]), count(first_amount)
    seen = SimpleNamespace(flow=flow, asked=0, paid=[], state=None, by=None)

    def respond(name, prompt):
        seen.asked += 1
        return str(next(amounts))

    model = StandIn("counter", respond, price=Price(input="1", output="2"))

    @flow.recorded(writes=[Claim.amount], max_visits=3)
    def draft(c, ctx):
        return Claim.amount.set(Decimal(ctx.ask(DRAFT, {"text": c.text, "feedback": c.feedback}, model=model)))

    @flow.pure(writes=[Claim.policy])
    def check(c, ctx):
        return Claim.policy.set(PolicyResult(allowed=c.amount < 1000, reason=f"{c.amount} checked", version="1"))

    review = seen.review = flow.gate(
        "review",
        subject=Claim.amount,
        evidence=[Claim.policy],
        feedback=Claim.feedback,
        editable=True,
        recheck=check,
        **gate_options,
    )

    @flow.pure(writes=[Claim.amount])
    def between(c, ctx):
        return Claim.amount.set(c.amount * 10) if meddle else Patch()

    @flow.non_idempotent(approval=review, **({"reads": reads} if reads else {}))
    def pay(c, ctx, amount):
        seen.paid.append(amount.value)
        seen.state, seen.by = c, amount.by
        return Patch()

    @flow.route(check, review=review, skip=END)
    def after_check(c, ctx):
        return Choice("review", because="money moves") if c.amount else Choice("skip", because="nothing to pay")

    flow.chain(START, draft, check)
    flow.outcomes(review, approved=between, rejected=END, changes=draft)
    flow.chain(between, pay, END)
    return seen
