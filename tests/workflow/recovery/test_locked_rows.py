"""One thread's row stays locked. Each task of the sweeper skips that thread, and does it once the lock is gone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection, connections

from audit.log.sealer import seal, unsealed_chains
from audit.retention import enforce_on_schedule, set_periods
from review.actions import raise_expiring
from review.models import ReviewRequest
from tests.audit.histories import ADMIN
from tests.harness import ADA, pass_time, run, start
from vidima import END, START, Flow, Input, State
from workflow import broker
from workflow import sweeper as sweeping
from workflow.batches.actions import CANCEL, create_bulk_action, run_bulk_actions
from workflow.store import clock

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


class Note(State):
    text: Input[str]


def gated():
    flow = Flow("locked.notes", Note)
    gate = flow.gate("review", subject=Note.text, expires_after=timedelta(hours=1))
    flow.chain(START, gate)
    flow.outcomes(gate, approved=END, rejected=END, expired=END)
    return flow


@contextmanager
def locked(thread):
    """Yields a function that runs a task, and fails if the task waits for the lock."""

    def in_thread(task):
        try:
            task()
        finally:
            connection.close()

    other = connections.create_connection("default")
    with ThreadPoolExecutor(1) as pool:
        try:
            other.cursor().execute("BEGIN")
            other.cursor().execute("SELECT 1 FROM vidima_workflow_thread WHERE id = %s FOR UPDATE", [thread.id])
            yield lambda task: pool.submit(in_thread, task).result(20)
        finally:
            other.close()


def test_reminders_deadlines_sealing_and_retention(monkeypatch):
    monkeypatch.setattr(sweeping, "LOCKED_SECONDS", 0)
    flow, sweeper = gated(), sweeping.Sweeper()
    first, second = run(flow, text="a"), run(flow, text="b")
    with locked(first) as do:
        clock.shift += timedelta(minutes=59)
        do(raise_expiring)
        assert [request.thread_id for request in ReviewRequest.objects.exclude(rises_at=None)] == [first.id]
        clock.shift += timedelta(minutes=2)
        do(sweeper.sweep)
        do(seal)
        assert (first.outcome, second.outcome, unsealed_chains()) == (None, "expired", 0)
    sweeper.sweep()
    assert first.outcome == "expired"

    set_periods(flow.name, ADMIN, content_days=1, metadata_days=None)
    pass_time(days=2)
    with locked(first) as do:
        do(enforce_on_schedule)
        assert (bool(first.erased_at), bool(second.erased_at)) == (False, True)
    enforce_on_schedule()
    assert first.erased_at


def test_resends_and_bulk_actions(monkeypatch):
    flow, woken = gated(), []
    first, second = sorted((start(flow, text="a"), start(flow, text="b")), key=lambda thread: thread.id)
    monkeypatch.setattr(sweeping, "STALLED_SECONDS", 0)
    monkeypatch.setattr(broker, "wake", lambda thread_id, *lane: woken.append(thread_id))
    create_bulk_action(CANCEL, [first.id, second.id], by=ADA, reason="Sent by mistake")
    with locked(first) as do:
        do(sweeping.Sweeper().sweep)
        do(run_bulk_actions)
        assert (woken, first.status, second.status) == ([second.id], "running", "cancelled")
    run_bulk_actions()
    assert first.status == "cancelled"
