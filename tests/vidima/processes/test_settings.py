import os
import runpy
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from vidima import settings
from vidima.processes.home import secret_key


def test_importing_the_settings_writes_nothing(tmp_path):
    environment = {**os.environ, "VIDIMA_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-c", "import vidima.settings, vidima.celery"], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []


def test_an_empty_list_of_hosts_is_the_default(monkeypatch):
    monkeypatch.setenv("ALLOWED_HOSTS", "")
    assert "localhost" in runpy.run_path(settings.__file__)["ALLOWED_HOSTS"]


def test_a_broker_password_with_a_slash_is_refused_and_not_quoted(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "redis://:secret/half@127.0.0.1:1/0")
    with pytest.raises(ImproperlyConfigured, match="percent-encoded") as refusal:
        runpy.run_path(settings.__file__)
    assert "secret" not in str(refusal.value) and refusal.value.__suppress_context__


def test_racing_processes_agree_on_one_private_secret_key(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(secret_key.__wrapped__, [tmp_path / "home"] * 8))
    assert [len(key) > 50 for key in keys] == [True]
    assert stat.S_IMODE((tmp_path / "home" / "secret_key").stat().st_mode) == 0o600


@pytest.mark.django_db
def test_a_commit_is_on_disk_when_it_returns():
    wanted = {
        "sqlite": {"PRAGMA journal_mode": "wal", "PRAGMA synchronous": 2},
        "postgresql": {"SHOW synchronous_commit": "on"},
    }[connection.vendor]
    with connection.cursor() as cursor:
        assert {query: cursor.execute(query).fetchone()[0] for query in wanted} == wanted
