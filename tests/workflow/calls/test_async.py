import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db.backends.signals import connection_created

from tests.harness import run
from tests.servers import wait_until
from tests.workflow.calls.flows import SAY, Result, flow_of, statuses
from tests.workflow.calls.server import Refuse
from vidima import END, START, Flow, tool
from workflow.models import Thread
from workflow.store.pool import pool

pytestmark = pytest.mark.django_db(transaction=True)


def run_async(work, **options):
    flow = Flow("asynchronous", Result)

    @flow.recorded(writes=[Result.value], **options)
    async def node(state, ctx):
        return Result.value.set(await work(ctx))

    flow.chain(START, node, END)
    return run(flow)


@tool(version="1")
async def double(n: int) -> int:
    await asyncio.sleep(0)
    return 2 * n


@tool(version="1")
def count_threads() -> int:
    return Thread.objects.count()


@pytest.fixture
def opened():
    """Database connections that threads other than the test's have opened."""
    found = []

    def note(connection, **_):
        if threading.current_thread().name not in ("MainThread", "vidima-leases"):
            found.append(connection)

    pool.close_idle(0)
    connection_created.connect(note)
    yield found
    connection_created.disconnect(note)


def assert_all_were_borrowed(opened):
    pool.close_idle(0)
    assert {each.connection for each in opened} == {None}


def test_every_kind_of_call_works_in_an_async_node(server):
    async def work(ctx):
        plain = [ctx.ask(SAY, {"what": 1}), ctx.call(double, 1), ctx.call(count_threads)]
        return [*plain, await ctx.call_async(double, 2), await ctx.call_async(count_threads)]

    assert run_async(work).state["value"] == ["Hello.", 2, 1, 4, 1]


def test_an_async_tool_works_in_a_plain_node():
    assert run(flow_of(lambda ctx: ctx.call(double, 4))).state["value"] == 8


def test_an_async_tool_runs_on_its_nodes_loop():
    loops = []

    @tool(version="1")
    async def note_loop() -> None:
        loops.append(asyncio.get_running_loop())

    async def work(ctx):
        await ctx.call_async(note_loop)
        return loops == [asyncio.get_running_loop()]

    assert run_async(work).state["value"] is True


def test_one_node_has_many_calls_out_at_once_and_leaves_no_connection_open(server, opened):
    together = threading.Barrier(20, timeout=60)
    server.will(lambda seen: (together.wait(), seen.body["messages"][0]["content"])[1])

    async def work(ctx):
        return await asyncio.gather(*(ctx.ask_async(SAY, {"what": n}) for n in range(20)))

    thread = run_async(work)
    assert (thread.state["value"], thread.input_tokens) == ([f"Say {n}." for n in range(20)], 200)
    assert_all_were_borrowed(opened)


def test_threads_that_a_node_starts_leave_no_connection_open(server, opened):
    def work(ctx):
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda n: ctx.ask(SAY, {"what": n}), range(8)))

    assert statuses(run(flow_of(work))) == ["completed"] * 8
    assert_all_were_borrowed(opened)


def test_a_call_in_flight_when_another_fails_is_waited_for_and_reused(server):
    failed = threading.Event()

    def reply(seen):
        if "slow" in seen.text:
            return failed.wait(60) and "Slow."
        wait_until(lambda: len(server.seen) >= 2, "both requests")
        return "Quick." if failed.is_set() else Refuse(500)

    async def work(ctx):
        try:
            return await asyncio.gather(*(ctx.ask_async(SAY, {"what": what}) for what in ("slow", "quick")))
        finally:
            failed.set()

    server.will(reply)
    thread = run_async(work)
    assert (thread.state["value"], len(server.seen)) == (["Slow.", "Quick."], 3)


def test_an_async_node_times_out():
    thread = run_async(lambda ctx: asyncio.sleep(600), timeout=timedelta(seconds=0.2), attempts=1)
    assert [step.status for step in thread.steps()] == ["timed_out"]
