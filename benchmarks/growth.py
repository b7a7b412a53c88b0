"""How bytes, CPU and memory grow for ten times the work.

python -m benchmarks.growth [CASE ...]

Threads are driven in this process, on SQLite unless DATABASE_URL names an empty database. Bytes are the lengths of all
values that the thread adds to any table. CPU is this process's, the least of several runs. Memory is the peak that
`tracemalloc` sees in a run of its own.
"""

import gc
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple
from uuid import UUID

import vidima
from vidima import END, START, Agent, AgentState, Context, Flow, Input, Message, Patch, Price, Prompt, Replace, ToolCall
from workflow.calls.models import StandIn

ROUNDS = 3
LIMIT = 13


class Research(AgentState):
    turns: Input[int]
    answer: Replace[str]


class Reader(StandIn):
    """Asks for one page on each turn, until it has read as many as the task says."""

    def answer(self, conversation):
        turn = len(conversation.messages) // 2
        if turn >= int(conversation.messages[1].text):
            return Message(role="assistant", text="Done.")
        call = ToolCall(tool="read_page", arguments={"number": turn})
        return Message(role="assistant", text=f"I will read page {turn}. " * 15, tool_calls=(call,))


@vidima.tool(version="1")
def read_page(number: int) -> str:
    """The text of a page."""
    return f"This is a line of page {number:04}.\n" * 70


def agent_flow():
    flow = Flow("research", Research, version=1)
    agent = Agent(
        flow,
        "reader",
        Prompt("research", "{{ turns }}", system="Read each page before you answer. " * 20, version="1"),
        values=lambda state: {"turns": state.turns},
        answer=Research.answer,
        model=Reader("reader", price=Price(input="1", output="1")),
        max_turns=1000,
    )
    agent.recorded(read_page)

    @flow.pure(writes=[])
    def done(state: Research, ctx: Context) -> Patch:
        return Patch()

    flow.chain(START, agent.start)
    agent.then(done)
    flow.chain(done, END)
    return flow


def run_agent(turns):
    return driven(vidima.start("research", {"turns": turns}))


class Case(NamedTuple):
    flow: Callable[[], Flow]
    run: Callable[[int], UUID]  # takes a thread of this size to its end
    size: int  # the smaller of the two


CASES = {"agent": Case(agent_flow, run_agent, 10)}


def driven(thread_id):
    """Drive a thread until it waits or ends."""
    from workflow.models import Thread
    from workflow.worker import drive_thread

    thread_id = UUID(str(thread_id))
    while Thread.objects.filter(id=thread_id, status="running").exists():
        drive_thread(thread_id)
    return thread_id


def stored_bytes():
    from django.db import connection

    total = 0
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            values = (value for row in cursor for value in row if value is not None)
            total += sum(len(value if isinstance(value, bytes | memoryview) else str(value)) for value in values)
    return total


def cpu_seconds(work):
    gc.collect()
    began = time.process_time()
    work()
    return time.process_time() - began


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def cost_of(work):
    return {"CPU ms": 1000 * min(cpu_seconds(work) for _ in range(ROUNDS)), "memory KB": peak_bytes(work) / 1000}


def measure(case, size):
    from workflow.models import Thread

    before = stored_bytes()
    thread = Thread.objects.get(id=case.run(size))
    assert thread.status == "completed", thread.reason
    return {"stored KB": (stored_bytes() - before) / 1000, **cost_of(lambda: case.run(size))}


def report(name, case):
    """Print each figure at both sizes. Returns whether all grew within the limit."""
    from workflow.runtime.registry import add_flow

    add_flow(case.flow())
    case.run(2)  # imports and caches
    small, large = measure(case, case.size), measure(case, case.size * 10)
    print(f"{name}, from {case.size:,} to {case.size * 10:,}")
    for figure in small:
        print(
            f"  {figure:<24}{small[figure]:>10,.0f}{large[figure]:>10,.0f}{large[figure] / small[figure]:>8.1f} times"
        )
    return all(large[figure] <= LIMIT * small[figure] for figure in small)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["VIDIMA_HOME"] = home

        from vidima.installation import open_site

        open_site()
        within_limit = [report(name, CASES[name]) for name in sys.argv[1:] or CASES]
        sys.exit(not all(within_limit))
