"""The support example, tested as a user would test a flow: no database, broker or settings."""

import pytest

from vidima.examples.services import client
from vidima.examples.support import flow
from vidima.examples.support.state import Reply
from vidima.testing import REAL, Scenario, check_recovery, run_flow, run_node

STAND_INS = {"classify": REAL, "draft": REAL, "knowledge_search": REAL}
TWICE = {"text": "The garage charged me twice, $45 each time."}


def test_a_failed_policy_check_routes_to_human_review():
    reply = Reply(text="We have refunded $500.", refund_usd=500)
    result = run_node(flow, "policy_check", {"text": "I was charged twice.", "intent": "refund", "reply": reply})
    assert not result.state.policy.allowed
    assert (result.next, result.status) == ("human_review", "waiting_for_human_review")
    assert "over the limit" in result.edge.because


def test_a_draft_that_keeps_promising_goes_to_a_person():
    thread = run_flow(flow, TWICE, script=STAND_INS | {"draft": Reply(text="We guarantee it.")})
    assert (thread.path.count("draft_answer"), thread.edges[-1].label) == (3, "visits")
    assert thread.reject("It promises.").status == "completed"


@pytest.mark.parametrize(
    ("inputs", "play", "payments"),
    [
        ({"text": "How do I renew a card that expires soon?"}, lambda thread: None, 0),
        (TWICE, lambda thread: thread.request_changes("Refund $20.").approve(), 1),
    ],
    ids=["plain answer", "refund"],
)
def test_no_crash_loses_or_repeats_a_payment_or_a_mail(service, inputs, play, payments):
    scenario = Scenario(
        inputs,
        script=STAND_INS,
        play=play,
        count=lambda: {kind: len(entries) for kind, entries in client.ledgers().items()},
        effects={"payments": payments, "mail": 1},
    )
    recovery = check_recovery(flow, scenario)
    # Once the refund is paid, its probe finds it. Before that, only an admin can say that it was not.
    assert [str(crash.spot) for crash in recovery.crashes if crash.outcome == "waits for reconciliation"] == [
        "after committing a claim of refund",
        "before the code of refund",
    ] * payments
