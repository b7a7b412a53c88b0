import os
import socket
from unittest.mock import MagicMock
from urllib.request import urlopen

import pytest

from tests.installation import wait_until_gone
from tests.servers import wait_until
from vidima.cli import servers


@pytest.mark.sqlite
def test_it_restarts_each_process_that_dies_and_none_outlives_it(installation, journal):
    installation.migrate()
    installation.use_new_interpreters()
    up = installation.up()
    installation.start("payout", {"name": "before"}, "--wait")
    first = up.family()[1:]
    children = [up.child(name) for name in ("web", "worker", "sweeper")]
    pool = up.child("worker").children(recursive=True)
    for child in children:
        child.kill()
    wait_until_gone([*children, *pool])
    wait_until(lambda: all(up.child(name) for name in ("web", "worker", "sweeper")), "the restarts")

    assert installation.show(installation.start("payout", {"name": "after"}, "--wait"))["status"] == "completed"
    for url in (installation.url, installation.url.replace("localhost", "127.0.0.1")):
        assert urlopen(f"{url}/healthz").status == 200

    second = up.family()
    up.popen.kill()
    wait_until_gone([*first, *second])


@pytest.mark.parametrize("pool", ["mixed", "threads"])
@pytest.mark.sqlite
def test_a_stopped_worker_finishes_its_step_and_starts_no_other(installation, journal, pool):
    journal.hold("a", "pay")
    installation.migrate()
    up = installation.up("--pool", pool)
    thread = installation.start("payout", {"name": "a"})
    journal.wait_for("a", "pay")
    family = up.family()

    up.popen.terminate()
    wait_until(lambda: "starts no other" in up.stderr, "the worker to hear of it")
    journal.release()

    assert up.popen.wait(60) == 0
    wait_until_gone(family)
    steps = installation.show(thread)["steps"]
    assert [(step["node"], step["status"]) for step in steps] == [
        (node, "completed") for node in ("price", "look_up", "pay")
    ]


@pytest.mark.sqlite
def test_a_port_in_use_is_refused(installation):
    installation.migrate()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = installation.run("up", "--port", taken.getsockname()[1], check=False)
    assert result.returncode == 1
    assert "Choose another with --port" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.sqlite
@pytest.mark.django_db
@pytest.mark.parametrize("production", [False, True])
def test_only_outside_production_do_links_lead_to_its_own_port(configure, monkeypatch, tmp_path, production):
    configure(home=tmp_path, production=production)
    monkeypatch.setenv("VIDIMA_URL", "")
    monkeypatch.setattr("django.db.connections.close_all", lambda: None)
    monkeypatch.setattr(servers, "_own_command", list)
    monkeypatch.setattr(servers, "Supervisor", MagicMock())
    with servers._serving(port=0, workers=None, pool=None) as (url, _):
        assert os.environ["VIDIMA_URL"] == ("" if production else url)


@pytest.mark.postgres
def test_a_thread_started_while_the_broker_is_down_runs_when_it_is_back(installation, journal):
    installation.migrate()
    installation.up()
    installation.redis.stop()
    thread = installation.start("payout", {"name": "a"})
    installation.redis.start()
    installation.wait_until_settled()
    assert installation.show(thread)["status"] == "completed"


def test_the_worker_goes_on_when_the_processes_of_its_pool_are_killed(installation, journal):
    installation.migrate()
    up = installation.up()
    installation.start("payout", {"name": "before"}, "--wait")
    pool = [process for child in up.popen.children() for process in child.children(recursive=True)]
    assert pool
    for process in pool:
        process.kill()
    wait_until_gone(pool)
    installation.start("payout", {"name": "after"})
    journal.wait_for("after", "notify")
