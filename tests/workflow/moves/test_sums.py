"""No move, patch or edge has a sum counted twice, or read before its branches have added to it."""

from uuid import uuid4

import pytest

from tests.harness import ADA, run, work
from vidima import END, START, Append, Choice, Flow, FlowError, Input, Local, Patch, Refused, State, Sum
from vidima.testing import run_flow
from workflow.actions import retry_thread
from workflow.repairs import patch_thread


class Order(State):
    lines: Input[list[int]] = Input([10, 20, 30])
    part: Local[list[int]]
    line: Local[int]
    total: Sum[int]
    seen: Append[int]


def node(flow, name, patch=lambda order, ctx: Patch(), *writes):
    return flow.pure(name=name, writes=writes)(patch)


def with_fee(version, **gate):
    flow, paid = Flow("fees", Order, version=version), []
    review = flow.gate("review", subject=Order.lines, **gate)
    fee = node(flow, "fee", lambda order, ctx: Order.total.add(5), Order.total)
    pay = flow.non_idempotent(name="pay", approval=review, reads=[Order.total])(
        lambda order, ctx, lines: paid.append(order.total) or Patch()
    )
    flow.chain(START, review)
    flow.outcomes(review, approved=fee, rejected=END)
    flow.chain(fee, flow.wait("goods", into=Order.seen), pay, END)
    return flow, paid


def test_a_move_back_to_a_gate_adds_nothing_twice():
    thread = run_flow(with_fee(1)[0]).approve()
    refused, _ = with_fee(2, independent=True)
    refused.migrate(from_version=1)
    with pytest.raises(Refused, match="fee would add to `total` a second time"):
        thread.move(refused)
    second, paid = with_fee(2, independent=True)
    second.migrate(from_version=1, state=lambda old: {"total": 0})
    assert (thread.move(second).approve().send("goods", 1).status, paid) == ("completed", [5])


def test_a_migration_in_a_map_cannot_compute_from_what_its_items_have_written():
    def booking(version):
        flow = Flow("books", Order, version=version)
        pick = node(flow, "pick", lambda order, ctx: Order.line.set(ctx.item(Order.lines)), Order.line)
        review = flow.gate("review", subject=Order.line)
        book = node(flow, "book", lambda order, ctx: Order.seen.add(order.line), Order.seen)
        flow.map(START, over=Order.lines, to=pick, join=END)
        flow.chain(pick, review)
        flow.outcomes(review, approved=book, rejected=END)
        flow.chain(book, END)
        return flow

    thread, second = run_flow(booking(1)).approve(item=0), booking(2)
    second.migrate(from_version=1, state=lambda old: {"total": sum(old["seen"])})
    with pytest.raises(Refused, match="uses what its branches have written"):
        thread.move(second)
    third = booking(2)
    third.migrate(from_version=1, state=lambda old: {"total": uuid4().int % 2**30})
    assert thread.move(third).status == "waiting_for_human_review"


def nested():
    flow = Flow("nested", Order)
    load = node(flow, "load", lambda order, ctx: Order.part.set([1, 2, 3, 4]), Order.part)
    add = node(flow, "add", lambda order, ctx: Order.total.add(ctx.item(Order.part)), Order.total)
    inner = node(flow, "inner", lambda order, ctx: Order.seen.add(order.total), Order.seen)
    outer = node(flow, "outer")
    flow.map(START, over=Order.lines, to=load, join=outer)
    flow.map(load, over=Order.part, to=add, join=inner)
    flow.chain(inner, outer, END)
    return flow, add, inner, outer


def test_an_inner_join_sees_its_items_after_a_patch_at_their_split(db, configure):
    configure(max_map_items=3)
    flow, add, inner, _ = nested()
    flow.chain(add, inner)
    thread = run(flow, lines=[1])
    patch_thread(thread.id, {"part": [1, 2, 3]}, by=ADA, authenticated="password", reason="Too long", step=1)
    retry_thread(thread.id, by=ADA, reason="Patched")
    work()
    assert thread.state["seen"] == [6]


def test_an_inner_branch_cannot_lead_to_the_outer_join():
    flow, add, inner, outer = nested()
    flow.route(add, ok=inner, skip=outer)(lambda order, ctx: Choice("ok", because=""))
    with pytest.raises(FlowError, match="leads to outer without passing its join, inner"):
        run_flow(flow)
