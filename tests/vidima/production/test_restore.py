"""Backups and restores, with real processes."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.servers import postgres_database, wait_until
from tests.services import POSTGRES_URL
from vidima.backups import _conflicting_keys
from workflow.signing.keys import ensure_keys, key_folder, replace_signing_key

START = """
import vidima
from workflow.workspaces import Repository
for name in {names}:
    thread = vidima.start("payout", {{"name": name, "needs_review": name != "later"}}, key=name)
    Repository(thread).create()
    Repository(thread).git("hash-object", "-w", "--stdin", input="a file")
"""
APPROVE = """
from django.contrib.auth import get_user_model
from review.actions import decide
from review.models import ReviewRequest
ada = get_user_model().objects.get()
for request in ReviewRequest.objects.waiting().order_by("thread__created_at")[:{count}]:
    decide(request, by=ada, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
"""
SETTLE = """
import time
from tests.harness import ADA, Handle, settle_effect
from workflow.models import Thread
for effect in ("pay", "notify"):
    for thread, answer in zip(list(Thread.objects.exclude(status="completed").order_by("created_at")), {answers}):
        held = Handle(thread.id).events("effect.unknown")[-1].seq
        settle_effect(thread.id, held, by=ADA, authenticated="password", answer=answer, reason="as the ledger shows")
    while Thread.objects.filter(status="running").exists():
        time.sleep(0.02)
"""
WAITING, HELD = "waiting_for_human_review", "waiting_for_reconciliation"
ONCE = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}


@pytest.fixture
def empty_database(production):
    """Leaves the installation with no database but an empty one."""
    with ExitStack() as stack:

        def replace():
            if POSTGRES_URL:
                production.environment["DATABASE_URL"] = stack.enter_context(postgres_database(POSTGRES_URL))
            for file in production.home.glob("vidima.sqlite3*"):
                file.unlink()

        yield replace
        production.close()


def serve(installation):
    return [installation.spawn("worker", "--workers", 1), installation.spawn("sweeper")]


def statuses_after(installation, code):
    installation.run_python(code)
    installation.wait_until_settled()
    return [status for (status,) in installation.query("SELECT status FROM vidima_workflow_thread ORDER BY created_at")]


def test_a_database_put_back_by_plain_copy_does_not_pay_again(production, journal, empty_database, tmp_path):
    production.migrate()
    production.run("user", "add", "ada", "--role", "reviewer", "--password-stdin", input="a long test password")
    processes = serve(production)
    assert statuses_after(production, START.format(names=["paid", "unpaid"])) == [WAITING] * 2
    if POSTGRES_URL:
        subprocess.run(
            ["pg_dump", "-Fc", f"--file={tmp_path}/copy", production.environment["DATABASE_URL"]], check=True
        )
    else:
        with closing(sqlite3.connect(production.home / "vidima.sqlite3")) as database:
            database.execute("VACUUM INTO ?", [f"{tmp_path}/copy"])
    later = START.format(names=["later"])
    assert statuses_after(production, APPROVE.format(count=1) + later) == ["completed", WAITING, "completed"]
    for process in processes:
        process.kill()

    empty_database()
    if POSTGRES_URL:
        subprocess.run(
            ["pg_restore", f"--dbname={production.environment['DATABASE_URL']}", tmp_path / "copy"], check=True
        )
    else:
        shutil.copy(tmp_path / "copy", production.home / "vidima.sqlite3")
    serve(production)
    assert statuses_after(production, APPROVE.format(count=2)) == [HELD] * 2
    findings = json.loads(production.run("doctor", "--json", check=False).stdout)
    [marks] = [finding for finding in findings if finding["part"] == "marks"]
    assert marks["level"] == "failed"
    assert "no record of 4 effects" in marks["text"] and "`vidima restored`" in marks["text"]

    assert production.run("restored", "--list").stdout.count("payout  pay ") == 2
    assert production.query("SELECT 1 FROM vidima_workflow_restore WHERE NOT acknowledged")
    assert "2 unfinished threads" in production.run("restored").stdout
    assert statuses_after(production, later) == [HELD] * 3  # the last is not in the copy, and its key is sent again
    assert statuses_after(production, SETTLE.format(answers=["happened", "run_again", "happened"])) == ["completed"] * 3
    assert journal.runs("paid") == journal.runs("unpaid") == ONCE
    assert journal.runs("later") == ONCE | {"price": 2, "look_up": 2}


def test_two_backups_into_one_folder_restore_into_an_empty_home(production, journal, empty_database, tmp_path):
    folder = tmp_path / "backups"
    assert "no database to back up" in production.run("backup", folder, check=False).stderr
    production.migrate()
    production.run("user", "add", "ada", "--role", "reviewer", "--password-stdin", input="a long test password")
    processes = serve(production)
    production.run("backup", folder)
    assert statuses_after(production, START.format(names=["paid", "unpaid"])) == [WAITING] * 2
    assert statuses_after(production, APPROVE.format(count=1)) == ["completed", WAITING]

    # Reading a named pipe blocks, so this backup is killed after its database and keys are copied.
    os.mkfifo(pipe := production.home / "workspaces" / "pipe")
    first = (folder / "backup-000001" / "manifest.json").read_bytes()
    interrupted = production.spawn("backup", folder)
    wait_until((folder / ".vidima-draft" / "workspaces").exists, "the backup to reach the workspaces")
    interrupted.signal_all(signal.SIGKILL)
    pipe.unlink()
    assert [path.read_bytes() for path in folder.glob("*/manifest.json")] == [first]

    if POSTGRES_URL:
        spy_on_pg_dump(production, tmp_path)
    production.run("backup", folder)
    assert [path.name for path in folder.iterdir()] == ["backup-000002"]
    if POSTGRES_URL:
        arguments, password = (tmp_path / "pg_dump.txt").read_text().splitlines()
        assert password and f":{password}@" not in arguments and "password=" not in arguments
    refusal = production.run("restore", folder, "--replace", check=False).stderr
    assert ("has tables" if POSTGRES_URL else "is in use") in refusal
    for process in processes:
        process.kill()

    workspaces = files_in(production.home / "workspaces")
    shutil.rmtree(production.home)
    empty_database()
    assert "`vidima restored`" in production.run("restore", folder).stdout
    assert files_in(production.home / "workspaces") == workspaces
    assert (production.home / "keys" / "signing.pem").stat().st_mode & 0o077 == 0
    serve(production)
    assert statuses_after(production, APPROVE.format(count=1)) == ["completed", HELD]
    assert statuses_after(production, SETTLE.format(answers=["run_again"])) == ["completed"] * 2
    production.run("verify")
    assert journal.runs("paid") == journal.runs("unpaid") == ONCE


@pytest.mark.skipif(bool(POSTGRES_URL), reason="PostgreSQL is restored into an empty database alone")
def test_a_restore_replaces_nothing_unasked_and_refuses_a_damaged_backup(installation, tmp_path):
    installation.migrate()
    installation.run("backup", tmp_path / "backups")
    key = (installation.home / "keys" / "signing.pem").read_bytes()
    shutil.rmtree(installation.home)
    installation.run("migrate")
    other_key = (installation.home / "keys" / "signing.pem").read_bytes()

    assert "another installation" in installation.run("backup", tmp_path / "backups", check=False).stderr
    assert "--replace" in installation.run("restore", tmp_path / "backups", check=False).stderr
    installation.run("restore", tmp_path / "backups", "--replace")
    [aside] = installation.home.glob("replaced-*")
    assert (aside / "vidima.sqlite3").exists() and (aside / "keys" / "signing.pem").read_bytes() == other_key
    assert (installation.home / "keys" / "signing.pem").read_bytes() == key

    os.truncate(tmp_path / "backups" / "backup-000001" / "vidima.sqlite3", 4096)
    assert "has changed" in installation.run("restore", tmp_path / "backups", "--replace", check=False).stderr
    assert list(installation.home.glob("replaced-*")) == [aside]


@pytest.mark.sqlite
def test_a_restore_brings_back_a_key_that_is_lost_or_damaged(installation, tmp_path):
    installation.migrate()
    installation.run("key", "rotate")
    installation.run("backup", tmp_path / "backups")
    secret, key = (installation.home / "keys" / name for name in ("hashing.secret", "signing.pem"))
    before = secret.read_bytes(), key.read_bytes()
    for damage in (secret.unlink, lambda: key.write_bytes(b"")):
        damage()
        installation.run("restore", tmp_path / "backups", "--replace")
        assert (secret.read_bytes(), key.read_bytes()) == before


@pytest.mark.sqlite
def test_a_restore_moves_aside_the_workspace_of_a_thread_that_it_loses(installation, tmp_path):
    installation.migrate()
    installation.run("backup", tmp_path / "backups")
    (lost := installation.home / "workspaces" / str(uuid4())).mkdir(parents=True)
    installation.run("restore", tmp_path / "backups", "--replace")
    [aside] = installation.home.glob("replaced-*")
    assert (lost.exists(), (aside / lost.name).exists()) == (False, True)


@pytest.mark.sqlite
def test_a_lost_signing_key_is_replaced_only_on_request(installation, tmp_path):
    installation.migrate()
    installation.run("user", "add", "ada", "--role", "admin", "--password-stdin", input="a long test password")
    installation.run("checkpoint")
    installation.run("backup", tmp_path / "backups")
    public, keys = installation.run("key", "show").stdout, installation.home / "keys"
    shutil.rmtree(keys)
    assert "restore the folder" in installation.run("migrate", check=False).stderr
    assert not keys.exists()

    installation.run("key", "forget", "--yes")
    installation.run("migrate")
    installation.run("checkpoint")
    (keys / "old.pub.pem").write_text(public)
    installation.run("verify")

    installation.run("restore", tmp_path / "backups", "--replace")  # which has turned up
    assert installation.run("key", "show").stdout == public


def test_keys_that_were_rotated_after_the_backup_stay_and_older_ones_do_not(configure, tmp_path):
    configure(home=tmp_path / "home")
    ensure_keys()
    shutil.copytree(key_folder(), tmp_path / "before" / "keys")
    replace_signing_key(Ed25519PrivateKey.generate())
    shutil.copytree(key_folder(), tmp_path / "after" / "keys")
    assert _conflicting_keys(tmp_path / "before") == []
    configure(home=tmp_path / "before")
    assert _conflicting_keys(tmp_path / "after") == [key_folder()]


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def spy_on_pg_dump(installation, folder):
    """Gives the database's URL a password, and has pg_dump write down its arguments and the password it is given."""
    url = urlsplit(installation.environment["DATABASE_URL"])
    if not (url.password or "PGPASSWORD" in installation.environment):
        with_password = url._replace(netloc=url.netloc.replace("@", ":not-for-ps@"))
        installation.environment["DATABASE_URL"] = with_password.geturl()
    (spy := folder / "bin" / "pg_dump").parent.mkdir()
    note = f'printf "%s\\n" "$*" "$PGPASSWORD" > {folder}/pg_dump.txt'
    spy.write_text(f'#!/bin/sh\n{note}\nexec {shutil.which("pg_dump")} "$@"\n')
    spy.chmod(0o700)
    installation.environment["PATH"] = f"{spy.parent}:{installation.environment['PATH']}"
