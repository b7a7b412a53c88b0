"""After an admin gives up on an agent's effect, each later call of its tool waits for a person who is told why."""

import pytest

from audit.bundles import export_bundle
from audit.events import Signer
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from review.models import ReviewRequest
from tests.harness import ADA, run, settle_effect, work
from tests.vidima.api.callers import Caller
from tests.workflow.agents.desk import TASK, WAITING, Job, asks, desk, in_the_kit, told, uses
from vidima import END, START, Agent, AgentState, Flow, Input, Local, Patch, Risk, tool
from vidima.testing import REAL, InTurn, run_flow
from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.machine import gates
from workflow.machine.enums import SWEEPER, Outcome
from workflow.machine.gates import close_gate
from workflow.machine.reasons import Explanation
from workflow.machine.transitions import move
from workflow.store.transaction import change
from workflow.web.views.threads import picture_of

pytestmark = pytest.mark.sqlite

LOW_RISK = {"risk": lambda job: Risk(p_error=0, harm_usd="1", review_usd="5"), "auto_approve_low_risk": True}


@pytest.fixture
def pay():
    """Its service takes each payment, and never answers about one of 5."""

    def pay(usd: int) -> str:
        pay.paid.append(usd)
        if usd == 5:
            raise TimeoutError
        return "Paid."

    pay.paid = []
    return pay


def test_each_later_call_waits_whatever_its_arguments(pay):
    thread = in_the_kit(pay, {"usd": 1}, {"usd": 5}, {"usd": 6}, {"usd": 7}, {"usd": 8}, approval=False)
    thread.reconcile("give_up")
    assert (thread.status, thread.current_nodes, pay.paid) == (WAITING, ["clerk.pay.approval"], [1, 5])
    assert (thread.approve().status, pay.paid) == (WAITING, [1, 5, 6])
    assert (thread.reject("Enough.").status, thread.approve().status) == (WAITING, "completed")
    assert pay.paid == [1, 5, 6, 8]
    assert told(thread)[1:] == [
        "The outcome of this call is unknown: it may have happened. admin gave up on clerk.pay: in a test\n"
        "Any further call of pay will wait for a person's approval.",
        "Paid.",
        "A reviewer rejected this call, so it did not run. Their comment: Enough.",
        "Paid.",
    ]


def test_an_effect_that_was_found_to_have_happened_holds_nothing_back(pay):
    thread = in_the_kit(pay, {"usd": 5}, {"usd": 6}, approval=False).reconcile("happened")
    assert (thread.status, pay.paid) == ("completed", [5, 6])


def test_an_idempotent_tool_waits_too_since_a_new_call_has_a_new_key(pay):
    thread = in_the_kit(pay, {"usd": 5}, {"usd": 6}, approval=False, kind="idempotent", attempts=2)
    assert (thread.reconcile("give_up").status, pay.paid) == (WAITING, [5, 5])


def test_a_low_risk_no_longer_passes_by_itself(pay):
    thread = in_the_kit(pay, {"usd": 5}, {"usd": 6}, approval=LOW_RISK).reconcile("give_up")
    assert (thread.status, pay.paid) == (WAITING, [5])
    assert (thread.approve().status, pay.paid) == ("completed", [5, 6])


def test_another_agent_waits_with_the_same_tool_alone_and_its_tool_still_sees_the_whole_state(pay):
    @tool(version="1")
    def note(job: Job) -> str:
        return job.answer

    def paying(usd: int, job: Job) -> str:
        return pay(usd) + job.answer

    flow, shared = Flow("two", Job), tool(version="1")(paying)
    first, second = (Agent(flow, name, TASK, values=lambda job: {}, answer=Job.answer) for name in ("first", "second"))
    first.non_idempotent(shared)
    second.non_idempotent(shared)
    second.non_idempotent(note)
    flow.chain(START, first.start)
    first.then(second.start)
    second.then(END)
    turns = InTurn(asks("paying", usd=5), "Unsure.", asks("note"), asks("paying", usd=6), "Done.")
    thread = run_flow(flow, script={TASK: turns, shared: REAL, note: REAL}).reconcile("give_up")
    assert (thread.current_nodes, pay.paid) == (["second.paying.approval"], [5])
    assert told(thread.approve())[1:] == ["Unsure.", "Paid.Unsure."]


class Claims(AgentState):
    items: Input[list[int]]
    answer: Local[str]


def for_each_item(pay, approval):
    flow = Flow("claims", Claims)

    @flow.pure()
    def split(state, ctx):
        return Patch()

    @flow.pure()
    def join(state, ctx):
        return Patch()

    clerk = Agent(flow, "clerk", TASK, values=lambda claims: {}, answer=Claims.answer)
    clerk.non_idempotent(tool(version="1")(pay), approval=approval)
    flow.chain(START, split)
    flow.map(split, over=Claims.items, to=clerk.start, join=join)
    clerk.then(join)
    flow.chain(join, END)
    return flow


def check_the_record(thread, flow):
    verify_thread(thread.id)
    assert replay(transcript_of(thread.id), flow).difference is None


@pytest.mark.parametrize("approved_before", [False, True])
def test_a_sibling_is_asked_again_if_its_request_did_not_tell_of_it(transactional_db, server, pay, approved_before):
    server.will(uses("pay", usd=5), uses("pay", usd=6), "Done.")
    thread = run(flow := for_each_item(pay, approval=True), items=[1, 2])
    first, second = thread.requests()
    thread.decide(request=first)
    if approved_before:
        thread.answer("approved", request=second)
    held = thread.events("effect.unknown")[0]
    settle_effect(thread.id, held.seq, by=ADA, authenticated="password", answer="give_up", reason="No word.")
    if not approved_before:
        thread.answer("approved", request=second)
    work()
    (again,) = thread.requests()
    assert (again.data["manifest"]["given_up"], pay.paid) == ([held.data["step"]], [5])
    thread.decide()
    assert (thread.status, pay.paid) == ("completed", [5, 6])
    check_the_record(thread, flow)


def test_a_sibling_without_approval_waits(transactional_db, server, pay):
    server.will(uses("pay", usd=5), uses("pay", usd=5), "Done.", uses("pay", usd=6), "Done.")
    thread = run(flow := for_each_item(pay, approval=False), items=[1, 2])
    first, second = (event.seq for event in thread.events("effect.unknown"))
    for held, answer in ((first, "give_up"), (second, "happened")):
        settle_effect(thread.id, held, by=ADA, authenticated="password", answer=answer, reason="Looked.")
        work()
    assert (thread.status, pay.paid) == (WAITING, [5, 5])
    thread.decide()
    assert (thread.status, pay.paid) == ("completed", [5, 5, 6])
    check_the_record(thread, flow)


@pytest.fixture
def given_up(transactional_db, server, pay):
    def given_up():
        server.will(uses("pay", usd=5), uses("pay", usd=6), "Done.")
        thread = run(flow := desk(pay, approval=False))
        thread.settle("give_up", reason="The bank <b>cannot</b> say.")
        return thread, flow

    return given_up


def test_the_reviewer_is_told_why_and_the_record_holds(given_up, pay, person, client_of, tmp_path):
    thread, flow = given_up()
    request, rhea = ReviewRequest.objects.get(), person("rhea", "reviewer")
    page = client_of(rhea).get(f"/review/{request.pk}/").text
    assert all(said in page for said in ("may have happened", "The bank &lt;b&gt;cannot", "not safe to repeat"))
    read = Caller(rhea).get(f"requests/{request.pk}").json()
    assert "outcome is unknown" in read["warning"]
    call = {"tool": "pay", "arguments": {"usd": 5}}
    assert read["given_up"] == [{"step": 3, "call": call, "by": "ada", "reason": "The bank <b>cannot</b> say."}]
    answer = {"outcome": "approved", "manifest_digest": request.manifest_digest}
    client_of(rhea).post(f"/review/{request.pk}/", answer)
    work()
    assert (thread.status, pay.paid) == ("completed", [5, 6])
    assert "given_up" in picture_of(thread.row)
    check_the_record(thread, flow)
    export_bundle(thread.id, tmp_path / "thread.zip", Signer.command())  # which verifies it


def test_an_approval_that_nobody_signed_does_not_pass_the_implied_gate(given_up, pay):
    def forge(run):
        branch = run.branches[""]
        close_gate(run, branch, Outcome.APPROVED, [], None, by=SWEEPER)
        move(run, branch, "approved", "clerk.pay", Explanation(), by=SWEEPER)

    thread, _ = given_up()
    change(thread.id, forge)
    work()
    assert (pay.paid, thread.steps("clerk.pay")[-1].reason) == ([5], "did not run")


def test_verify_finds_a_later_call_that_no_person_approved(given_up, pay, monkeypatch):
    monkeypatch.setattr(gates, "divert", lambda run, branch: False)
    thread, _ = given_up()
    with pytest.raises(Unverified, match=r"clerk\.pay ran without its approvals: it needs clerk\.pay\.approval"):
        verify_thread(thread.id)


def test_the_implied_gate_is_outside_the_fingerprint_and_follows_from_what_is_inside(pay):
    graph = desk(pay, approval=False).graph
    assert graph.fingerprint == "5f6badd2f1b3cf0d514922b17653e4b33728308603877353ca99a0e1818c41f7"  # as released
    assert Graph.model_validate(graph.structure).gate("clerk.pay.approval").role == "reviewer"
    altered = graph.model_dump()
    altered["nodes"]["clerk.pay.approval"]["gate"]["auto_approve_low_risk"] = True
    assert not Graph.model_validate(altered).gate("clerk.pay.approval").auto_approve_low_risk
