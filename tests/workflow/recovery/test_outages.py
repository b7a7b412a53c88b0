"""The broker and the database go away, and nobody restarts a worker or the sweeper."""

import pytest

from tests.servers import Postgres, postgres_programs, wait_until
from tests.workflow.recovery.acts import APPROVE_ALL
from tests.workflow.recovery.conftest import Stage

ONCE_EACH = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}
HAS_SWEPT = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'SELECT MIN(free_at)%' AND state = 'idle'"


def test_a_broker_emptied_after_a_start_and_after_an_approval_loses_nothing(installation, stage):
    installation.spawn("sweeper")
    (thread,) = stage.payouts("a", needs_review=True).values()
    installation.empty_broker()
    worker = installation.spawn("worker", "--workers", 1)
    installation.wait_until_settled()
    assert (thread.status, worker.stop()) == ("waiting_for_human_review", 0)

    installation.run_python(APPROVE_ALL)
    installation.empty_broker()
    installation.spawn("worker", "--workers", 1)
    installation.wait_until_settled()
    assert (thread.status, stage.runs("a")) == ("completed", ONCE_EACH)


@pytest.mark.postgres
def test_a_start_and_an_approval_succeed_while_the_broker_is_down(installation, stage):
    installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    (approved,) = stage.payouts("approved", needs_review=True).values()
    installation.wait_until_settled()

    installation.redis.stop()
    (started,) = stage.payouts("started").values()
    installation.run_python(APPROVE_ALL)
    assert (approved.status, started.status, stage.runs("started")) == ("running", "running", {})

    installation.redis.start()
    installation.wait_until_settled()
    assert (approved.status, started.status) == ("completed", "completed")
    assert stage.runs("approved") == stage.runs("started") == ONCE_EACH


@pytest.mark.postgres
def test_a_worker_that_loses_redis_during_a_step_leaves_no_file_behind(installation, stage, tmp_path):
    installation.environment["TMPDIR"] = str(temporary := tmp_path / "temporary")
    temporary.mkdir()
    worker = installation.spawn("worker", "--workers", 2)
    stage.hold("a", "look_up")
    stage.payouts("a")
    stage.wait_for("a", "look_up")
    installation.redis.stop()
    wait_until(lambda: "Cannot connect to redis" in worker.stderr, "the worker to give its connection up")
    assert ("EMERGENCY DUMP" in worker.stderr, list(temporary.iterdir())) == (False, [])


@pytest.mark.postgres
@pytest.mark.skipif(not postgres_programs(), reason="needs PostgreSQL's initdb and pg_ctl")
def test_the_database_crashes_during_a_step_and_again_during_recovery(installation):
    def outages_seen():
        return sweeper.stderr.count("cannot use the database")

    with Postgres() as database:
        installation.environment["DATABASE_URL"] = database.url
        stage = Stage(installation)
        installation.run("migrate")
        stage.hold("orphan", "look_up")
        doomed = installation.spawn("worker", "--workers", 1, lease=2)
        (orphan,) = stage.payouts("orphan").values()
        stage.wait_for("orphan", "look_up")
        stage.hold("paying", "pay")
        survivor = installation.spawn("worker", "--workers", 2, lease=2)
        (paying,) = stage.payouts("paying").values()
        stage.wait_for("paying", "pay")
        sweeper = installation.spawn("sweeper", lease=14)  # the time that the survivor gets to report after an outage
        wait_until(lambda: installation.query(HAS_SWEPT), "the first sweep")

        database.crash()
        doomed.kill()
        (installation.directory / "hold-paying-pay").unlink()
        wait_until(lambda: "cannot be used" in survivor.stderr and outages_seen() == 1, "the outage to be noticed")
        database.start()

        wait_until(lambda: stage.runs("orphan")["look_up"] == 2, "the orphan's second attempt")
        database.crash()
        stage.release()
        wait_until(lambda: outages_seen() == 2, "the second outage to be noticed")
        database.start()
        installation.wait_until_settled()

        assert (paying.status, paying.attempts("pay"), stage.runs("paying")) == ("completed", ["completed"], ONCE_EACH)
        assert (orphan.status, orphan.attempts("look_up")) == ("completed", ["crashed", "completed"])
        assert stage.runs("orphan") == ONCE_EACH | {"look_up": 2}
