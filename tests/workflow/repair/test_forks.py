import pytest

from tests.workflow.machine.test_asking_again import paying
from tests.workflow.repair.refunds import Claim, Offer, Refunds
from tests.workflow.repair.test_patches import shares
from vidima import (
    END,
    FAIL,
    START,
    Agent,
    AgentState,
    Append,
    Flow,
    Input,
    Message,
    NotPerformed,
    Patch,
    Prompt,
    Refused,
    Replace,
    Risk,
    State,
    ToolCall,
    tool,
)
from vidima.testing import InTurn, run_flow

DRAFT, CHECK, REVIEW, PAY, ANNOUNCE = range(1, 6)
HELD = "waiting_for_reconciliation"


def test_a_fork_runs_the_step_again_on_new_code_and_leaves_its_source():
    source = run_flow(Refunds().flow, {"asked": 40}).reject("Rude")
    better = Refunds(version=2, text="We are sorry")
    fork = source.fork(DRAFT, flow=better.flow).approve()
    assert (fork.status, fork.state.offer.text, better.paid) == ("completed", "We are sorry", [(40, "DE1")])
    assert (source.outcome, source.state.offer.text) == ("rejected", "Sorry")
    assert (fork.events[1].data["source_head"], source.events[-1].data["fork"]) == (source.events[-2].hash, fork.id)


@pytest.mark.parametrize("kind", ["idempotent", "non_idempotent"])
def test_a_fork_needs_its_own_approval_and_then_an_admin_for_what_was_paid(kind):
    refunds = Refunds(kind=kind)
    source = run_flow(refunds.flow, {"asked": 40}).approve()
    fork = source.fork(PAY)
    assert fork.path == ["review"]
    assert fork.approve().status == HELD and source.id in fork.reason
    assert fork.reconcile("happened", Claim.receipt.set("receipt 1")).status == "completed"
    assert (len(refunds.paid), source.fork(ANNOUNCE).path) == (1, ["announce"])
    assert (source.fork(REVIEW).approve().reconcile("run_again").status, len(refunds.paid)) == ("completed", 2)


@pytest.mark.parametrize("first", range(4))
def test_whichever_relative_is_approved_first_pays_and_the_others_wait(first):
    refunds = Refunds()
    source = run_flow(refunds.flow, {"asked": 40})
    family = [source, fork := source.fork(CHECK), source.fork(DRAFT), fork.fork(1)]
    assert family.pop(first).approve().status == "completed"
    assert ([each.approve().status for each in family], len(refunds.paid)) == ([HELD] * 3, 1)


def test_a_payment_that_was_not_performed_holds_no_fork_and_an_unknown_one_does():
    refunds = Refunds()
    refused, unknown = (run_flow(refunds.flow, {"asked": 40}).patch({"iban": iban}) for iban in ("closed", "slow"))
    assert refused.approve().fork(DRAFT).approve().status == "completed"
    assert unknown.approve().fork(DRAFT).approve().status == HELD


def test_did_not_happen_does_not_cover_a_fork_that_has_paid_meanwhile():
    flow, paid = paying(TimeoutError())
    source = run_flow(flow, {"usd": 40}).approve()
    assert source.fork(2).approve().reconcile("run_again").status == "completed"
    assert (source.reconcile("run_again").status, len(paid)) == (HELD, 1)
    assert (source.reconcile("run_again").status, len(paid)) == ("completed", 2)


def test_nor_does_it_cover_a_later_fork_when_the_thread_is_retried():
    flow, paid = paying(TimeoutError(), NotPerformed("The bank is closed."))
    source = run_flow(flow, {"usd": 40}).approve().reconcile("run_again")
    assert (source.status, source.fork(2).approve().status) == ("failed", "completed")
    assert (source.retry().status, len(paid)) == (HELD, 1)


def test_an_answer_about_relatives_holds_for_a_retry_and_until_one_of_them_runs_more():
    flow, paid = paying(None, NotPerformed("The bank is closed."))
    source = run_flow(flow, {"usd": 40}).approve()
    first, second = (source.fork(2).approve() for _ in range(2))
    assert first.reconcile("run_again").retry().status == "completed"
    assert (second.reconcile("run_again").status, len(paid)) == (HELD, 2)


def test_a_payment_on_another_path_holds_a_fork_and_no_set_value_skips_the_review():
    refunds = Refunds(unreviewed=50)
    source = run_flow(refunds.flow, {"asked": 40})
    assert source.fork(DRAFT, {"asked": 400}).approve().status == HELD
    for values in ({"offer.usd": 400}, {"asked": 400}):
        with pytest.raises(Refused, match="pay_small could run on"):
            source.fork(3, values)
    assert refunds.paid == [(40, "DE1")]


def test_a_fork_bars_the_people_whom_its_source_barred():
    source = run_flow(Refunds(independent=True).flow, {"asked": 40}, by="otto")
    source.edit({"text": "Hi", "usd": 2000}, by="eve")
    for step in (4, 5):  # the recheck, and the second request
        fork = source.fork(step).fork(1)
        for name in ("otto", "eve", "admin"):
            with pytest.raises(Refused, match="someone else must approve"):
                fork.approve("Fine", by=name)
    with pytest.raises(Refused, match="against policy"):
        source.fork(REVIEW, {"offer.usd": 3000}).approve(by="ada")


def test_a_step_inside_a_map_is_forked_from_the_node_that_began_it():
    source = run_flow(shares(), {"given": [2, 0]}).patch({"divisor": 1}).retry()
    fork = source.fork(len(source.steps), {"lines": [2, 4]})
    assert (fork.path, fork.state.shares, fork.state.total) == (["split", "divide", "divide"], [30, 15], 3)
    for step, message in ((0, "no step 0"), (99, "no step 99"), (2, "is a patch")):
        with pytest.raises(Refused, match=message):
            source.fork(step)


def test_a_fork_follows_the_declared_migration():
    class Renamed(State):
        amount: Input[int]

    flow = Flow("refunds", Renamed, version=2)
    sign_off = flow.gate("sign_off", subject=Renamed.amount)
    transfer = flow.non_idempotent(approval=sign_off, name="transfer")(lambda state, ctx, amount: Patch())
    flow.chain(START, sign_off)
    flow.outcomes(sign_off, approved=transfer, rejected=END)
    flow.chain(transfer, END)
    flow.migrate(
        from_version=1, nodes={"review": "sign_off", "pay": "transfer"}, state=lambda old: {"amount": old["asked"]}
    )
    fork = run_flow(Refunds().flow, {"asked": 40}).approve().fork(PAY, flow=flow)
    assert (fork.state.amount, fork.path, fork.approve().status) == (40, ["sign_off"], HELD)


def in_order(*names, version=1):
    flow = Flow("orders", State, version=version)
    flow.chain(START, *(flow.non_idempotent(name=name)(lambda state, ctx: Patch()) for name in names), END)
    return flow


def test_a_fork_does_not_repeat_an_earlier_effect_that_a_newer_version_has_moved_or_renamed():
    source = run_flow(in_order("pay", "ship"))
    for names in (("ship", "pay"), ("ship", "transfer")):
        fork = source.fork(2, flow=in_order(*names, version=2)).reconcile("happened")
        assert (fork.status, fork.current_nodes) == (HELD, [names[1]])


def test_a_fork_does_not_build_on_an_effect_that_was_undone():
    flow, did = Flow("trips", State), []
    release = flow.idempotent(name="release")(lambda state, ctx: did.append("release") or Patch())
    reserve = flow.idempotent(name="reserve", undo=release)(lambda state, ctx: did.append("reserve") or Patch())
    review = flow.pure(name="review")(lambda state, ctx: Patch())
    flow.chain(START, reserve, review, FAIL)
    fork = run_flow(flow).fork(2)
    assert (fork.status, fork.path, did) == (HELD, ["reserve"], ["reserve", "release"])


def test_a_fork_does_not_repeat_what_the_child_of_its_source_did():
    flow = Flow("desk", State)
    flow.chain(START, flow.call("order", in_order("pay"), inputs=lambda state: {}), END)
    assert [child.status for child in run_flow(flow).fork(1).children] == [HELD]


def desk(*nodes, version):
    """Each node is the name of an effect, or a flow to call."""
    flow = Flow("desk", State, version=version)
    made = [
        flow.call(each.name, each, inputs=lambda state: {})
        if isinstance(each, Flow)
        else flow.non_idempotent(name=each)(lambda state, ctx: Patch())
        for each in nodes
    ]
    flow.chain(START, flow.pure(name="first")(lambda state, ctx: Patch()), *made, END)
    return flow


def test_a_fork_does_not_repeat_an_effect_that_was_both_renamed_and_put_in_another_flow():
    into_child = run_flow(desk("pay", version=1)).fork(1, flow=desk(in_order("transfer"), version=2))
    out_of_child = run_flow(desk(in_order("transfer"), version=1)).fork(1, flow=desk("pay", version=2))
    assert ([child.status for child in into_child.children], out_of_child.status) == ([HELD], HELD)


def test_a_forks_new_child_is_not_held_by_an_effect_that_its_parent_still_has():
    fork = run_flow(desk("pay", version=1)).fork(1, flow=desk(in_order("notify"), "pay", version=2))
    assert ([child.status for child in fork.children], fork.status) == (["completed"], HELD)


def test_the_child_of_a_fork_bars_whoever_started_the_source():
    flow = Flow("desk", State)
    flow.chain(START, flow.call("refund", Refunds(independent=True).flow, inputs=lambda state: {"asked": 4}), END)
    (child,) = run_flow(flow, by="otto").fork(1).children
    with pytest.raises(Refused, match="someone else must approve"):
        child.approve(by="otto")


def test_a_fork_of_an_agent_asks_again_for_its_call_and_does_not_repeat_it():
    class Dispute(AgentState):
        answer: Replace[str]

    @tool(version="1")
    def refund(usd: int) -> str:
        """Pay it back."""

    flow, task = Flow("disputes", Dispute), Prompt("task", "Help.", version="1")
    clerk = Agent(flow, "clerk", task, values=lambda state: {}, answer=Dispute.answer)
    clerk.non_idempotent(refund, approval=True)
    flow.chain(START, clerk.start)
    clerk.then(END)
    asks = Message(role="assistant", text="", tool_calls=(ToolCall(tool="refund", arguments={"usd": 5}),))
    source = run_flow(flow, script={task: InTurn(asks, "Done."), refund: "Paid."})
    with pytest.raises(Refused, match="a reviewer's edit"):
        source.patch({"tool_call.arguments.usd": 5000})
    fork = source.approve().fork(source.path.index("clerk.refund") + 1)
    assert (source.status, fork.path, fork.approve().status) == ("completed", ["clerk.refund.approval"], HELD)


def test_no_policy_approves_after_a_patch_of_what_the_risk_reads_or_in_a_fork_of_a_rejection():
    def risk(claim):
        return Risk(p_error=0.001 if claim.email.endswith(".com") else 0.9, harm_usd=100, review_usd=1)

    flow = Flow("tips", Claim)
    draft = flow.recorded(name="draft", writes=[Claim.offer])(lambda claim, ctx: Claim.offer.set(Offer(text="", usd=9)))
    signal = flow.wait("signal", into=Claim.notes)
    review = flow.gate("review", subject=Claim.offer, risk=risk, auto_approve_low_risk=True)
    flow.chain(START, draft, signal, review)
    flow.outcomes(review, approved=END, rejected=END)

    assert run_flow(flow, {"asked": 9}).send(signal, "go").outcome == "approved"
    patched = run_flow(flow, {"asked": 9}).patch({"email": "eve@example.com"}).send(signal, "go")
    assert (patched.status, patched.reject("Wrong").fork(5).status) == ("waiting_for_human_review",) * 2


def test_a_child_bars_whoever_edited_a_subject_of_its_parent():
    class Order(State):
        asked: Replace[int] = 4

    flow = Flow("desk", Order)
    review = flow.gate("review", subject=Order.asked, editable=True)
    refund = flow.call("refund", Refunds(independent=True).flow, inputs=lambda order: {"asked": order.asked})
    flow.chain(START, review)
    flow.outcomes(review, approved=refund, rejected=END)
    flow.chain(refund, END)

    (child,) = run_flow(flow).edit(9, by="eve").approve(by="eve").children
    with pytest.raises(Refused, match="someone else must approve"):
        child.approve(by="eve")
    assert child.approve(by="rita").status == "completed"


def test_a_child_bars_whoever_patched_its_parent_though_no_gate_there_shows_the_field():
    class Order(State):
        asked: Replace[int] = 4
        go: Append[bool]

    flow = Flow("desk", Order)
    refund = flow.call("refund", Refunds(independent=True).flow, inputs=lambda order: {"asked": order.asked})
    flow.chain(START, flow.wait("signal", into=Order.go), refund, END)

    (child,) = run_flow(flow).patch({"asked": 9}).send("signal", True).children
    with pytest.raises(Refused, match="someone else must approve"):
        child.approve(by="admin")
    assert child.approve(by="rita").status == "completed"
