"""Workers that are slow, hung, paused or told to stop."""

import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.servers import wait_until
from tests.workflow.recovery.acts import RUN_ALL_AGAIN

ONCE_EACH = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}
AFTER_A_TIMEOUT = {
    "pure": ("completed", ["timed_out", "completed"]),
    "recorded": ("completed", ["timed_out", "completed"]),
    "idempotent": ("completed", ["timed_out", "completed"]),
    "non_idempotent": ("waiting_for_reconciliation", ["unknown"]),
}


@pytest.mark.parametrize("pool", ["mixed", "threads"])
def test_a_hung_node_times_out_by_its_class_while_a_healthy_one_outlasts_three_leases(installation, stage, pool):
    for kind in AFTER_A_TIMEOUT:
        stage.hold(kind, "act")
    stage.hold("healthy", "pay")
    installation.spawn("worker", "--pool", pool, "--workers", 6, lease=2)
    installation.spawn("sweeper", lease=600)  # so it expires none, even if the machine stalls
    hung = stage.start(("payout", {"name": "healthy"}), *((f"hang.{kind}", {"name": kind}) for kind in AFTER_A_TIMEOUT))
    healthy = hung.pop("healthy")

    stage.wait_for("healthy", "pay")
    lease_ends = set()

    def three_leases_have_passed():
        lease_ends.update(installation.query("SELECT due_at FROM vidima_workflow_branch WHERE node = 'pay'"))
        return len(lease_ends) > 12  # it is renewed four times in a lease, at most

    wait_until(three_leases_have_passed, "three leases")
    wait_until(lambda: all(thread.status != "running" for thread in hung.values()), "the timeouts")
    assert {kind: (thread.status, thread.attempts("act")) for kind, thread in hung.items()} == AFTER_A_TIMEOUT

    stage.release()
    installation.wait_until_settled()
    assert (healthy.status, healthy.attempts("pay"), stage.runs("healthy")) == ("completed", ["completed"], ONCE_EACH)
    if pool == "threads":  # which cannot stop a node, so each hung one runs to its end
        wait_until(lambda: all("step.late" in thread.events for thread in hung.values()), "the late results")
        assert {kind: (thread.status, thread.attempts("act")) for kind, thread in hung.items()} == AFTER_A_TIMEOUT


def test_a_killed_worker_is_a_crash_though_the_timeout_passes_before_the_sweeper_comes(installation, stage):
    (thread,) = stage.start(("hang.pure", {"name": "killed"})).values()
    installation.spawn("worker", "--workers", 1)
    wait_until(lambda: thread.attempts("act"), "the claim")
    installation.spawn("sweeper")  # which waits one lease before it takes anything away
    installation.wait_until_settled()
    assert (thread.status, thread.attempts("act")) == ("completed", ["crashed", "completed"])


@contextmanager
def between_writes(installation):
    """SQLite has one write lock, and a process that is frozen while it holds that stops everyone."""
    if "DATABASE_URL" in installation.environment:
        yield
        return
    with closing(sqlite3.connect(installation.home / "vidima.sqlite3", 60)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def test_a_worker_paused_past_its_lease_is_replaced_and_changes_nothing_when_it_wakes(installation, stage):
    stage.hold("safe", "notify")
    stage.hold("unsafe", "pay")
    paused = installation.spawn("worker", "--workers", 2, lease=3)
    safe, unsafe = stage.payouts("safe", "unsafe").values()
    stage.wait_for("safe", "notify")
    stage.wait_for("unsafe", "pay")

    with between_writes(installation):
        paused.signal_all(signal.SIGSTOP)
    stage.release()
    installation.spawn("sweeper")
    installation.spawn("worker", "--workers", 1)
    installation.wait_until_settled()
    assert (safe.status, unsafe.status) == ("completed", "waiting_for_reconciliation")
    installation.run_python(RUN_ALL_AGAIN)
    installation.wait_until_settled()
    before = safe.events, unsafe.events

    paused.signal_all(signal.SIGCONT)
    wait_until(lambda: "step.late" in safe.events and "step.late" in unsafe.events, "the late results")

    assert (safe.events, unsafe.events) == ([*before[0], "step.late"], [*before[1], "step.late", "effect.alarm"])
    assert (safe.attempts("notify"), unsafe.attempts("pay")) == (["crashed", "completed"], ["failed", "completed"])
    assert (stage.runs("safe"), stage.runs("unsafe")) == (ONCE_EACH | {"notify": 2}, ONCE_EACH | {"pay": 2})
    assert installation.query("SELECT cleared_at FROM vidima_review_alarm") == [(None,)]


@pytest.mark.postgres
def test_a_worker_frozen_with_a_threads_lock_loses_it(installation, stage):
    (thread,) = stage.payouts("a").values()
    (installation.directory / "freeze").touch()
    frozen = installation.spawn("worker", "--workers", 1, lease=3)
    wait_until((installation.directory / "frozen").exists, "the worker to freeze")

    installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    installation.wait_until_settled()

    frozen.signal_all(signal.SIGCONT)
    assert frozen.stop() == 0
    assert (thread.status, stage.runs("a")) == ("completed", ONCE_EACH)


def test_a_worker_told_to_stop_finishes_its_step_and_another_takes_the_thread_on(installation, stage):
    stage.hold("a", "pay")
    stopping = installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    (thread,) = stage.payouts("a").values()
    stage.wait_for("a", "pay")

    stopping.popen.terminate()
    installation.spawn("worker", "--workers", 1)
    wait_until(lambda: "starts no other" in stopping.stderr, "the worker to hear of it")
    stage.release()

    assert stopping.popen.wait(60) == 0
    installation.wait_until_settled()
    assert (thread.status, stage.runs("a")) == ("completed", ONCE_EACH)
    workers = installation.query("SELECT worker FROM vidima_workflow_step ORDER BY number")
    assert workers[2] != workers[3]
