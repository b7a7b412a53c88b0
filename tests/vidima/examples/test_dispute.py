import pytest

from tests.harness import run
from vidima.examples.agent import flow
from vidima.examples.demo import DISPUTES
from vidima.examples.services import client

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("service"), pytest.mark.sqlite]

CINEMA, TRAM, GARAGE = (sample.values for sample in DISPUTES)


def paid():
    return [payment["amount_usd"] for payment in client.ledgers()["payments"]]


def test_the_refund_tool_waits_for_approval():
    thread = run(flow, **GARAGE)
    assert (thread.current_nodes, paid()) == (["clerk.refund.approval"], [])
    thread.decide("approved")
    assert (thread.status, paid(), "refunded $64.00" in thread.state["answer"]) == ("completed", ["64.00"], True)


def test_nothing_is_paid_after_a_rejection_or_without_a_double_charge():
    rejected, plain = run(flow, **TRAM), run(flow, **CINEMA)
    rejected.decide("rejected", comment="Two journeys.")
    assert (rejected.status, plain.status, paid()) == ("completed", "completed", [])
    assert "cannot refund" in rejected.state["answer"]
