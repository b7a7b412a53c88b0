"""What each release stored still opens, and what it offered is still there. See docs/contributing.md."""

import json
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
    if (folder / "test-only-home.zip").exists():
        shutil.unpack_archive(folder / "test-only-home.zip", installation.home)
    with closing(sqlite3.connect(installation.home / "vidima.sqlite3")) as database:
        database.executescript((folder / "database.sql").read_text())
    installation.use_flows(*folder.glob("*.py"))

    command = [sys.executable, "-m", "tests.releases.resume", folder]
    result = subprocess.run(command, env=installation.environment, capture_output=True, text=True, timeout=180)

    assert result.returncode == 0, result.stderr
    assert installation.query("SELECT status FROM vidima_workflow_thread WHERE flow = 'claims'") == [("completed",)] * 3


@pytest.mark.parametrize("folder", [each for each in RELEASES if each.name != "0.1"], ids=lambda folder: folder.name)
@pytest.mark.sqlite
def test_its_backup_is_restored_and_its_marks_name_what_that_lacks(installation, folder):
    shutil.unpack_archive(folder / "test-only-home.zip", installation.home)
    shutil.unpack_archive(folder / "test-only-backup.zip", installation.directory / "backup")

    installation.run("restore", "backup")

    assert "verifies" in installation.run("verify", "--key", folder / "public.pem").stdout
    paid = json.loads((folder / "orders.json").read_text())["threads"]["by_item"]["id"]
    assert paid in installation.run("restored", "--list").stdout


@each_release
def test_its_names_commands_and_settings_are_still_there(folder):
    assert set((folder / "surface.txt").read_text().splitlines()) - set(surface.lines()) == set()
