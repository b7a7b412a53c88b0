"""Real processes behind a real PgBouncer in transaction mode."""

import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.releases.test_homes import HOMES, load
from tests.servers import postgres_database
from tests.vidima.callers import test_live
from tests.workflow.calls.server import ModelServer
from tests.workflow.calls.streams import Stream
from tests.workflow.recovery.conftest import Stage
from tests.workflow.web.people import PASSWORD

pytestmark = pytest.mark.pgbouncer

# PgBouncer itself sets those that it keeps for each client.
SESSION_STATE = """
SELECT statement FROM pg_prepared_statements
UNION ALL SELECT statement FROM pg_cursors WHERE name <> ''
UNION ALL SELECT 'LISTEN ' || pg_listening_channels()
UNION ALL SELECT 'lock ' || objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
    AND name NOT IN ('TimeZone', 'DateStyle', 'client_encoding', 'application_name', 'standard_conforming_strings')
"""


@pytest.fixture(autouse=True)
def _nothing_is_left_in_a_session(pgbouncer):
    """Another client would get it."""
    yield
    with ExitStack() as stack:
        # Each stays in its transaction, so together they hold every connection of the pool.
        clients = [stack.enter_context(psycopg.connect(pgbouncer.url)) for _ in range(pgbouncer.SIZE)]
        assert [row for client in clients for row in client.execute(SESSION_STATE)] == []


@pytest.mark.parametrize("release", HOMES, ids=lambda release: release.name)
def test_an_older_home_is_migrated_shown_finished_exported_and_verified(installation, pgbouncer, release):
    installation.environment["DATABASE_URL"] = pgbouncer.direct_url
    folder = load(release, installation)
    installation.environment["DATABASE_URL"] = pgbouncer.url

    installation.run_python(f"from tests.releases import upgrade; upgrade.upgrade_and_finish({str(folder)!r})")


def test_threads_outnumber_its_connections_and_outlive_its_restart(installation, pgbouncer):
    stage, names = Stage(installation), [f"t{number}" for number in range(60)]
    installation.run("migrate")
    processes = [installation.spawn("worker"), installation.spawn("sweeper")]
    stage.hold("t0", "pay")
    threads = stage.payouts(*names)
    stage.wait_for("t0", "pay")

    pgbouncer.stop()
    stage.release()
    pgbouncer.start()
    installation.wait_until_settled()

    assert {(threads[name].status, stage.runs(name)["pay"]) for name in names} == {("completed", 1)}
    started = datetime.fromisoformat(installation.threads()[0]["created_at"])
    assert timedelta(0) < datetime.now(UTC) - started < timedelta(hours=1)
    installation.run("doctor")
    assert [process.stop() for process in processes] == [0, 0]
    installation.run("verify")


def test_more_streams_than_connections_get_text_while_the_model_writes(installation, pgbouncer):
    seen = threading.Event()
    with ModelServer() as server:
        server.will(Stream("Because ", seen, "so."))
        installation.environment |= {"VIDIMA_MODEL": "small", "VIDIMA_MODEL_URL": f"{server.url}/v1"}
        installation.use_flows(test_live.HERE / "chat.py")
        installation.run("migrate")
        installation.run("user", "add", "otto", "--role", "operator", "--password-stdin", input=PASSWORD)
        token = installation.run("token", "add", "otto").stdout.strip()
        installation.spawn("worker")
        _, site = test_live.serve(installation)
        thread_id = installation.start("chat", {"question": "Why?"})

        streams = [test_live.follow(site, thread_id, token) for _ in range(2 * pgbouncer.SIZE)]
        assert {next(event["text"] for event in stream if event["text"]) for stream in streams} == {"Because "}
        seen.set()
        assert {"".join(event["text"] for event in stream) for stream in streams} == {"so."}


def test_a_backup_and_a_restore_go_past_it(installation, pgbouncer):
    """pg_dump and pg_restore empty their session's search_path, which would break each later client."""
    Stage(installation)
    installation.run("migrate")
    thread_id = installation.start("payout", {"name": "a"})

    def run(command, url):
        installation.environment["DATABASE_URL"] = url
        return installation.run(command, "backups", check=False)

    assert "PostgreSQL itself" in run("backup", pgbouncer.url).stderr
    assert run("backup", pgbouncer.direct_url).returncode == 0
    with postgres_database(pgbouncer.direct_url) as direct_url:
        pooled_url = f"{pgbouncer.url.rpartition('/')[0]}/{direct_url.rpartition('/')[2]}"
        assert "PostgreSQL itself" in run("restore", pooled_url).stderr
        assert run("restore", direct_url).returncode == 0
        installation.environment["DATABASE_URL"] = pooled_url
        assert installation.show(thread_id)["status"] == "running"
        installation.run("verify")
