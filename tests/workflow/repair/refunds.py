"""A refund that is drafted, checked, approved, paid and announced."""

from datetime import UTC, datetime

from pydantic import BaseModel, Field

from vidima import END, START, Append, Choice, Flow, Input, NotPerformed, Patch, PolicyResult, Replace, State


class Offer(BaseModel):
    text: str
    usd: int = Field(ge=0)


class Claim(State):
    asked: Input[int]
    offer: Replace[Offer]
    policy: Replace[PolicyResult]
    iban: Replace[str] = Replace("DE1")
    email: Replace[str] = Replace("ada@example.com")
    notes: Append[str]
    receipt: Replace[str]


class Refunds:
    """With `wait`, it waits between approval and payment. Offers below `unreviewed` are paid without review."""

    def __init__(self, *, version=1, text="Sorry", wait=False, unreviewed=0, kind="non_idempotent", **gate_options):
        self.paid, self.mailed = [], []
        self.flow = flow = Flow("refunds", Claim, version=version, facts=[Claim.iban])

        @flow.recorded(writes=[Claim.offer])
        def draft(claim, ctx):
            return Claim.offer.set(Offer(text=text, usd=claim.asked))

        @flow.pure(writes=[Claim.policy], reads=[Claim.offer])
        def check(claim, ctx):
            return Claim.policy.set(PolicyResult(allowed=claim.offer.usd <= 1000, reason="Limit", version="1"))

        review = flow.gate(
            "review", subject=Claim.offer, evidence=[Claim.policy], editable=True, recheck=check, **gate_options
        )

        def transfer(claim):
            if claim.iban == "closed":
                raise NotPerformed("no such account")
            self.paid.append((claim.offer.usd, claim.iban))
            if claim.iban == "slow":
                raise ConnectionError
            return Claim.receipt.set(f"receipt {len(self.paid)}")

        @getattr(flow, kind)(approval=review, reads=[Claim.iban], writes=[Claim.receipt])
        def pay(claim, ctx, offer):
            return transfer(claim)

        @flow.pure(attempts=1, reads=[Claim.email])
        def announce(claim, ctx):
            self.mailed.append(claim.email.split("@")[1])
            return Patch()

        flow.chain(START, draft, check)
        if unreviewed:

            @getattr(flow, kind)(writes=[Claim.receipt])
            def pay_small(claim, ctx):
                return transfer(claim)

            flow.chain(pay_small, announce)
            flow.route(check, review=review, small=pay_small)(
                lambda claim, ctx: Choice("small" if claim.offer.usd < unreviewed else "review", because="its size")
            )
        else:
            flow.chain(check, review)
        payday = flow.wait("payday", until=lambda claim: datetime(2070, 1, 1, tzinfo=UTC)) if wait else None
        flow.outcomes(review, approved=payday or pay, rejected=END)
        flow.chain(*filter(None, [payday]), pay, announce, END)
