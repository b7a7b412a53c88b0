"""A home that a release left with threads in every state is upgraded in place. See docs/contributing.md."""

import ast
import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.installation import CHECKOUT
from tests.releases.surface import APPS

# Column types, the installation's secret, which never changes, and what a refusal needs.
FOR_MIGRATIONS = (
    "workflow.models.fields",
    "workflow.signing.keys.hashing_secret",
    "workflow.signing.keys.key_folder",
    "workflow.errors.Refused",
)
HOMES = sorted(Path(__file__).parent.glob("homes/[0-9]*"))


@pytest.fixture(params=HOMES, ids=lambda release: release.name)
def folder(request, installation):
    return load(request.param, installation)


def load(release, installation):
    """Load a stored home into the installation, and return its folder."""
    url = installation.environment.get("DATABASE_URL")
    folder = release / ("postgresql" if url else "sqlite")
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
    installation.use_flows(release / "flows.py")
    return folder


def test_it_verifies_and_each_thread_finishes_with_each_effect_once(installation, folder):
    installation.run_python(f"from tests.releases import upgrade; upgrade.upgrade_and_finish({str(folder)!r})")

    statuses = installation.query("SELECT status, count(*) FROM vidima_workflow_thread GROUP BY status")
    assert dict(statuses) == {"completed": 27, "cancelled": 1, "failed": 1}


def test_a_migration_that_was_killed_can_be_run_again(installation, folder):
    installation.run_python(f"from tests.releases import upgrade; upgrade.interrupt_and_upgrade({str(folder)!r})")


def test_no_migration_imports_code_that_could_change_what_it_does():
    imported = set()
    for file in (file for app in APPS for file in CHECKOUT.glob(f"{app}/migrations/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {(file.name, prefix + each.name) for each in node.names}

    own = {(file, name) for file, name in imported if name.partition(".")[0] in APPS}
    assert own and not {(file, name) for file, name in own if not name.startswith(FOR_MIGRATIONS)}
