"""Whatever the subject's type, the effect gets the value that was shown, or does not run."""

import uuid
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import Field, create_model

from review.models import OPEN, ReviewRequest
from tests.harness import ADA, run, work
from tests.review.test_editable_members import drawn
from tests.workflow.definition.generated import kinds, models
from vidima import END, START, Flow, FlowError, Patch, Replace, State
from workflow.actions import cancel_thread
from workflow.definition.converters import same
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.store.queries import register

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite, pytest.mark.filterwarnings("ignore::UserWarning")]

# How the fee is declared after the deploy, and whether that may go on under the same version.
DEPLOYS = [
    ((Decimal, Field(Decimal(25))), True),
    ((Decimal, Field(Decimal(99), gt=50)), True),
    ((Decimal, Field(Decimal(25), alias="feeUsd")), False),
    ((float, Field(25)), False),
]


def paying(name, rest, fee, proposal, paid):
    """A process's own load of the flow: new classes, and so new codecs."""
    transfer = create_model("Transfer", title=(str, ...), fee_usd=fee, rest=(rest, ...))

    class Order(State):
        subject: Replace[transfer]

    flow = Flow(name, Order)

    @flow.pure(writes=[Order.subject])
    def propose(order, ctx):
        return Order.subject.set(transfer(**proposal))

    review = flow.gate("review", subject=Order.subject, editable=True)

    @flow.non_idempotent(approval=review)
    def pay(order, ctx, subject):
        paid.append(subject.value)
        return Patch()

    flow.chain(START, propose, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(kind=models(kinds), deploy=st.sampled_from(DEPLOYS), data=st.data())
def test_through_display_edit_restart_and_deploy(rita, kind, deploy, data):
    name, paid, rest = f"paying-{uuid.uuid4().hex}", [], data.draw(kind.values)
    proposal, (fee, goes_on) = {"title": "Boiler", "fee_usd": Decimal("0.00"), "rest": rest}, deploy
    forget_added_flows()
    thread = run(paying(name, kind.annotation, DEPLOYS[0][0], proposal, paid))

    assert thread.status == "waiting_for_human_review", thread.reason
    first = ReviewRequest.objects.get(thread_id=thread.id)
    assert "Boiler" in rita.get(f"/review/{first.id}/").text
    posted = drawn(rita, first) | {"subject.title": "Boiler repair", "_digest": first.manifest_digest}
    saved = rita.post(f"/review/{first.id}/edit/", posted)
    assert saved.status_code == 302, saved.context["form"].errors
    work()
    second = ReviewRequest.objects.get(thread_id=thread.id, status=OPEN)
    assert "Boiler repair" in rita.get(f"/review/{second.id}/").text

    deployed = paying(name, kind.annotation, fee, proposal, paid)
    add_flow(deployed)
    if goes_on:
        register(deployed)
    else:
        with pytest.raises(FlowError, match="fee_usd"):
            register(deployed)
    thread.decide()

    if not goes_on:
        cancel_thread(thread.id, by=ADA, reason="its code is gone")

    got = [(each.title, each.fee_usd, each.rest) for each in paid]
    assert same(got, [("Boiler repair", Decimal("0.00"), rest)] if goes_on else [])
