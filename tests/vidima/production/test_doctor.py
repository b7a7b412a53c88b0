import shutil
from functools import partial
from unittest.mock import Mock

import pytest
from celery import Celery
from click.testing import CliRunner

from review.actions import decide
from tests.installation import Installation
from tests.servers import wait_until
from tests.workflow.web.refunds import Refunds
from vidima import doctor
from vidima.cli import main
from vidima.doctor import examine
from workflow.health import SWEEPER, WORKER, beat
from workflow.runtime.registry import forget_added_flows
from workflow.signing.keys import ensure_keys, key_folder


def failures():
    return {finding.part: finding.text for finding in examine() if finding.level == "failed"}


@pytest.fixture
def well(transactional_db, configure, tmp_path):
    configure(home=tmp_path)
    ensure_keys()
    beat(WORKER, queues=["vidima", "vidima.bulk"])
    beat(SWEEPER)
    return Refunds()


def test_a_sound_installation_passes(well):
    result = CliRunner().invoke(main, ["doctor"])
    assert (result.exit_code, "refunds v1" in result.stdout) == (0, True), result.output


def test_a_thread_whose_code_is_gone_is_named(well):
    well.waiting()
    forget_added_flows()
    assert failures() == {"flows": "refunds v1 has unfinished threads (1), and VIDIMA_FLOWS lacks it."}


def test_a_missing_key_and_another_installations_key_are_both_found(well, person):
    request = well.waiting()
    rita = person("rita", "reviewer")
    decide(request, by=rita, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
    shutil.rmtree(key_folder())
    assert "no signing key" in failures()["key"]
    ensure_keys()
    assert "not trusted" in failures()["key"]


@pytest.mark.sqlite
def test_a_malformed_broker_address_is_reported_without_its_password(well, monkeypatch):
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)
    monkeypatch.setattr("kombu.Connection.ensure_connection", lambda *_, **__: 1 / 0)
    for url in ("reddis://:secret@host", "re.dis://:secret@host", "redis:/:secret@host", "redis://:secret@host?tls=1"):
        monkeypatch.setattr(doctor, "celery_app", partial(Celery, broker=url, set_as_current=False, fixups=[]))
        assert failures() == {"broker": doctor.BAD_BROKER_URL}


@pytest.mark.sqlite
def test_a_folder_of_another_user_is_reported(well, monkeypatch):
    monkeypatch.setattr(doctor, "require_key", Mock(side_effect=PermissionError(13, "Permission denied", "keys")))
    assert failures() == {"key": "[Errno 13] Permission denied: 'keys'"}


def test_an_empty_folder_is_reported_and_gets_no_database_or_key(tmp_path):
    result = Installation(tmp_path).run("doctor", check=False)
    assert (result.returncode, "vidima migrate" in result.stdout) == (1, True)
    assert [*tmp_path.rglob("*.sqlite3"), *tmp_path.rglob("*.pem")] == []


def test_processes_say_that_they_are_alive_and_that_they_have_gone(installation):
    installation.migrate()
    processes = [installation.spawn("worker", "--workers", 1), installation.spawn("sweeper")]
    wait_until(lambda: len(installation.query("SELECT 1 FROM vidima_workflow_processheartbeat")) == 2, "heartbeats")
    assert "1 worker" in installation.run("doctor").stdout
    assert [process.stop() for process in processes] == [0, 0]
    report = installation.run("doctor", check=False).stdout
    assert "No worker is running" in report and "No sweeper is running" in report
