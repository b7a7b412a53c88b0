"""An answer reaches its own question and no other, and a race has one winner."""

from datetime import timedelta

import pytest

from tests.harness import ADA, BEN, CY, in_parallel, pass_time, run, work
from tests.workflow.machine.refunds import refunds
from vidima import END, START, Append, Flow, Input, Patch, Refused, Risk, State
from workflow.actions import cancel_thread
from workflow.machine.decisions import NotOpen
from workflow.models import Event
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring
from workflow.store import clock

pytestmark = pytest.mark.django_db


class Paper(State):
    text: Input[str]
    log: Append[str]


def two_gates(*, parallel):
    flow, released = Flow("two_gates", Paper), []
    legal, finance = (flow.gate(name, subject=Paper.text) for name in ("legal", "finance"))

    @flow.non_idempotent(approval=legal & finance)
    def release(p, ctx, text):
        released.append(list(text.by))
        return Patch()

    if parallel:
        flow.fork(START, to=[legal, finance], join=release)
    else:
        flow.chain(START, legal)
    flow.outcomes(legal, approved=release if parallel else finance, rejected=END)
    flow.outcomes(finance, approved=release, rejected=END)
    flow.chain(release, END)
    return flow, released


def test_the_form_of_an_earlier_visit_is_refused():
    case = refunds()
    thread = run(case.flow, text="x")
    (first,) = thread.requests()
    thread.decide("changes", comment="less")
    (second,) = thread.requests()

    with pytest.raises(NotOpen):
        thread.answer("approved", request=first)
    with pytest.raises(Refused, match="something other than"):
        thread.answer("approved", request=Event(seq=second.seq, data=first.data))

    assert [request.seq for request in thread.requests()] == [second.seq]
    assert (thread.state["feedback"], case.paid) == (["less"], [])


def test_answering_the_later_of_two_gates_moves_that_branch_alone():
    flow, released = two_gates(parallel=True)
    thread = run(flow, text="x")
    assert thread.current_nodes == ["legal", "finance"]

    thread.decide(gate="finance", by=ADA)
    assert (thread.status, thread.current_nodes, released) == ("waiting_for_human_review", ["legal"], [])

    thread.decide(gate="legal", by=BEN)
    assert (thread.status, released) == ("completed", [["ben", "ada"]])


@pytest.mark.parametrize("parallel", [False, True])
def test_gates_joined_by_and_take_different_people(parallel):
    thread = run(two_gates(parallel=parallel)[0], text="x")
    thread.decide(gate="legal", by=ADA)
    with pytest.raises(Refused, match="approved this at legal"):
        thread.answer("approved", gate="finance", by=ADA)


def test_a_rejection_in_one_branch_withdraws_the_other_request():
    flow, released = two_gates(parallel=True)
    thread = run(flow, text="x")
    thread.decide("rejected", gate="legal", comment="no")
    assert (thread.status, thread.requests(), released) == ("completed", [], [])
    assert [step.status for step in thread.steps("finance")] == ["withdrawn"]


@pytest.mark.parametrize(("outcome", "first_amount"), [("rejected", 5), ("changes", 5), ("approved", 5000)])
def test_objecting_and_overruling_policy_need_a_comment(outcome, first_amount):
    thread = run(refunds(first_amount=first_amount).flow, text="x")
    with pytest.raises(Refused, match="needs a comment"):
        thread.answer(outcome, comment=" \n")
    assert thread.answer(outcome, comment="because").data["outcome"] == outcome


def test_a_decision_is_signed_over_the_manifest_and_the_head_of_the_chain():
    thread = run(refunds().flow, text="x")
    (request,), head = thread.requests(), thread.head
    statement = verified_statement(thread.answer("approved").data["envelope"], keyring().trusted)
    assert (statement["manifest"], statement["head"]) == (request.data["digest"], head)
    assert (statement["actor"], statement["role"], statement["authenticated"]) == (ADA.id, "reviewer", "password")
    (origin,) = request.data["manifest"]["subject"]["origins"]
    assert (origin["name"], origin["version"], origin["model"]) == ("draft", "7", "counter")


def test_a_quorum_counts_each_person_once_and_one_rejection_ends_it():
    case = refunds(quorum=3)
    thread = run(case.flow, text="x")
    thread.decide(by=ADA)
    with pytest.raises(Refused, match="already approved"):
        thread.answer("approved", by=ADA)
    thread.decide(by=BEN)
    thread.decide("rejected", by=CY, comment="no")
    assert (thread.status, case.paid) == ("completed", [])


def test_an_answer_after_the_deadline_loses_even_before_the_sweeper_comes():
    thread = run(refunds(expires_after=timedelta(hours=1)).flow, text="x")
    clock.shift += timedelta(hours=2)
    with pytest.raises(NotOpen, match="expired"):
        thread.answer("approved")
    pass_time(seconds=0)
    assert (thread.status, thread.cause) == ("failed", "expired")


def test_policy_approves_a_low_risk_under_its_own_name(configure):
    configure(spot_check_share=0)
    case = refunds(auto_approve_low_risk=True, risk=lambda c: Risk(p_error=0.001, harm_usd=c.amount, review_usd="1"))
    thread = run(case.flow, text="x")
    assert (case.paid, case.by) == ([500], ["policy"])
    assert thread.events("gate.decided")[0].actor == "policy"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("rival", ["rejected", "approved", "cancel"])
def test_a_race_on_two_connections_has_one_winner(rival):
    case = refunds()
    thread = run(case.flow, text="x")
    (request,) = thread.requests()

    def compete():
        if rival == "cancel":
            return cancel_thread(thread.id, by=BEN, reason="duplicate")
        return thread.answer(rival, request=request, by=BEN, comment="mine")

    results = in_parallel(lambda: thread.answer("approved", request=request), compete)
    work()

    losers = [result for result in results if isinstance(result, Exception)]
    assert all(isinstance(loser, NotOpen) for loser in losers)
    if rival == "cancel":
        assert (thread.status, case.paid) == ("cancelled", [])
    else:
        (decided,) = thread.events("gate.decided")
        assert len(losers) == 1
        assert case.paid == ([500] if decided.data["outcome"] == "approved" else [])
