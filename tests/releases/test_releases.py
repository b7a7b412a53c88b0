"""What each release stored still opens, and what it offered is still there. See docs/contributing.md."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.releases import surface

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
assert RELEASES

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@each_release
@pytest.mark.sqlite
def test_its_database_and_bundle_verify_and_its_threads_finish(installation, folder):
    (installation.home / "keys").mkdir(parents=True)
    shutil.copy(folder / "test-only-signing-key.pem", installation.home / "keys" / "signing.pem")
    with closing(sqlite3.connect(installation.home / "vidima.sqlite3")) as database:
        database.executescript((folder / "database.sql").read_text())
    installation.use_flows(folder / "flow.py")

    command = [sys.executable, "-m", "tests.releases.resume", folder]
    result = subprocess.run(command, env=installation.environment, capture_output=True, text=True, timeout=180)

    assert result.returncode == 0, result.stderr
    assert installation.query("SELECT status FROM vidima_workflow_thread") == [("completed",)] * 3


@each_release
def test_its_names_commands_and_settings_are_still_there(folder):
    assert set((folder / "surface.txt").read_text().splitlines()) - set(surface.lines()) == set()
