import threading
from decimal import Decimal

import pytest

from tests.harness import ADA, in_parallel, pass_time, run, start, work
from tests.servers import wait_until
from tests.workflow.calls.flows import SAY, Result, ask, flow_of, statuses
from tests.workflow.calls.server import HANG_UP, MODELS
from tests.workflow.calls.wire import Say
from vidima import END, START, Budget, Choice, Flow, Local, Model, Patch, Price, State, tool
from workflow.actions import raise_budget, retry_thread
from workflow.machine import budgets
from workflow.models import Call, Day
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db(transaction=True)

DIME_A_TOKEN = Price(input="0", output="100000")
THIRTY_CENTS = Model(MODELS["openai"], max_tokens=3, price=DIME_A_TOKEN)
TEN_CENTS = Model("openai:tiny", max_tokens=1, price=DIME_A_TOKEN)


class Five(State):
    items: Local[list[int]] = Local([1, 2, 3, 4, 5])


def five_at_once(model):
    flow = Flow("five", Five, budget=Budget(usd="1.00"))

    @flow.recorded()
    def spend(state, ctx):
        ctx.ask(SAY, {"what": ctx.item(Five.items)}, model=model)
        return Patch()

    @flow.pure()
    def join(state, ctx):
        return Patch()

    flow.map(START, over=Five.items, to=spend, join=join)
    flow.chain(spend, join, END)
    flow.fallback(spend, budget=join)
    return flow


def hold_until_two_wait(server, monkeypatch, output_tokens):
    """Replies wait until three calls are out and two others have been turned away. Gives the counts of calls out."""
    turned_away, out, reserve = set(), [], budgets.reserve

    def watched(run, *arguments, **more):
        reserved = reserve(run, *arguments, **more)
        if reserved is None and Call.objects.filter(status="running").count() == 3:
            turned_away.add(threading.get_ident())
        return reserved

    def reply(_):
        wait_until(lambda: len(turned_away) >= 2 and len(server.seen) >= 3, "two calls to wait")
        with first:
            out.append(len(server.seen))
        return Say(tokens=(10, output_tokens))

    first = threading.Lock()
    monkeypatch.setattr(budgets, "reserve", watched)
    server.will(reply)
    return out


@pytest.mark.parametrize(("output_tokens", "made", "spent"), [(3, 3, "0.9"), (1, 5, "0.5")])
def test_parallel_calls_wait_for_each_others_reservations(server, provider, monkeypatch, output_tokens, made, spent):
    out = hold_until_two_wait(server, monkeypatch, output_tokens)
    flow = five_at_once(Model(MODELS[provider], max_tokens=3, price=DIME_A_TOKEN))
    thread = start(flow)
    thread.claim(flow).perform().commit()  # counts the items
    workers = [thread.claim(flow) for _ in range(5)]
    assert in_parallel(*(lambda worker=worker: worker.perform().commit() for worker in workers)) == [None] * 5
    work()
    assert (thread.status, out[0], len(server.seen), thread.cost_usd) == ("completed", 3, made, Decimal(spent))


@pytest.mark.parametrize(("output_tokens", "made", "spent"), [(3, 3, 900), (1, 5, 500)])
def test_a_flows_threads_share_its_daily_budget(server, monkeypatch, output_tokens, made, spent, midday):
    out = hold_until_two_wait(server, monkeypatch, output_tokens)
    flow = flow_of(lambda ctx: ctx.ask(SAY, {"what": 1}, model=THIRTY_CENTS), daily_usd="1.00")
    threads = [start(flow) for _ in range(5)]
    assert in_parallel(*(lambda thread=thread: drive_thread(thread.id) for thread in threads)) == [None] * 5
    assert (out[0], [thread.status for thread in threads].count("completed")) == (3, made)
    assert list(Day.objects.values_list("spent_nanos", "reserved_nanos")) == [(spent * 10**6, 0)]


def test_a_daily_budget_counts_lost_calls_and_starts_afresh_the_next_day(server, midday):
    server.will(HANG_UP, Say(tokens=(10, 1)))
    left = []

    def spend(ctx):
        left.append(ctx.remaining.usd)
        return ctx.ask(SAY, {"what": 1}, model=THIRTY_CENTS)

    thread = run(flow_of(spend, daily_usd="0.50", budget=Budget(usd="9")))
    assert (thread.cause, "the flow's budget for today has $0.2 left" in thread.reason) == ("budget", True)
    pass_time(days=1)
    retry_thread(thread.id, by=ADA, reason="A new day.")
    work()
    assert (thread.status, left) == ("completed", [Decimal("0.5"), Decimal("0.2"), Decimal("0.5")])


def test_a_reply_that_comes_after_its_call_was_given_up_corrects_the_day(server):
    flow = flow_of(lambda ctx: ctx.ask(SAY, {"what": 1}, model=THIRTY_CENTS), daily_usd="1", attempts=1)
    thread, swept = start(flow), threading.Event()
    server.will(lambda _: swept.wait(60) and Say(tokens=(10, 1)))

    def sweep():
        wait_until(lambda: server.seen, "the request")
        pass_time(hours=0.5)
        estimate = thread.cost_usd
        swept.set()
        return estimate

    assert in_parallel(thread.claim(flow).perform, sweep)[1] == Decimal("0.3")
    assert list(Day.objects.values_list("spent_nanos", "reserved_nanos")) == [(10**8, 0)] == [(thread.cost_nanos, 0)]


def test_a_flow_with_no_daily_budget_keeps_no_totals(server):
    assert (ask(budget=Budget(usd="1")).status, Day.objects.count()) == ("completed", 0)


def test_the_first_model_that_fits_is_taken_and_the_transition_says_why(server):
    server.will(Say(tokens=(10, 1)))
    thread = ask([THIRTY_CENTS, TEN_CENTS], budget=Budget(usd="0.2"))
    assert [seen.body["model"] for seen in server.seen] == ["tiny"]
    assert (
        thread.moves[-1].because == "Asked openai:tiny: openai:gpt-4o-mini may cost $0.3, and the budget has $0.2 left."
    )


def test_a_route_sees_what_remains_and_a_fallback_catches_the_refusal(server):
    server.will(Say(tokens=(10, 3)))
    flow = Flow("steered", Result, budget=Budget(usd="0.70"))

    @flow.recorded(max_visits=9)
    def spend(state, ctx):
        ctx.ask(SAY, {"what": 1}, model=THIRTY_CENTS)
        return Patch()

    @flow.route(spend, again=spend)
    def onward(state, ctx):
        return Choice("again", because=f"{ctx.remaining.usd} left")

    flow.chain(START, spend)
    flow.fallback(spend, budget=END)
    *_, first, second, last = run(flow).moves
    assert (first.because, second.because, last.label) == ("0.4 left", "0.1 left", "budget")
    assert "may cost $0.3, and the budget has $0.1 left" in last.because


def test_tokens_and_tool_calls_have_ceilings(server):
    @tool(version="1")
    def ping(n: int) -> int:
        return n

    assert "may use" in ask(budget=Budget(tokens=500)).reason
    thread = run(flow_of(lambda ctx: [ctx.call(ping, n) for n in range(5)], budget=Budget(tool_calls=2)))
    assert (thread.cause, thread.tool_calls, server.seen) == ("budget", 2, [])


def test_a_raised_budget_lets_a_thread_go_on_without_paying_twice(server):
    server.will(Say(tokens=(10, 3)))
    flow = flow_of(
        lambda ctx: [ctx.ask(SAY, {"what": n}, model=THIRTY_CENTS) for n in (1, 2)], budget=Budget(usd="0.4")
    )
    thread = run(flow)
    raise_budget(thread.id, Budget(usd="1"), by=ADA, authenticated="password", reason="It is worth it.")
    work()
    assert (thread.status, statuses(thread), len(server.seen)) == ("completed", ["completed", "reused", "completed"], 2)
