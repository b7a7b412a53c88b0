"""A home that a release left with threads in every state is upgraded in place. See docs/contributing.md."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("homes/[0-9]*")), ids=lambda release: release.name)
def folder(request, installation):
    """The folder of a stored home, which is loaded into the installation."""
    url = installation.environment.get("DATABASE_URL")
    folder = request.param / ("postgresql" if url else "sqlite")
    (installation.home / "keys").mkdir(parents=True)
    shutil.copy(folder / "test-only-signing-key.pem", installation.home / "keys" / "signing.pem")
    shutil.copy(folder / "ledger.txt", installation.home)
    dump = gzip.decompress((folder / "database.sql.gz").read_bytes()).decode()
    if url:
        with psycopg.connect(url) as database:
            database.execute(dump)
    else:
        with closing(sqlite3.connect(installation.home / "vidima.sqlite3")) as database:
            database.executescript(dump)
    installation.use_flows(request.param / "flows.py")
    return folder


def test_it_verifies_and_each_thread_finishes_with_each_effect_once(installation, folder):
    installation.run_python(f"from tests.releases import upgrade; upgrade.upgrade_and_finish({str(folder)!r})")

    statuses = installation.query("SELECT status, count(*) FROM vidima_workflow_thread GROUP BY status")
    assert dict(statuses) == {"completed": 27, "cancelled": 1, "failed": 1}


def test_a_migration_that_was_killed_can_be_run_again(installation, folder):
    installation.run_python(f"from tests.releases import upgrade; upgrade.interrupt_and_upgrade({str(folder)!r})")
