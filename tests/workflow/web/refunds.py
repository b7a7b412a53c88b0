"""A small flow for the pages' tests: draft a refund, have it approved, pay it."""

from decimal import Decimal

from pydantic import BaseModel

from review.models import ReviewRequest
from vidima import END, START, Append, Choice, Flow, Input, Passage, Patch, PolicyResult, Replace, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM
from workflow.models import Branch
from workflow.runtime.registry import add_flow
from workflow.worker import drive_thread


class Offer(BaseModel):
    text: str
    refund_usd: Decimal


class Claim(State):
    text: Input[str] = Input(help="What the customer wrote.")
    amount_usd: Input[Decimal] = Input(Decimal(20))
    feedback: Append[str]
    passages: Append[Passage]
    offer: Replace[Offer]
    policy: Replace[PolicyResult]


class Refunds:
    """The flow, with a list of what it drafted and of what it paid."""

    def __init__(self, name="refunds", **gate_options):
        self.drafts, self.paid = [], []
        self.flow = flow = Flow(name, Claim)

        @flow.recorded(writes=[Claim.offer, Claim.passages, Claim.policy], max_visits=3)
        def draft(claim, ctx):
            self.drafts.append(
                Offer(text=f"Draft {len(self.drafts) + 1} for {claim.text}", refund_usd=claim.amount_usd)
            )
            allowed = claim.amount_usd <= 100
            policy = PolicyResult(allowed=allowed, reason="Small" if allowed else "Above the limit", version="7")
            passage = Passage(source="fees.md", text="Double charges are refunded.", score=0.9)
            return Claim.offer.set(self.drafts[-1]) | Claim.passages.add(passage) | Claim.policy.set(policy)

        evidence = [Claim.passages, Claim.policy]
        gate = flow.gate("sign_off", subject=Claim.offer, evidence=evidence, feedback=Claim.feedback, **gate_options)

        @flow.non_idempotent(approval=gate)
        def pay(claim, ctx, offer):
            self.paid.append(offer.value)
            return Patch()

        @flow.route(draft, review=gate, nothing=END)
        def after_draft(claim, ctx):
            if claim.offer.refund_usd:
                return Choice("review", because="money would move")
            return Choice("nothing", because="there is nothing to pay")

        flow.chain(START, draft)
        flow.outcomes(gate, approved=pay, changes=draft, rejected=END)
        flow.chain(pay, END)
        add_flow(flow)

    def start(self, text="a double charge", *, by=PROGRAM, **values):
        return start_thread(self.flow, {"text": text, **values}, by=by).id

    def waiting(self, text="a double charge", **values):
        """The request of a new thread that has run as far as the gate."""
        return moved_on(self.start(text, **values))


def moved_on(thread_id):
    """Run the thread until it waits or ends, and return its open request, if any."""
    while Branch.objects.filter(thread_id=thread_id, phase="ready").exists():
        drive_thread(thread_id)
    return ReviewRequest.objects.waiting().filter(thread_id=thread_id).first()


def answer(client, request, outcome, comment="", *, digest=None, htmx=False):
    form = {"outcome": outcome, "comment": comment, "manifest_digest": digest or request.manifest_digest}
    return client.post(f"/review/{request.id}/", form, headers={"HX-Request": "true"} if htmx else {})
