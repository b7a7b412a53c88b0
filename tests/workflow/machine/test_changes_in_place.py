"""A change made in place to the state is kept by a patch, or is an error that names its field."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property

import pytest
from pydantic import BaseModel

from audit.integrity.database import verify_database
from audit.replay import replay, transcript_of
from tests.harness import ADA, run, work
from vidima import END, START, Append, Choice, Flow, Input, Patch, Replace, Risk, State, tool
from workflow.actions import retry_thread

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite]


@dataclass(slots=True)
class Line:
    price: Decimal


class Order(BaseModel):
    amount: int = 500
    lines: list[Line] = [Line(Decimal("2.0")), Line(Decimal(1))]
    tags: set[str] = set()
    notes: dict[str, list[str]] = {"a": []}

    @cached_property
    def total(self):
        return sum(line.price for line in self.lines)


class Shop(State):
    given: Input[list[Order]] = Input([Order()])
    order: Replace[Order] = Replace(Order())
    done: Append[Order]
    log: Append[str]


def changing(change, returning=lambda shop: Patch(), kind="pure", writes=(Shop.order, Shop.done, Shop.log)):
    flow = Flow("changing", Shop)

    @getattr(flow, kind)(writes=writes)
    def act(shop, ctx):
        change(shop, ctx)
        return returning(shop)

    flow.chain(START, act, END)
    return flow


def lower(order):
    order.amount = 5
    return order


def names(thread, field):
    return f"the field `{field}` was changed in place" in thread.reason


def paying_tool(paid):
    @tool(version="1")
    def pay(amount: int) -> None:
        paid.append(amount)

    return pay


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("log", lambda shop, ctx: shop.log.append("x")),
        ("order", lambda shop, ctx: lower(shop.order)),
        ("order", lambda shop, ctx: shop.order.lines.reverse()),
        ("order", lambda shop, ctx: shop.order.tags.add("x")),
        ("order", lambda shop, ctx: shop.order.notes["a"].append("x")),
        ("order", lambda shop, ctx: setattr(shop.order.lines[0], "price", Decimal("2.00"))),
        ("given", lambda shop, ctx: shop.given.clear()),
    ],
)
def test_a_change_that_no_patch_keeps_fails_its_step(field, change):
    thread = run(changing(change, lambda shop: Shop.log.add("another")))
    assert (thread.status, [step.status for step in thread.steps()]) == ("failed", ["failed"])
    assert (names(thread, field), thread.state["log"]) == (True, [])


@pytest.mark.parametrize(
    ("change", "returning", "kept"),
    [
        (lambda s, ctx: lower(s.order), lambda s: Shop.order.set(s.order), lambda s: s["order"]["amount"] == 5),
        (lambda s, ctx: lower(s.given[0]), lambda s: Shop.done.add(s.given[0]), lambda s: s["done"][0]["amount"] == 5),
        (
            lambda s, ctx: s.order.lines.reverse(),
            lambda s: Shop.done.add(Order(lines=s.order.lines)),
            lambda s: s["done"][0]["lines"][0] == {"price": "1"},
        ),
        (lambda s, ctx: s.log.append("x"), lambda s: Shop.log.add("x"), lambda s: s["log"] == ["x"]),
    ],
)
def test_a_change_that_is_returned_is_kept(change, returning, kept):
    thread = run(changing(change, returning))
    assert (thread.status, kept(thread.state)) == ("completed", True)


def test_a_cached_property_an_equal_value_and_a_changed_copy_are_no_change():
    def read(shop, ctx):
        assert shop.order.total == 3
        shop.order.lines[0].price = Decimal("2.0")
        lower(shop.order.model_copy())

    assert run(changing(read)).status == "completed"


@pytest.mark.parametrize("kind", ["recorded", "non_idempotent"])
def test_a_node_may_make_a_call_with_a_change_that_it_then_returns(kind):
    pay = paying_tool(paid := [])
    flow = changing(lambda s, ctx: ctx.call(pay, lower(s.order).amount), lambda s: Shop.order.set(s.order), kind)
    assert (run(flow).state["order"]["amount"], paid) == (5, [5])


@pytest.mark.parametrize("read", [lambda shop, approved: approved.value, lambda shop, approved: shop.order])
def test_an_effect_makes_no_call_once_it_has_changed_what_was_approved(read):
    flow, pay = Flow("guarded", Shop), paying_tool(paid := [])
    gate = flow.gate("gate", subject=Shop.order)

    @flow.non_idempotent(approval=gate, writes=[Shop.order])
    def act(shop, ctx, approved):
        order = lower(read(shop, approved))
        ctx.call(pay, order.amount)
        return Shop.order.set(order)

    flow.chain(START, gate)
    flow.outcomes(gate, approved=act, rejected=END)
    flow.chain(act, END)
    thread = run(flow)
    thread.decide()
    # It was entered, so it may have acted in some other way.
    assert (paid, thread.calls(), thread.status) == ([], [], "waiting_for_reconciliation")
    assert "`order` was changed in place" in transcript_of(thread.id).error(thread.steps()[-1])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("kind", ["idempotent", "non_idempotent"])
def test_an_effect_that_has_acted_completes_and_its_thread_fails(kind):
    paid = []
    flow = changing(lambda shop, ctx: paid.append(lower(shop.order)), lambda shop: Shop.log.add("paid"), kind)
    thread = run(flow)
    assert (thread.status, names(thread, "order"), thread.state["log"]) == ("failed", True, ["paid"])
    assert replay(transcript_of(thread.id), flow).difference is None
    retry_thread(thread.id, by=ADA, reason="seen")
    work()
    assert (thread.status, [step.status for step in thread.steps()], len(paid)) == ("completed", ["completed"], 1)
    assert verify_database()["threads"] == 1


@pytest.mark.parametrize("returned", [True, False])
def test_the_item_of_a_map(returned):
    flow = Flow("mapping", Shop)

    @flow.pure(writes=[Shop.done])
    def act(shop, ctx):
        item = lower(ctx.item(Shop.given))
        return Shop.done.add(item) if returned else Patch()

    flow.map(START, over=Shop.given, to=act, join=END)
    flow.chain(act, END)
    thread = run(flow)
    assert (thread.status, names(thread, "given")) == (("completed", False) if returned else ("failed", True))


def test_a_route():
    flow = Flow("routed", Shop)
    flow.route(START, on=END)(lambda shop, ctx: lower(shop.order) and Choice("on", because=""))
    assert names(run(flow), "order")


def test_a_wait():
    flow = Flow("waiting", Shop)
    flow.chain(START, flow.wait("wait", until=lambda shop: lower(shop.order) and datetime.now(UTC)), END)
    assert names(run(flow), "order")


def gated(**options):
    flow = Flow("gated", Shop)
    gate = flow.gate("gate", subject=Shop.order, **options)
    flow.chain(START, gate)
    flow.outcomes(gate, approved=END, rejected=END)
    return run(flow)


def test_a_quorum():
    assert names(gated(quorum=lambda shop: lower(shop.order).amount), "order")


def test_a_risk_leaves_the_request_to_a_person():
    def risk(shop):
        return Risk(p_error=0, harm_usd=str(lower(shop.order).amount), review_usd="1")

    (request,) = gated(risk=risk, auto_approve_low_risk=True).requests()
    assert not request.data["manifest"].get("risk")


def test_a_probe_settles_nothing():
    flow = Flow("probed", Shop)

    @flow.non_idempotent(probe=lambda shop, ctx: lower(shop.order) and Patch())
    def act(shop, ctx):
        raise OSError

    flow.chain(START, act, END)
    thread = run(flow)
    assert (thread.status, thread.events("effect.probed")[0].data["found"]) == ("waiting_for_reconciliation", "error")
