"""Workers and sweepers keep working, or say that they have stopped. Nobody restarts one."""

from pathlib import Path

import psycopg
import pytest

from tests.servers import wait_until
from tests.workflow.recovery.acts import APPROVE_ALL

FLOWS = Path(__file__).parent / "flows"


@pytest.fixture
def watched(installation, stage):
    installation.environment["VIDIMA_FLOWS"] += f",{FLOWS / 'watched.py'}"


@pytest.mark.postgres
@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize("celery_defaults", [False, True])
def test_a_full_worker_takes_work_again_after_redis_restarts(installation, stage, celery_defaults):
    if celery_defaults:
        (installation.directory / "celery-defaults").touch()
    worker = installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    stage.hold("first", "look_up")
    (first,) = stage.payouts("first").values()
    stage.wait_for("first", "look_up")

    installation.redis.stop()
    stage.release()
    wait_until(lambda: first.status == "completed", "the running thread to end")
    if celery_defaults:
        wait_until(lambda: "Couldn't ack" in worker.stderr, "the acknowledgement to fail")
    installation.redis.start()

    (second,) = stage.payouts("second").values()
    installation.wait_until_settled()
    assert (second.status, stage.runs("first")["pay"], stage.runs("second")["pay"]) == ("completed", 1, 1)
    assert celery_defaults or "Couldn't ack" not in worker.stderr


@pytest.mark.usefixtures("watched")
def test_doctor_reports_a_worker_that_takes_no_work_until_it_does_again(installation, stage):
    def is_stalled():
        return installation.query("SELECT 1 FROM vidima_workflow_processheartbeat WHERE stalled")

    (deaf := installation.directory / "deaf").touch()
    worker = installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    (thread,) = stage.payouts("a").values()
    wait_until(is_stalled, "the worker to report itself")
    doctor = installation.run("doctor", check=False)
    assert (doctor.returncode, "A worker has stopped taking work" in doctor.stdout) == (1, True)
    assert "connects to the broker again" in worker.stderr

    deaf.unlink()
    wait_until(lambda: thread.status == "completed" and not is_stalled(), "the worker to recover")
    assert worker.stop() == 0


@pytest.mark.postgres
def test_the_sweeper_recovers_other_threads_while_one_is_locked(installation, stage):
    for name in ("locked", "free"):
        stage.hold(name, "look_up")
    doomed = installation.spawn("worker", "--workers", 2)
    (locked,) = stage.payouts("locked").values()
    stage.wait_for("locked", "look_up")
    (free,) = stage.payouts("free").values()
    stage.wait_for("free", "look_up")
    installation.crash(doomed)
    stage.release()

    with psycopg.connect(installation.environment["DATABASE_URL"]) as other:
        other.execute("SELECT 1 FROM vidima_workflow_thread ORDER BY created_at LIMIT 1 FOR UPDATE")
        sweeper = installation.spawn("sweeper")
        installation.spawn("worker", "--workers", 1)
        wait_until(lambda: free.status == "completed", "the free thread to recover")
        assert (locked.attempts("look_up"), sweeper.stop()) == (["running"], 0)
    installation.spawn("sweeper")
    installation.wait_until_settled()
    assert locked.attempts("look_up") == ["crashed", "completed"]


@pytest.mark.usefixtures("watched")
def test_an_approved_effect_runs_while_every_slot_is_busy(installation, stage):
    installation.spawn("worker")
    stage.payouts("approved", needs_review=True)
    installation.wait_until_settled()
    for name in "ab":
        stage.hold(name, "look_up")
    stage.payouts("a", "b", "backlog")
    for name in "ab":
        stage.wait_for(name, "look_up")

    installation.run_python(APPROVE_ALL)
    stage.wait_for("approved", "pay")
    assert stage.runs("backlog") == {}


def test_a_worker_takes_an_approval_first_then_by_priority_and_only_from_its_queues(installation, stage):
    installation.environment["VIDIMA_FLOWS"] += f",{FLOWS / 'erp.py'}"
    installation.spawn("worker", "--workers", 1, "--queues", "default")
    stage.payouts("approved", needs_review=True)
    installation.wait_until_settled()
    stage.hold("first", "price")
    stage.payouts("first")
    stage.wait_for("first", "price")

    starts = "[vidima.start('payout', {'name': name}, priority=name) for name in ('low', 'normal', 'high')]"
    installation.run_python(f"import vidima\n{starts}\n{APPROVE_ALL}")
    booking = installation.start("booking", {"name": "booked"}, "--priority", "high")
    stage.release()
    wait_until(lambda: all(stage.runs(name)["notify"] for name in ("low", "normal")), "the backlog to end")
    lines = (installation.directory / "journal.txt").read_text().splitlines()
    paid = [line.removesuffix(" pay") for line in lines if line.endswith(" pay")]
    assert paid == ["first", "approved", "high", "normal", "low"]
    assert [line for line in lines if line.endswith(" price")][2:] == ["high price", "normal price", "low price"]
    assert lines.index("approved pay") < lines.index("high price")

    shown = installation.show(booking)
    assert (shown["priority"], "queue erp, which no worker takes" in shown["reason"]) == ("high", True)
    installation.spawn("worker", "--workers", 1, "--queues", "erp")
    installation.wait_until_settled()
