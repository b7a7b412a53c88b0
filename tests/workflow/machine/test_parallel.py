"""Parallel work merges once, in a fixed order."""

import pytest

from audit.integrity.database import verify_database
from audit.replay import replay, transcript_of
from tests.harness import ADA, BEN, in_parallel, run, start, work
from vidima import END, START, Append, Choice, Fatal, Flow, Input, Local, Patch, State, Sum
from vidima.testing import run_flow
from workflow.actions import cancel_thread, retry_thread
from workflow.models import Branch
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db


class Work(State):
    items: Input[list[str]] = Input([])
    mine: Local[str]
    log: Append[str]
    total: Sum[int]


def logging_node(flow, name, body=None, kind="pure", **options):
    def node(w, ctx):
        return Work.log.add(body(w, ctx) if body else name)

    node.__name__ = name
    return getattr(flow, kind)(writes=[Work.log], **options)(node)


def forking(**bodies):
    flow = Flow("forking", Work)
    branches, join = [logging_node(flow, name, body) for name, body in bodies.items()], logging_node(flow, "join")
    flow.fork(START, to=branches, join=join)
    for branch in branches:
        flow.chain(branch, join)
    flow.chain(join, END)
    return flow


def paying_each(at_once):
    flow, paid = Flow("paying", Work), {}

    @flow.pure(writes=[Work.mine])
    def pick(w, ctx):
        return Work.mine.set(ctx.item(Work.items))

    gate, join = flow.gate("gate", subject=Work.mine), logging_node(flow, "join")

    @flow.non_idempotent(approval=gate, writes=[Work.log])
    def pay(w, ctx, item):
        paid[ctx.key] = item.value
        return Work.log.add(item.value)

    flow.map(START, over=Work.items, to=pick, join=join, at_once=at_once)
    flow.chain(pick, gate)
    flow.outcomes(gate, approved=pay, rejected=join)
    flow.chain(pay, join, END)
    return flow, paid


def test_patches_merge_in_declared_order_and_siblings_are_unseen():
    flow = forking(a=lambda w, ctx: f"a saw {w.log}", b=lambda w, ctx: f"b saw {w.log}")
    thread = start(flow)
    first, second = thread.claim(flow), thread.claim(flow)
    assert thread.current_nodes == ["a", "b"]
    second.perform().commit()
    first.perform().commit()
    work()
    assert thread.state["log"] == ["a saw []", "b saw []", "join"]


def test_retrying_a_failed_branch_runs_no_other_again():
    broken = [True]

    def flaky(w, ctx):
        if broken:
            raise Fatal("down")
        return "b"

    thread = run(forking(a=None, b=flaky, c=None))
    assert (thread.status, thread.current_nodes, thread.path) == ("failed", ["b"], ["a", "b"])
    broken.clear()
    retry_thread(thread.id, by=ADA, reason="mended")
    work()
    assert [step.node for step in thread.steps()] == ["a", "b", "b", "c", "join"]
    assert thread.state["log"] == ["a", "b", "c", "join"]


def test_a_map_over_no_items_runs_its_join_once():
    assert run(paying_each(2)[0]).state["log"] == ["join"]


def test_a_map_past_the_limit_is_refused(configure):
    configure(max_map_items=2)
    thread = run(paying_each(2)[0], items=list("abc"))
    assert (thread.status, thread.steps()) == ("failed", [])
    assert "`items` has 3 items, and a map takes at most 2" in thread.reason


def test_items_that_wait_free_their_places_and_queue_for_them_again():
    flow, paid = paying_each(at_once=2)
    thread = run(flow, items=list("abcd"))
    assert len(thread.requests()) == 4
    for request in reversed(thread.requests()):
        thread.answer("approved", request=request)

    workers = [thread.claim(flow) for _ in range(3)]
    assert workers[2] is None
    for worker in workers[:2]:
        worker.perform().commit()
    work()
    assert (thread.state["log"], sorted(paid.values())) == ([*"abcd", "join"], list("abcd"))
    assert "mine" not in thread.state
    assert sorted(step.item for step in thread.steps("pay")) == [0, 1, 2, 3]


def test_an_ending_branch_waits_for_a_siblings_unknown_effect():
    flow = Flow("ending", Work)
    pay, quit = logging_node(flow, "pay", lambda w, ctx: 1 / 0, "non_idempotent"), logging_node(flow, "quit")
    join = logging_node(flow, "join")
    flow.fork(START, to=[pay, quit], join=join)
    flow.chain(pay, join, END)
    flow.route(quit, stop=END, go=join)(lambda w, ctx: Choice("stop", because="not needed"))
    thread = run(flow)
    assert thread.status == "waiting_for_reconciliation"
    thread.settle("happened", output={"log": ["paid"]})
    assert (thread.status, thread.state["log"]) == ("completed", ["paid", "quit"])


def ending_on_rejection(broken=()):
    flow = Flow("ending", Work, facts=[Work.total])

    @flow.pure(writes=[Work.mine])
    def pick(w, ctx):
        return Work.mine.set(ctx.item(Work.items))

    @flow.pure(writes=[Work.log, Work.total])
    def keep(w, ctx):
        if w.mine in broken:
            raise Fatal("down")
        return Work.log.add(w.mine) | Work.total.add(1)

    gate, join = flow.gate("gate", subject=Work.mine), logging_node(flow, "join")
    flow.map(START, over=Work.items, to=pick, join=join, at_once=1)
    flow.chain(pick, gate)
    flow.outcomes(gate, approved=keep, rejected=END)
    flow.chain(keep, join, END)
    return flow


@pytest.mark.django_db(transaction=True)
def test_items_at_a_gate_outlast_one_that_reaches_end():
    flow = ending_on_rejection()
    thread = run(flow, items=list("abc"))
    thread.decide("rejected", comment="no")
    assert (thread.status, len(thread.requests())) == ("waiting_for_human_review", 2)
    thread.decide()
    thread.decide()
    assert (thread.status, thread.state["log"], thread.facts) == ("completed", ["b", "c"], {"total": 2})
    assert thread.reason == "Ended after START: 1 of 3 items reached END, so join did not run"
    assert replay(transcript_of(thread.id), flow).difference is None
    assert verify_database()["threads"] == 1


def test_a_retry_remembers_that_an_item_reached_end():
    broken = ["b"]
    thread = run(ending_on_rejection(broken), items=list("abc"))
    thread.decide("rejected", comment="no")
    thread.decide()
    assert thread.status == "failed"
    broken.clear()
    retry_thread(thread.id, by=ADA, reason="fixed")
    work()
    thread.decide()
    assert (thread.status, thread.state["log"]) == ("completed", ["b", "c"])


def test_a_retry_goes_on_from_a_branch_that_is_stored_halted_at_end():
    broken = ["b"]
    thread = run(ending_on_rejection(broken), items=list("ab"))
    thread.decide(request=thread.requests()[1])
    assert Branch.objects.filter(phase="halted").update(node="END") == 1
    broken.clear()
    retry_thread(thread.id, by=ADA, reason="fixed")
    work()
    assert (thread.status, thread.state["log"]) == ("completed", ["b"])


def test_a_thread_can_be_cancelled_after_an_item_reached_end():
    thread = run(ending_on_rejection(), items=list("ab"))
    thread.decide("rejected", comment="no")
    cancel_thread(thread.id, by=ADA, reason="not needed")
    assert (thread.status, thread.requests()) == ("cancelled", [])


def test_end_in_an_inner_split_lets_all_else_start_and_finish_and_skips_the_joins_around_it():
    flow = Flow("nested", Work)
    item = logging_node(flow, "item", lambda w, ctx: ctx.item(Work.items))
    left, right, inner, outer = (logging_node(flow, name) for name in ("left", "right", "inner", "outer"))
    flow.fork(START, to=[left, right], join=outer)
    flow.map(left, over=Work.items, to=item, join=inner, at_once=1)
    flow.route(item, a=END, b=inner)(lambda w, ctx: Choice(ctx.item(Work.items), because=""))
    flow.chain(inner, outer, END)
    flow.chain(right, outer)
    thread = run(flow, items=list("abb"))
    assert (thread.status, thread.state["log"]) == ("completed", ["left", "a", "b", "b", "right"])
    assert "1 of 2 branches reached END, so outer did not run" in thread.reason


def test_a_branch_cannot_clear_a_list():
    flow = Flow("clearing", Work)

    @flow.pure(writes=[Work.log])
    def clear(w, ctx):
        return Work.log.clear()

    flow.fork(START, to=[clear], join=END)
    flow.chain(clear, END)
    assert "cannot be cleared inside a branch" in run(flow).reason


def test_keys_differ_across_loops_items_and_nested_maps():
    flow, keys = Flow("nested", Work), []

    @flow.pure(writes=[Work.total], max_visits=2)
    def lap(w, ctx):
        return Work.total.add(1)

    @flow.idempotent(max_visits=1)
    def leaf(w, ctx):
        keys.append(ctx.key)
        return Patch()

    outer, inner_join, outer_join = (logging_node(flow, name) for name in ("outer", "inner_join", "outer_join"))
    flow.chain(START, lap)
    flow.map(lap, over=Work.items, to=outer, join=outer_join, at_once=1)
    flow.map(outer, over=Work.items, to=leaf, join=inner_join)
    flow.chain(leaf, inner_join, outer_join)
    flow.route(outer_join, again=lap, done=END)(lambda w, ctx: Choice("again" if w.total < 2 else "done", because=""))
    assert run(flow, items=list("xxx")).status == "completed"
    assert len(set(keys)) == len(keys) == 18


@pytest.mark.django_db(transaction=True)
def test_two_gates_answered_at_one_instant_run_the_join_once():
    thread = run(paying_each(2)[0], items=list("ab"))

    def approving(request, by):
        return lambda: (thread.answer("approved", request=request, by=by), drive_thread(thread.id))[1]

    assert in_parallel(*map(approving, thread.requests(), [ADA, BEN])) == [None, None]
    work()
    assert thread.state["log"] == ["a", "b", "join"]


def test_the_facts_of_a_thread_that_stops_inside_a_map_hold_what_every_item_added():
    class Payouts(State):
        amounts: Input[list[int]]
        total: Sum[int]
        paid: Append[int]

    flow = Flow("payouts", Payouts, facts=[Payouts.total, Payouts.paid])
    begin, close = (flow.pure(name=name)(lambda state, ctx: Patch()) for name in ("begin", "close"))
    review = flow.gate("review", subject=Payouts.amounts)

    @flow.pure(writes=[Payouts.total, Payouts.paid])
    def pay(state, ctx):
        return Payouts.total.add(amount := ctx.item(Payouts.amounts)) | Payouts.paid.add(amount)

    flow.chain(START, begin)
    flow.map(begin, over=Payouts.amounts, to=review, join=close)
    flow.outcomes(review, approved=pay, rejected=close)
    flow.chain(pay, close, END)
    thread = run_flow(flow, {"amounts": [5000, 7, 9]}).approve(item=0).approve(item=1)
    assert thread.cancel().facts == {"total": 5007, "paid": [5000, 7]}
