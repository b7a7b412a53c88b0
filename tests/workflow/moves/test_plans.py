"""Where a move takes a thread, and which moves are refused. These run in the test kit."""

from decimal import Decimal

import pytest
from pydantic import create_model

from audit.verifier.history import ThreadHistory, check_edits
from tests.workflow.agents.desk import TASK, Job, asks
from tests.workflow.moves.flows import Refund, migrating, refunds, state_with
from vidima import (
    END,
    START,
    Agent,
    Append,
    Choice,
    Flow,
    FlowError,
    Input,
    Local,
    Patch,
    Refused,
    Replace,
    Risk,
    State,
    Sum,
    tool,
)
from vidima.testing import REAL, InTurn, run_flow

AFTER_APPROVAL = "draft review hold send_it"


def verify(thread, *flows):
    simulation = thread._simulation
    graphs = [flow.graph for flow in flows]
    history = ThreadHistory(simulation.transcript.thread.id, simulation.store.keys().trusted, graphs[-1], graphs)
    for event in thread.events:
        history.add(event)
    check_edits(history, simulation.transcript.blob)


def opened(thread):
    return sum(event.kind == "gate.opened" for event in thread.events)


def test_a_node_is_renamed_and_a_step_inserted():
    paid, old = [], refunds()
    new = refunds("draft sanctions review deliver", 2, paid=paid)
    new.migrate(from_version=1, nodes={"send_it": "deliver", "review": "sanctions"})
    thread = run_flow(old).move(new).approve()
    assert (thread.status, paid) == ("completed", [Refund(usd=5)])
    assert thread.path == ["draft", "review", "sanctions", "review", "deliver"]
    assert thread.state.log == ["draft", "sanctions"]
    verify(thread, old, new)


def test_an_unchanged_request_stays_open_with_its_votes():
    paid, old = [], refunds(quorum=2)
    new = refunds("draft review note send_it", 2, paid=paid, quorum=2)
    thread = run_flow(old).approve(by="ada").move(new).approve(by="ben")
    assert (opened(thread), paid, thread.state.log) == (1, [Refund(usd=5)], ["draft", "note"])
    verify(thread, old, new)


WITH_FEE = create_model("Refund", usd=(Decimal, ...), fee=(int, 3))
CHANGES = {
    "subject": lambda paid: migrating(
        refunds(AFTER_APPROVAL, 2, paid=paid), state=lambda old: {"refund": {"usd": "500"}}
    ),
    "type": lambda paid: refunds(AFTER_APPROVAL, 2, paid=paid, state=state_with(refund=Replace[WITH_FEE])),
    "input": lambda paid: migrating(refunds(AFTER_APPROVAL, 2, paid=paid), state=lambda old: {"usd": 6}),
    "new input": lambda paid: migrating(
        refunds(AFTER_APPROVAL, 2, paid=paid, state=state_with(iban=Input[str])), state=lambda old: {"iban": "X"}
    ),
    "evidence": lambda paid: refunds(AFTER_APPROVAL, 2, paid=paid, state=(s := state_with()), evidence=[s.log]),
    "rules": lambda paid: refunds(AFTER_APPROVAL, 2, paid=paid, independent=True),
    "effect": lambda paid: migrating(refunds("draft review hold wire", 2, paid=paid), nodes={"send_it": "wire"}),
}


@pytest.mark.parametrize("is_approved", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_person_is_asked_again_if_what_they_saw_has_changed(change, is_approved):
    paid, old = [], refunds(AFTER_APPROVAL)
    new, thread = CHANGES[change](paid), run_flow(old)
    if is_approved:
        thread.approve()
    thread.move(new).send("hold", "go")
    assert (thread.current_nodes, opened(thread), paid) == (["review"], 2, [])
    thread.approve()
    assert [each.usd for each in paid] == [500 if change == "subject" else 5]
    verify(thread, old, new)


def test_an_approval_carries_over_two_moves_that_change_other_fields():
    paid, old = [], refunds(AFTER_APPROVAL)
    second = refunds(AFTER_APPROVAL, 2, state=state_with(count=Sum[int], tone=(Input[str], "plain")))
    second.migrate(from_version=1, state=lambda old: {**old, "count": len(old["log"])})
    third = refunds("draft review hold note send_it", 3, paid=paid, state=state_with(tone=(Input[str], "loud")))
    thread = run_flow(old).approve().move(second)
    assert (thread.state.count, thread.state.tone) == (1, "plain")
    thread.move(third).send("hold", "go")
    assert (opened(thread), paid, thread.state.tone) == (1, [Refund(usd=5)], "plain")
    assert "count" not in thread._transcript.values()
    verify(thread, old, second, third)


def test_fields_are_renamed_and_retyped_and_a_renamed_node_keeps_what_it_wrote():
    state = state_with(usd=None, cents=Input[int], size=Replace[int])
    new = Flow("refunds", state, version=2, facts=[state.cents])
    hold = new.wait("hold", into=state.mail)
    measure = new.pure(name="measure", writes=[state.size])(lambda s, ctx: state.size.set(s.cents + len(s.log)))
    new.chain(START, hold, measure, END)
    new.migrate(from_version=1, state=lambda old: {"cents": int(Decimal(old["usd"]) * 100)})
    thread = run_flow(refunds("draft first second hold")).move(new)
    assert thread.facts == {"cents": 500}
    assert thread.send("hold", "go").state.size == 503


def test_whoever_edited_stays_barred():
    old = refunds(editable=True, independent=True)
    new = migrating(refunds("draft review wire", 2, editable=True, independent=True), nodes={"send_it": "wire"})
    thread = run_flow(old).edit({"usd": 4}, by="ada").move(new)
    with pytest.raises(Refused, match="edited this subject"):
        thread.approve(by="ada")
    assert thread.approve(by="ben").status == "completed"
    verify(thread, old, new)


PAID = "draft send_it hold"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (refunds(), migrating(refunds(version=2), nodes={"review": "send_it"}), "reach send_it without approval"),
        (refunds(), migrating(refunds("draft send_it", 2), nodes={"review": "send_it"}), "nobody has approved"),
        (
            refunds(guarded=False),
            migrating(refunds(version=2, guarded=False), nodes={"review": "send_it"}),
            "nobody has approved",
        ),
        (refunds(PAID), migrating(refunds(PAID, 2), nodes={"hold": "draft"}), "could run send_it again"),
        (refunds(PAID), refunds("draft hold send_it", 2), "could run send_it again"),
        (refunds(PAID), migrating(refunds("draft hold wire", 2), nodes={"send_it": "wire"}), "could run wire again"),
        (refunds(PAID), refunds("draft hold wire", 2), "may be the same effect"),
        (refunds(), refunds("draft send_it", 2), "has no node review"),
        (refunds(), migrating(refunds(version=2), nodes={"reviw": "review"}), "names reviw"),
        (refunds(), refunds(version=2, state=state_with(iban=Input[str])), "input `iban` is new"),
        (refunds(), refunds(version=2, state=state_with(usd=Input[int])), "type of `usd` has changed"),
        (refunds(), migrating(refunds(version=2), state=lambda old: {"usd": "secret"}), "`usd` a wrong value"),
        (refunds(), migrating(refunds(version=2), state=lambda old: {"eur": 1}), "`eur`, which is not a field"),
        (refunds(), migrating(refunds(version=2), state=lambda old: int("secret")), "raised ValueError"),
        (refunds(), migrating(refunds(version=2), state=lambda old: None), "returned NoneType"),
        (refunds(), refunds("draft review wire"), "needs a new version"),
        (refunds("draft"), refunds("draft", 2), "has ended"),
    ],
)
def test_an_unsafe_move_is_refused_and_changes_nothing(old, new, why):
    thread = run_flow(old)
    events = thread.events
    with pytest.raises(Refused, match=why) as refusal:
        thread.move(new)
    assert thread.events == events
    assert "secret" not in str(refusal.value)


def test_going_back_to_a_gate_does_not_repeat_an_effect_after_it():
    chain = "draft review wire hold send_it"
    thread = run_flow(refunds(chain)).approve()
    with pytest.raises(Refused, match="could run wire again"):
        thread.move(refunds(chain, 2, independent=True))


def test_unread_values_are_not_left_behind():
    thread = run_flow(refunds("draft review hold")).send("hold", "early")
    with pytest.raises(Refused, match="unread values for hold"):
        thread.move(refunds("draft review", 2))
    assert thread.move(refunds("draft review note hold", 2)).approve().state.mail == ["early"]


def failing(version, *, effect=False, route=False):
    state = state_with()
    flow = Flow("refunds", state, version=version)

    def work(claim, ctx):
        if version == 1 and not route:
            raise TimeoutError
        return state.log.add(f"v{version}")

    node = (flow.non_idempotent if effect else flow.pure)(name=f"work{version}", writes=[state.log])(work)
    flow.chain(START, node)
    flow.route(node, done=END)(lambda claim, ctx: Choice("done" if claim.log[1 // version] else "", because=""))
    if version > 1:
        flow.migrate(from_version=1, nodes={"work1": node}, state=lambda old: {"log": [*old["log"], "moved"]})
    return flow


def test_an_unknown_outcome_is_not_moved_even_after_giving_up():
    thread = run_flow(failing(1, effect=True))
    for _ in range(2):
        with pytest.raises(Refused, match="outcome of work1 is unknown"):
            thread.move(failing(2, effect=True))
        if thread.status != "failed":
            thread.reconcile("give_up")


@pytest.mark.parametrize(("route", "log"), [(False, ["moved", "v2"]), (True, ["v1", "moved"])])
def test_a_failed_thread_is_retried_under_the_new_version_and_a_finished_step_does_not_run_again(route, log):
    thread = run_flow(failing(1, route=route)).move(failing(2, route=route))
    assert thread.status == "failed"
    assert (thread.retry().status, thread.state.log) == ("completed", log)


def lines(version, paid, **migration):
    class Invoice(State):
        lines: Input[list[int]] = Input([1, 2, 3])
        line: Local[int]
        done: Append[int]
        rate: Replace[int] = 1
        total: Replace[int]

    flow = Flow("lines", Invoice, version=version)
    pick = flow.pure(name=f"pick{version}", writes=[Invoice.line])(lambda s, c: Invoice.line.set(c.item(Invoice.lines)))
    review = flow.gate("review", subject=Invoice.line)

    @flow.non_idempotent(name=f"pay{version}", approval=review, writes=[Invoice.done], reads=[Invoice.rate])
    def pay(invoice, ctx, line):
        paid.append(line.value * invoice.rate)
        return Invoice.done.add(line.value)

    total = flow.pure(name="total", writes=[Invoice.total])(lambda s, ctx: Invoice.total.set(sum(s.done) * s.rate))
    flow.map(START, over=Invoice.lines, to=pick, join=total)
    flow.chain(pick, review)
    flow.outcomes(review, approved=pay, rejected=total)
    flow.chain(pay, total, END)
    if version > 1:
        flow.migrate(from_version=1, **{"nodes": {"pay1": pay}, **migration})
    return flow


def test_a_map_is_moved_with_its_finished_and_its_waiting_items():
    paid = []
    old, new = lines(1, paid), lines(2, paid, state=lambda old: {"rate": 10})
    thread = run_flow(old).approve(item=1).move(new).approve().approve()
    assert (paid, thread.state.done, thread.state.total) == ([2, 10, 30], [1, 2, 3], 60)
    verify(thread, old, new)


@pytest.mark.parametrize(
    ("migration", "why"),
    [
        ({"state": lambda old: {"done": [9]}}, "are using `done`"),
        ({"state": lambda old: {"lines": [1]}}, "are using `lines`"),
        ({"nodes": {"review": "total", "pay1": "pay2"}, "state": None}, None),
    ],
)
def test_a_move_in_a_map_leaves_alone_what_its_items_use(migration, why):
    thread = run_flow(lines(1, [])).approve(item=1)
    if why is None:
        assert thread.move(lines(2, [], **migration)).state.total == 2
        return
    with pytest.raises(Refused, match=why):
        thread.move(lines(2, [], **migration))


def two_gates(version, paid, role="reviewer"):
    state = state_with()
    flow = Flow("refunds", state, version=version)
    manager, security = flow.gate("manager", subject=state.usd, role=role), flow.gate("security", subject=state.usd)
    pay = flow.non_idempotent(name="pay", approval=manager & security)(lambda s, c, usd: paid.append(1) or Patch())
    flow.fork(START, to=[manager, security], join=pay)
    for gate in (manager, security):
        flow.outcomes(gate, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


def test_the_approval_of_a_finished_branch_carries_over_or_the_move_is_refused():
    paid = []
    thread = run_flow(two_gates(1, paid)).approve(at="manager", by="ada")
    with pytest.raises(Refused, match="After the join it would reach pay"):
        thread.move(two_gates(2, paid, role="director"))
    assert (thread.move(two_gates(2, paid)).approve(by="ben").status, paid) == ("completed", [1])


def clerk(version, pay):
    flow = Flow("desk", Job, version=version)
    agent = Agent(flow, "clerk", TASK, values=lambda job: {}, answer=Job.answer)
    agent.non_idempotent(tool(version="1")(pay), approval=True)
    flow.chain(START, agent.start)
    agent.then(END)
    return flow


def test_an_agents_call_waits_through_a_new_parameter_and_not_through_a_changed_one():
    paid = []

    def pay(usd: int) -> str:
        return "Paid."

    old = clerk(1, pay)

    def pay(usd: Decimal) -> str:
        return "Paid."

    retyped = clerk(2, pay)

    def pay(usd: int, note: str = "none") -> str:
        paid.append((usd, note))
        return "Paid."

    thread = run_flow(old, script={TASK: InTurn(asks("pay", usd=1), asks("pay", usd=2), "Done."), "pay": REAL})
    with pytest.raises(Refused, match="whose parameters have changed"):
        thread.move(retyped)
    thread.move(clerk(1, pay)).approve().move(clerk(2, pay)).approve()
    assert (thread.status, paid, opened(thread)) == ("completed", [(1, "none"), (2, "none")], 2)


def nested(version, fields):
    """A map whose items each fork, join and then wait. Each version renames every function, and adds a field."""
    state = state_with(items=(Input[list[int]], [1, 2]), seen=Local[str], **dict.fromkeys(fields, Append[str]))
    flow = Flow("nested", state, version=version)

    def node(name):
        def write(s, ctx):
            patch = state.log.add(f"{name}:{len(s.log)}") | state.seen.set(name)
            return patch | getattr(state, fields[-1]).add(name)

        writes = [state.log, state.seen, getattr(state, fields[-1])]
        return flow.pure(name=f"{name}{version}", writes=writes)(write)

    plan, item, left, right, joined, after, total = map(
        node, ["plan", "item", "left", "right", "joined", "after", "total"]
    )
    first, last = flow.gate("first", subject=state.seen), flow.gate("last", subject=state.seen)
    flow.chain(START, plan)
    flow.map(plan, over=state.items, to=item, join=total)
    flow.fork(item, to=[left, first], join=joined)
    flow.outcomes(first, approved=right, rejected=END)
    flow.outcomes(last, approved=after, rejected=END)
    flow.chain(left, joined, last)
    flow.chain(right, joined)
    flow.chain(after, total, END)
    if version > 1:
        names = [name[:-1] for name in flow.nodes if name[-1].isdigit()]
        flow.migrate(from_version=version - 1, nodes={f"{name}{version - 1}": f"{name}{version}" for name in names})
    return flow


def test_a_move_before_each_decision_in_nested_splits_changes_no_value_that_a_node_reads():
    versions = [nested(version, "abcde"[:version]) for version in range(1, 6)]
    unmoved, moved = run_flow(versions[0]), run_flow(versions[0])
    for flow in versions[1:]:
        unmoved.approve()
        moved.move(flow).approve()
    assert (moved.status, moved.state.log, opened(moved)) == ("completed", unmoved.state.log, 4)
    assert sorted(each for name in "abcde" for each in getattr(moved.state, name)) == sorted(unmoved.state.a)
    verify(moved, *versions)


@pytest.mark.parametrize(
    ("migration", "why"),
    [
        ({"from_version": 2}, "cannot migrate from version 2"),
        ({"from_version": 1, "nodes": {"a": "nowhere"}}, "cannot lead to nowhere"),
        ({"from_version": 1, "nodes": {"a": "START"}}, "cannot lead to START"),
        ({"from_version": 1, "nodes": ["a"]}, "as a dict"),
    ],
)
def test_a_wrong_declaration_is_refused_when_the_flow_loads(migration, why):
    with pytest.raises(FlowError, match=why):
        migrating(refunds(version=2), **migration).graph  # noqa: B018


@pytest.mark.parametrize("target", ["review2", "check"])
def test_no_policy_approves_a_request_that_a_move_took_from_a_person(target):
    class Tip(State):
        usd: Replace[int] = 9

    def tips(version, p_error):
        flow = Flow("tips", Tip, version=version)
        risk = Risk(p_error=p_error, harm_usd=100, review_usd=1)
        review = flow.gate(f"review{version}", subject=Tip.usd, risk=lambda tip: risk, auto_approve_low_risk=True)
        flow.chain(START, flow.pure(name="check")(lambda tip, ctx: Patch()), review)
        flow.outcomes(review, approved=END, rejected=END)
        return flow

    newer = tips(2, p_error=0.001)
    newer.migrate(from_version=1, nodes={"review1": target})

    assert run_flow(newer).outcome == "approved"
    moved = run_flow(tips(1, p_error=0.9)).move(newer)
    assert (moved.status, moved.current_nodes) == ("waiting_for_human_review", ["review2"])
