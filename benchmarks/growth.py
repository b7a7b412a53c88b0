"""How bytes, CPU and memory grow for ten times the work.

python -m benchmarks.growth [CASE ...]

Threads are driven in this process, on SQLite unless DATABASE_URL names an empty database. Bytes are the lengths of all
values that the thread adds to any table. CPU is this process's, the least of ROUNDS runs (default 3). Memory is
the peak that `tracemalloc` sees in a run of its own.
"""

import gc
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import vidima
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Append,
    Approved,
    Choice,
    Context,
    Flow,
    Input,
    Local,
    Message,
    Patch,
    Price,
    Prompt,
    Replace,
    State,
    Sum,
    ToolCall,
)
from workflow.calls.models import StandIn

ROUNDS = int(os.environ.get("ROUNDS", "3"))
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


ITEM = "x" * 3000


class Pile(State):
    items: Input[list[str]]
    item: Local[str]
    replies: Append[str]
    sizes: Append[int]
    total: Replace[int]


def map_flow(name, stop=None):
    """Each item is measured. With `stop`, all items first wait there together."""
    flow = Flow(name, Pile, version=1)

    @flow.pure(writes=[Pile.item])
    def pick(state: Pile, ctx: Context) -> Patch:
        return Pile.item.set(ctx.item(Pile.items)[:100])

    @flow.pure(writes=[Pile.total])
    def add_up(state: Pile, ctx: Context) -> Patch:
        return Pile.total.set(sum(state.sizes))

    flow.map(START, over=Pile.items, to=pick, join=add_up)
    if stop == "gate":
        gate = flow.gate("check", subject=Pile.item)

        @flow.idempotent(approval=gate, writes=[Pile.sizes])
        def size(state: Pile, ctx: Context, approved: Approved[str]) -> Patch:
            return Pile.sizes.add(len(ctx.item(Pile.items)))

        flow.chain(pick, gate)
        flow.outcomes(gate, approved=size, rejected=add_up)
    else:

        @flow.pure(writes=[Pile.sizes])
        def size(state: Pile, ctx: Context) -> Patch:
            return Pile.sizes.add(len(ctx.item(Pile.items)))

        flow.chain(pick, *([flow.wait("reply", into=Pile.replies)] if stop else []), size)
    flow.chain(size, add_up, END)
    return flow


def run_map(name, items):
    from workflow.actions import decide_gate
    from workflow.machine.decisions import DecisionInput
    from workflow.machine.enums import Actor, Outcome

    thread_id = driven(vidima.start(name, {"items": [ITEM] * items}))
    for _ in range(items if name == "map-waits" else 0):
        vidima.send(thread_id, "reply", "yes")
        driven(thread_id)
    if name == "map-gates":
        from django.db import transaction

        from review.actions import record_decision
        from review.models import ReviewRequest

        for request_id in list(ReviewRequest.objects.filter(thread_id=thread_id).values_list("id", flat=True)):
            request = ReviewRequest.objects.get(id=request_id)
            answer = DecisionInput(
                by=Actor("user:900", "reviewer"),
                authenticated="password",
                outcome=Outcome.APPROVED,
                manifest_digest=request.manifest_digest,
            )
            with transaction.atomic():
                record_decision(request, decide_gate(thread_id, request.seq, answer))
            driven(thread_id)
    return thread_id


class Diary(State):
    days: Input[int]
    messages: Append[str]
    draft: Replace[str] = Replace("")
    entries: Append[str]
    last_entry: Replace[str] = Replace("")
    day: Sum[int]


def resume_flow(name, change):
    """A loop through a wait. Each round reads a counter, and makes `change`."""
    flow = Flow(name, Diary, version=1)
    message = flow.wait("message", into=Diary.messages)

    @flow.pure(writes=[Diary.draft, Diary.entries, Diary.last_entry, Diary.day], max_visits=10_000)
    def write(state: Diary, ctx: Context) -> Patch:
        return change(state) | Diary.day.add(1)

    @flow.route(write, again=message, done=END)
    def more(state: Diary, ctx: Context) -> Choice:
        return Choice("again" if state.day < state.days else "done", because="counted the days")

    flow.chain(START, message, write)
    return flow


CHANGES = {
    "replace": lambda state: Diary.draft.set(state.draft[1:].ljust(3000, "x")),
    "append": lambda state: Diary.entries.add(ITEM),
    "read": lambda state: Diary.last_entry.set(state.messages[-1]),  # which decodes the whole list
}


def run_resumes(name, days, *, cold):
    from workflow.worker import DatabaseStore

    thread_id = driven(vidima.start(name, {"days": days}))
    for day in range(days):
        if cold:
            DatabaseStore.cache.clear()
        vidima.send(thread_id, "message", f"Message {day}. ".ljust(100, "x"), key=str(day))
        driven(thread_id)
    return thread_id


class Case(NamedTuple):
    flow: Callable[[], Flow]
    run: Callable[[int], UUID]  # takes a thread of this size to its end
    size: int  # the smaller of the two


CASES = {"agent": Case(agent_flow, run_agent, 10)}
for name, stop in {"map": None, "map-waits": "wait", "map-gates": "gate"}.items():
    CASES[name] = Case(partial(map_flow, name, stop), partial(run_map, name), 100)
for (verb, change), cold in product(CHANGES.items(), (False, True)):
    name = f"resume-{verb}{'-cold' * cold}"
    CASES[name] = Case(partial(resume_flow, name, change), partial(run_resumes, name, cold=cold), 100)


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


def readers_of(flow):
    """What reads a whole thread."""
    from django.contrib.auth.models import Group, User
    from django.test import Client
    from django.urls import reverse

    from audit.bundles import export_bundle
    from audit.events import Signer
    from audit.integrity.database import verify_thread
    from audit.replay import replay, transcript_of

    user, client = User.objects.get_or_create(username="reader")[0], Client(headers={"Host": "localhost"})
    user.groups.add(Group.objects.get_or_create(name="operator")[0])
    client.force_login(user)

    def replayed(thread_id):
        assert replay(transcript_of(thread_id), flow).difference is None

    def exported(thread_id):
        export_bundle(thread_id, Path(os.environ["VIDIMA_HOME"], "bundle.zip"), Signer.command())

    def page(thread_id):
        assert client.get(reverse("vidima_workflow:thread", args=[thread_id])).status_code == 200

    return {"replay": replayed, "verify": verify_thread, "bundle": exported, "thread page": page}


def measure(case, flow, size):
    from audit.events import Signer
    from audit.log.sealer import seal
    from audit.retention import erase_thread
    from workflow.models import Thread

    before, threads = stored_bytes(), []

    def run():
        threads.append(case.run(size))

    def erase():
        erase_thread(threads.pop(), Signer.command(), reason="benchmark")

    first = cpu_seconds(run)
    thread = Thread.objects.get(id=threads[0])
    assert thread.status == "completed", thread.reason
    figures = {"stored KB": (stored_bytes() - before) / 1000}
    figures["CPU ms"] = 1000 * min([first, *(cpu_seconds(run) for _ in range(ROUNDS - 1))])
    figures["memory KB"] = peak_bytes(run) / 1000
    seal()
    for reader, read in readers_of(flow).items():
        figures |= {f"{reader}, {name}": figure for name, figure in cost_of(partial(read, thread.id)).items()}
    return figures | {f"erasure, {name}": figure for name, figure in cost_of(erase).items()}


def report(name, case):
    """Print each figure at both sizes. Returns whether all grew within the limit."""
    from workflow.runtime.registry import add_flow

    add_flow(flow := case.flow())
    measure(case, flow, 2)  # imports and caches
    small, large = measure(case, flow, case.size), measure(case, flow, case.size * 10)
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
        from workflow.config import configure

        configure()  # defining the cases has read the settings, with the checkout's own home
        open_site()
        within_limit = [report(name, CASES[name]) for name in sys.argv[1:] or CASES]
        sys.exit(not all(within_limit))
