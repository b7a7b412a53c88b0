"""The threads of a process share commits and connections, and each gets its own result."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from django.db import DatabaseError, connection, transaction

from audit.integrity.database import verify_database
from audit.models import Unindexed
from tests.harness import start
from vidima import END, START, Choice, Flow, Input, Replace, State
from workflow import sweeper
from workflow.machine.attempts import claim
from workflow.machine.enums import WORKER, Kind
from workflow.machine.lifecycle import cancel
from workflow.machine.state import Write
from workflow.machine.steps import Worker
from workflow.models import Blob, Branch, Event, StoredStep, Thread, Unsealed
from workflow.runtime import failpoints
from workflow.signals import run_deferred
from workflow.store import committer as committers
from workflow.store import pool as pools
from workflow.store.committer import committer
from workflow.store.pool import pool
from workflow.store.queries import load_state
from workflow.store.transaction import apply, commit
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db(transaction=True)
NOTED = Kind.THREAD_RESTORED


class Count(State):
    up_to: Input[int]
    reached: Replace[int]


def counting(each_step=lambda: None):
    flow = Flow("counting", Count)

    @flow.pure(writes=[Count.reached], max_visits=100)
    def count(state, ctx):
        each_step()
        return Count.reached.set(ctx.visit)

    @flow.route(count, again=count, done=END)
    def more(state, ctx):
        return Choice("again" if state.reached < state.up_to else "done", because="")

    flow.chain(START, count)
    return flow


def noted(thread, *writes):
    """The thread's state, with one event ready to commit."""
    state = load_state(thread.id, lock=False)
    apply(state, lambda state: state.changeset.append(NOTED, WORKER, {}))
    state.changeset.writes.extend(writes)
    return state


def commit_from_a_thread(state):
    with pool.borrowed():
        return commit(state)


def commit_on_its_own_connection(state):
    with closing(connection):
        return commit(state)


@pytest.fixture(autouse=True)
def _close_the_pool():
    yield
    pool.close_idle(0)


@pytest.fixture
def transactions(monkeypatch):
    """The thread ids of each write, as they are made."""
    seen, write = [], committers.write_commits
    monkeypatch.setattr(
        committers, "write_commits", lambda some: seen.append([each.state.thread.id for each in some]) or write(some)
    )
    return seen


@pytest.fixture
def commit_together(monkeypatch):
    """Queue the states behind a leader, and let it finish. Gives each one's result or exception."""
    monkeypatch.setattr(committers, "PATIENCE_SECONDS", 60)

    def together(states):
        committer._leader = leader = object()
        with ThreadPoolExecutor(len(states)) as threads:
            futures = [threads.submit(commit_from_a_thread, state) for state in states]
            while len(committer._queue) < len(states) and not any(future.done() for future in futures):
                time.sleep(0.001)
            committer._hand_over(leader)
            return [future.exception() or future.result() for future in futures]

    return together


def test_a_lone_commit_is_written_by_its_own_thread(monkeypatch):
    state, writers, write = noted(start(counting(), up_to=1)), [], committers.write_commits
    monkeypatch.setattr(committers, "write_commits", lambda some: writers.append(threading.get_ident()) or write(some))
    assert commit(state)
    assert writers == [threading.get_ident()]


def test_queued_commits_are_one_write_in_id_order_and_a_stale_one_is_refused_alone(commit_together, transactions):
    flow = counting()
    threads = [start(flow, up_to=1) for _ in range(pools.SIZE + 2)]
    states = [noted(thread) for thread in threads]
    assert commit(noted(threads[2]))
    transactions.clear()

    assert commit_together(states) == [thread is not threads[2] for thread in threads]
    assert transactions == [sorted(thread.id for thread in threads)]
    assert [len(thread.events(NOTED)) for thread in threads] == [1] * len(threads)


def test_of_two_commits_from_one_revision_in_one_write_one_is_stale(commit_together):
    flow = counting()
    twice, other = start(flow, up_to=1), start(flow, up_to=1)

    *results, of_other = commit_together([noted(twice), noted(twice), noted(other)])

    assert (sorted(results), of_other, len(twice.events(NOTED))) == ([False, True], True, 1)


def test_a_stale_commit_in_a_shared_write_leaves_no_row_of_any_kind(commit_together):
    flow = counting()
    stale, current = start(flow, up_to=1), start(flow, up_to=1)
    states = [load_state(thread.id, lock=False) for thread in (stale, current)]
    for state in states:
        apply(state, lambda state: claim(state, Worker("worker", {})))
        apply(state, lambda state: cancel(state, "Not needed.", by=WORKER))
    assert commit(noted(stale))
    tables = [(Blob, "chain"), (Event, "chain"), (Unsealed, "chain"), (Thread, "id")]
    tables += [(model, "thread_id") for model in (Branch, StoredStep, Unindexed)]

    def rows_of(thread):
        return [list(model.objects.filter(**{owner: thread.id}).values()) for model, owner in tables]

    before = rows_of(stale), rows_of(current)

    assert commit_together(states) == [False, True]
    assert rows_of(stale) == before[0]
    assert all(now != then for now, then in zip(rows_of(current), before[1], strict=True))


def test_only_the_leader_of_a_shared_commit_takes_a_connection(commit_together):
    flow = counting()
    states = [noted(start(flow, up_to=1)) for _ in range(4)]
    pool.close_idle(0)

    assert commit_together(states) == [True] * 4
    assert (len(pool._idle), committer._leader) == (1, None)


def test_a_thread_that_waits_to_read_its_calls_does_not_stop_another():
    flow, both_read = counting(), threading.Barrier(2, timeout=30)
    states = [load_state(start(flow, up_to=1).id, lock=False) for _ in range(2)]

    class Loader:
        def open_calls(self):
            both_read.wait()
            return []

    for state in states:
        state.loader, state.thread.call_count = Loader(), 1
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda state: state.open_calls, states)) == [{}, {}]


def test_periodic_tasks_share_a_few_connections(monkeypatch):
    used, stop = {}, threading.Event()

    def task(number):
        Thread.objects.exists()
        used.setdefault(number, connection.connection)
        if len(used) == len(tasks):
            stop.set()

    tasks = [sweeper.PeriodicTask(partial(task, number), 0.01) for number in range(3 * pools.SIZE)]
    run_deferred()
    monkeypatch.setattr(sweeper, "_periodic_tasks", tasks)
    monkeypatch.setattr(sweeper._task_pool, "close_idle", lambda *_: None)
    for thread in sweeper.start_periodic_tasks(stop):
        thread.join()
    pools.Pool.close_idle(sweeper._task_pool, 0)

    assert len(set(used.values())) <= pools.SIZE


def test_an_error_in_a_shared_commit_reaches_just_its_own_thread(commit_together):
    flow = counting()
    first, broken, last = (start(flow, up_to=1) for _ in range(3))

    results = commit_together([noted(first), noted(broken, Write("DELETE FROM no_such_table", [])), noted(last)])

    assert (results[0], isinstance(results[1], DatabaseError), results[2]) == (True, True, True)
    assert set(Event.objects.filter(kind=NOTED).values_list("chain", flat=True)) == {first.id, last.id}


def test_a_shared_commit_that_is_cut_off_writes_each_changeset_once(commit_together, monkeypatch):
    def cut_off(point, _):
        if point == failpoints.Point.IN_SHARED_COMMIT:
            raise DatabaseError

    flow = counting()
    threads = [start(flow, up_to=1) for _ in range(3)]
    states = [noted(thread) for thread in threads]
    monkeypatch.setattr(failpoints, "hook", cut_off)

    # PostgreSQL had committed, so each thread finds its state stale and reads it again.
    assert commit_together(states) == [connection.vendor == "sqlite"] * 3
    assert [len(thread.events(NOTED)) for thread in threads] == [1, 1, 1]


@pytest.mark.postgres
def test_a_locked_thread_delays_neither_a_shared_commit_nor_those_queued_behind_it(commit_together, monkeypatch):
    flow = counting()
    locked, free = start(flow, up_to=1), start(flow, up_to=1)
    with ThreadPoolExecutor(2) as threads:
        with transaction.atomic():
            Thread.objects.select_for_update().get(id=locked.id)
            assert commit_together([noted(locked), noted(free)]) == [False, True]

            monkeypatch.setattr(committers, "PATIENCE_SECONDS", 0.01)
            assert not threads.submit(commit_from_a_thread, noted(locked)).result(timeout=30)  # it frees its connection
            waiting = threads.submit(commit_on_its_own_connection, noted(locked))
            while committer._leader is None and not waiting.done():
                time.sleep(0.001)
            assert threads.submit(commit_from_a_thread, noted(free)).result(timeout=30)
        assert waiting.result(timeout=30)


def test_many_threads_run_at_once_over_a_few_connections():
    count = pools.SIZE * 4
    all_in_their_nodes, own_connections = threading.Barrier(count, timeout=60), []

    def meet():
        own_connections.append(connection.connection)
        all_in_their_nodes.wait()

    flow = counting(meet)
    threads = [start(flow, up_to=3) for _ in range(count)]
    with ThreadPoolExecutor(count) as workers:
        list(workers.map(drive_thread, [thread.id for thread in threads]))

    assert {(thread.status, thread.state["reached"], len(thread.steps())) for thread in threads} == {
        ("completed", 3, 3)
    }
    assert own_connections == [None] * count * 3
    assert len(pool._idle) <= pools.SIZE
    assert verify_database()["threads"] == count
