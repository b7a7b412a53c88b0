"""The forms that a flow's functions take, and the ways in which they fail."""

import asyncio
import functools
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from tests.harness import run
from tests.workflow.machine.effects import Order
from vidima import END, START, Choice, Fatal, Flow, FlowError, NotPerformed, OverBudget, Patch, Risk, tool
from workflow import serializers
from workflow.errors import TimedOut
from workflow.runtime.folds import VisitState

pytestmark = pytest.mark.django_db

HELD = "waiting_for_reconciliation"


def decorated(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


def never_awaiting(function):
    @functools.wraps(function)
    async def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def as_a_task(function):
    @functools.wraps(function)
    async def wrapper(*arguments):
        return asyncio.ensure_future(function(*arguments))

    return wrapper


@dataclass
class CallableObject:
    function: object

    def __call__(self, *arguments):
        return self.function(*arguments)


def giving(value):
    async def give(*arguments):
        await asyncio.sleep(0)
        return value

    return give


def one_node(body, kind="non_idempotent", **options):
    flow = Flow("one", Order)
    node = getattr(flow, kind)(writes=[Order.receipt], **options)(body)
    flow.chain(START, node, END)
    flow.fallback(node, error=END, budget=END)
    return flow


def raising(error):
    def act(order, ctx):
        raise error

    return act


def ending(thread):
    return [step.status for step in thread.steps()], HELD if thread.status == HELD else thread.moves[-1].label


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("wrap", [decorated, never_awaiting, as_a_task, functools.partial, CallableObject])
def test_an_awaitable_result_is_awaited_wherever_it_comes_from(wrap):
    flow, look_up = Flow("awaiting", Order), tool(version="1")(wrap(giving("looked up")))

    async def ask(order, ctx):
        return Order.receipt.set(await ctx.call_async(look_up))

    async def pay(order, ctx):
        raise OSError

    first = flow.recorded(writes=[Order.receipt])(wrap(ask))
    second = flow.non_idempotent(writes=[Order.log], probe=wrap(giving(Order.log.add("found"))))(never_awaiting(pay))
    wait = flow.wait("wait", until=wrap(giving(datetime(2000, 1, 1, tzinfo=UTC))))
    risk = wrap(giving(Risk(p_error=0.5, harm_usd="8", review_usd="1")))
    gate = flow.gate("gate", subject=Order.receipt, quorum=wrap(giving(2)), risk=risk)
    flow.chain(START, first, second)
    flow.route(second, on=wait)(wrap(giving(Choice("on", because=""))))
    flow.chain(wait, gate)
    flow.outcomes(gate, approved=END, rejected=END)

    thread = run(flow)
    assert thread.state == {"receipt": "looked up", "log": ["found"]}
    manifest = thread.requests()[0].data["manifest"]
    assert (manifest["quorum"], manifest["risk"]["p_error"]) == (2, "0.5")


def generator(*arguments):
    yield Patch()


async def async_generator(*arguments):
    yield Patch()


@pytest.mark.parametrize("function", [generator, async_generator, functools.partial(generator)])
@pytest.mark.parametrize(
    "declare",
    [
        lambda flow, function: flow.pure()(function),
        lambda flow, function: flow.idempotent(probe=function)(giving(Patch())),
        lambda flow, function: flow.route(START, on=END)(function),
        lambda flow, function: flow.wait("wait", until=function),
        lambda flow, function: flow.gate("gate", subject=Order.receipt, quorum=function),
        lambda flow, function: flow.gate("gate", subject=Order.receipt, risk=function),
        lambda flow, function: tool(version="1")(function),
    ],
)
def test_a_generator_is_refused_at_load(declare, function):
    with pytest.raises(FlowError, match="in place of `yield`"):
        declare(Flow("generating", Order), function)


def group(*errors):
    return BaseExceptionGroup("tasks", [BaseExceptionGroup("inner", errors)])


@pytest.mark.parametrize(
    ("kind", "error", "statuses", "then"),
    [
        ("recorded", asyncio.CancelledError(), ["failed"] * 3, "error"),
        ("recorded", GeneratorExit(), ["failed"] * 3, "error"),
        ("recorded", BaseException(), ["failed"] * 3, "error"),
        ("recorded", group(asyncio.CancelledError(), OSError()), ["failed"] * 3, "error"),
        ("recorded", group(OSError(), OverBudget()), ["failed"], "budget"),
        ("recorded", group(OverBudget(), Fatal()), ["failed"], "error"),
        ("recorded", group(OSError(), TimedOut()), ["timed_out"] * 3, "error"),
        ("non_idempotent", asyncio.CancelledError(), ["unknown"], HELD),
        ("non_idempotent", group(NotPerformed(), NotPerformed()), ["failed"], "error"),
        ("non_idempotent", group(NotPerformed(), OSError()), ["unknown"], HELD),
    ],
)
def test_any_exception_follows_the_class_of_its_node(kind, error, statuses, then):
    assert ending(run(one_node(raising(error), kind))) == (statuses, then)


def test_a_group_reads_as_its_member():
    thread = run(one_node(raising(group(Fatal("no such account"))), "pure"))
    assert thread.moves[-1].because == "act raised Fatal: no such account"
    assert "ExceptionGroup" not in str(serializers.details(thread.row))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), group(KeyboardInterrupt()), pytest.fail.Exception()])
def test_what_stops_the_worker_is_no_failure_of_the_node(error):
    with pytest.raises(type(error)):
        run(one_node(raising(error)))


@pytest.mark.django_db(transaction=True)
def test_a_task_that_was_not_performed_does_not_hide_its_siblings_effect():
    pay = tool(version="1")(giving("paid"))

    async def decline_after(payment):
        await payment
        raise NotPerformed

    async def act(order, ctx):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(decline_after(tasks.create_task(ctx.call_async(pay))))

    assert run(one_node(act)).status == HELD


def test_a_cancelled_tool_is_a_failed_call():
    @tool(version="1")
    async def look_up():
        raise asyncio.CancelledError

    def act(order, ctx):
        return ctx.call(look_up)

    (call,) = run(one_node(act, "recorded", attempts=1)).calls()
    assert (call.status, call.reason) == ("failed", "raised CancelledError")


def test_a_cancelled_route_leaves_its_effect_completed():
    flow = Flow("routed", Order)
    pay = flow.non_idempotent()(giving(Patch()))
    flow.chain(START, pay)
    flow.route(pay, on=END)(raising(asyncio.CancelledError()))
    thread = run(flow)
    assert (thread.cause, [step.status for step in thread.steps()]) == ("route", ["completed"])


def too_few_parameters(function):
    return functools.wraps(function)(lambda order: function(order, None))


@pytest.mark.parametrize("body", [too_few_parameters(giving(Patch())), decorated(generator)])
def test_an_effect_whose_code_cannot_be_entered_is_not_reconciled(body):
    assert ending(run(one_node(body))) == (["failed"], "error")


@pytest.mark.parametrize(("error", "status"), [(OSError(), "failed"), (TimedOut(), "timed_out")])
def test_an_effect_that_fails_while_its_state_is_read_is_not_reconciled(monkeypatch, error, status):
    monkeypatch.setattr(VisitState, "load", raising(error))
    assert ending(run(one_node(giving(Patch())))) == ([status], "error")


def test_an_effect_whose_declared_reads_do_not_decode_is_not_reconciled(monkeypatch):
    def act(order, ctx):
        return Order.receipt.set(order.log[0])

    monkeypatch.setattr(type(Order.log), "decode", raising(ValueError()))
    assert ending(run(one_node(act, reads=[Order.log]))) == (["failed"], "error")
