"""What a job reads does not grow with its thread, and gives the same state as a fold of every patch."""

import random
from collections import Counter

import pytest
from django.db import connection

import vidima
from audit.events import Signer
from audit.retention import erase_thread
from tests import harness
from tests.tampering import tampering
from vidima import END, START, Append, Choice, Context, Flow, Input, Local, Patch, Replace, State, Sum
from workflow.machine.patches import fold_before
from workflow.models import Blob, Snapshot
from workflow.runtime.cache import StateCache
from workflow.runtime.folds import VisitState
from workflow.store import queries, snapshots, sql
from workflow.worker import DatabaseStore

pytestmark = pytest.mark.django_db(transaction=True)


class Work(State):
    items: Input[list[str]] = Input([])
    rounds: Input[int] = Input(0)
    messages: Append[str]
    log: Append[str]
    draft: Replace[str] = Replace("")
    own: Local[str] = Local("")
    count: Sum[int]


@pytest.fixture
def fetched(monkeypatch):
    """Counts the rows, and the bytes of binary values, that the engine's queries return."""
    total, query = Counter(), sql.query

    def counting(*arguments):
        rows = query(*arguments)
        total["rows"] += len(rows)
        total["bytes"] += sum(len(value) for row in rows for value in row if isinstance(value, bytes | memoryview))
        return rows

    monkeypatch.setattr(sql, "query", counting)
    monkeypatch.setattr(queries, "query", counting)
    return total


def mapping():
    flow = Flow("mapping", Work, version=1)
    reply = flow.wait("reply", into=Work.messages)

    @flow.pure(writes=[Work.log])
    def note(state: Work, ctx: Context) -> Patch:
        return Work.log.add(f"{ctx.item(Work.items).strip()} got {state.messages}")

    @flow.pure(writes=[])
    def join(state: Work, ctx: Context) -> Patch:
        return Patch()

    flow.map(START, over=Work.items, to=reply, join=join, at_once=2)
    flow.chain(reply, note, join, END)
    return flow


def looping(body=lambda state: Work.draft.set(state.draft.ljust(3000)) | Work.log.add("x" * 3000)):
    flow = Flow("looping", Work, version=1)
    message = flow.wait("message", into=Work.messages)

    @flow.pure(writes=[Work.draft, Work.log, Work.count], max_visits=1000)
    def write(state: Work, ctx: Context) -> Patch:
        return body(state) | Work.count.add(1)

    @flow.route(write, again=message, done=END)
    def more(state: Work, ctx: Context) -> Choice:
        return Choice("again" if state.count < state.rounds else "done", because="counted")

    flow.chain(START, message, write)
    return flow


def resume(thread, wait, value, *, cold=False):
    if cold:
        DatabaseStore.cache.clear()
    vidima.send(str(thread.id), wait, value)
    harness.work()


def test_an_item_reads_neither_its_siblings_nor_the_list_again(fetched):
    thread = harness.run(mapping(), items=[str(number).ljust(3000) for number in range(40)])
    resume(thread, "reply", "0")
    fetched.clear()
    resume(thread, "reply", "1")
    assert fetched["rows"] < 30
    assert fetched["bytes"] < 1000
    assert (thread.status, thread.current_nodes) == ("waiting_for_event", ["reply"])

    for number in range(2, 40):  # more than can run at once, so most are queued
        vidima.send(str(thread.id), "reply", str(number))
    harness.work()
    assert thread.state["log"] == [f"{number} got ['{number}']" for number in range(40)]


@pytest.mark.parametrize("cold", [False, True])
def test_a_late_resume_reads_no_more_than_an_early_one(fetched, cold):
    thread, costs = harness.run(looping(), rounds=100), []
    for _ in range(3):
        fetched.clear()
        for _ in range(16):
            resume(thread, "message", "hello", cold=cold)
        costs.append(fetched.copy())
    assert costs[2]["bytes"] <= 1.1 * costs[1]["bytes"]
    assert costs[2]["rows"] <= 1.1 * costs[1]["rows"]
    assert thread.state["count"] == 48


def test_a_snapshot_is_checked_is_not_given_to_an_effect_and_is_erased():
    flow, seen = Flow("counting", Work, version=1), []
    message = flow.wait("message", into=Work.messages)

    @flow.pure(writes=[], max_visits=100)
    def look(state: Work, ctx: Context) -> Patch:
        seen.append(state.messages[0])
        return Patch()

    @flow.idempotent(writes=[])
    def act(state: Work, ctx: Context) -> Patch:
        seen.append(state.messages[0])
        return Patch()

    flow.chain(START, message, look)
    flow.route(look, again=message, done=act)(
        lambda state, ctx: Choice("again" if ctx.visit < 20 else "done", because="n")
    )
    flow.chain(act, END)
    thread = harness.run(flow)
    for _ in range(18):
        resume(thread, "message", "true", cold=True)

    forged = Snapshot.objects.get().body.replace("true", "false")
    Snapshot.objects.update(body=forged)
    resume(thread, "message", "true", cold=True)
    assert seen[-1] == "true"

    snapshots.write(thread.id, "messages", forged.encode())
    resume(thread, "message", "true", cold=True)
    assert (seen[-2:], thread.status) == (["false", "true"], "completed")

    erase_thread(thread.id, Signer.command(), reason="asked for")
    snapshots.write(thread.id, "messages", forged.encode())
    assert not Snapshot.objects.exists()


def test_cancelling_withdraws_the_items_that_were_not_loaded():
    thread = harness.run(mapping(), items=list("abcdefghijklmnopqrst"))
    harness.actions.cancel_thread(thread.id, by=harness.ADA, reason="no longer needed")
    assert Counter(step.status for step in thread.steps()) == {"withdrawn": 20}
    assert not thread.branches.exists()


def test_a_node_that_catches_the_error_of_an_altered_patch_still_fails():
    def careless(state):
        try:
            return Work.draft.set(state.messages[-1])
        except Exception:
            return Patch()

    thread = harness.run(looping(careless), rounds=1)
    vidima.send(str(thread.id), "message", "hello")
    with tampering(connection):
        Blob.objects.filter(digest=thread.steps()[0].output_ref).update(body=b"{}")
    harness.work()
    assert (thread.status, thread.cause) == ("failed", "unverified")


def test_every_visit_is_given_the_fold_of_all_patches_before_it():
    """A loop around a map, with a fork in each item. Each node makes random changes."""
    chance, flow, given = random.Random(7), Flow("nested", Work, version=1), {}
    fields = ["log", "draft", "own", "count"]

    def node(name, *, at_root=False):
        def body(state: Work, ctx: Context) -> Patch:
            place = ctx._job.place
            given[place] = {field: getattr(state, field) for field in chance.sample(fields, 2)}
            changes = [Work.log.add(place), Work.own.set(place), Work.count.add(1), Patch()]
            changes += [Work.log.clear(), Work.draft.set(place)] if at_root else []
            return chance.choice(changes) | chance.choice(changes)

        body.__name__ = name
        writes = [Work.log, Work.own, Work.count, *([Work.draft] if at_root else [])]
        return flow.pure(writes=writes, max_visits=10)(body)

    begin, end = node("begin", at_root=True), node("end", at_root=True)
    item, left, right, both = map(node, ["item", "left", "right", "both"])
    flow.chain(START, begin)
    flow.map(begin, over=Work.items, to=item, join=end, at_once=2)
    flow.fork(item, to=[left, right], join=both)
    flow.chain(left, both)
    flow.chain(right, both, end)
    flow.route(end, again=begin, done=END)(
        lambda state, ctx: Choice("again" if ctx.visit < 4 else "done", because="counted")
    )

    thread = harness.run(flow, items=list("abc"))
    assert (thread.status, len(given)) == ("completed", 56), thread.reason
    every_patch = queries.stored_patches(thread.id, thread.input_ref)
    for place, values in given.items():
        expected = fold_before(place, every_patch)
        assert values == {field: expected.values[field] for field in values}
        again = VisitState(DatabaseStore(thread.id), flow.graph, thread.input_ref, place)
        assert (dict(again), again.writers("log")) == (expected.values, expected.writers["log"])


def test_the_cache_keeps_within_its_size():
    class Entry:
        size = 4000

    cache = StateCache(max_bytes=10_000)
    for key in "abc":
        cache.put(key, Entry())
    assert [key for key in "abc" if cache.get(key)] == ["b", "c"]
