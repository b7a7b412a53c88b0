"""An honest log never raises an alarm."""

import os
import sqlite3
import subprocess
import time
from contextlib import closing
from threading import Event as Flag
from urllib.parse import urlsplit

import pytest
from django.db import connection
from django.utils import timezone

from audit.integrity import database
from audit.integrity.database import verify_database
from audit.log.sealer import current_checkpoint, seal
from audit.models import Leaf
from audit.rotation import rotate_key
from tests.audit.histories import ADMIN, finished, reconciled, tickets, waiting
from tests.dumps import dump_of
from tests.harness import ADA, BEN, in_parallel, start
from tests.servers import wait_until
from tests.services import POSTGRES_URL
from workflow.actions import cancel_thread, pause_flow, resume_flow
from workflow.errors import Unverified
from workflow.machine.chain import INSTALLATION
from workflow.models import Event, Unsealed
from workflow.runtime import failpoints
from workflow.signing.keys import ensure_keys, key_folder, keyring
from workflow.store.transaction import installation_chain
from workflow.worker import drive_thread


def test_an_empty_database(db):
    assert not +verify_database()


def test_after_every_commit_of_a_thread(transactional_db):
    seen = []
    failpoints.hook = lambda point, *_: (
        point == failpoints.Point.AFTER_COMMIT and seen.append(verify_database()["events"])
    )
    thread = finished()
    assert len(seen) > 10
    assert seen[-1] == thread.seq


def test_crashes_late_results_reconciliation_and_cancelling(db):
    reconciled()
    pause_flow("tickets", by=ADA, reason="a deploy")
    cancel_thread(waiting().id, by=ADA, reason="a duplicate")
    resume_flow("tickets", by=ADA, reason="done")
    assert verify_database()["threads"] == 2


def test_while_many_write_and_seal_at_once(transactional_db, monkeypatch):
    monkeypatch.setattr(database, "THREADS_PER_SNAPSHOT", 3)
    writers_done = [Flag() for _ in range(3)]

    def write(done):
        try:
            for _ in range(4):
                drive_thread(start(tickets, text="at once").id)
                with installation_chain() as chain:
                    chain.append("note", ADA, {})
        finally:
            done.set()

    def meanwhile(action):
        wait_until(lambda: (action(), all(done.is_set() for done in writers_done))[1], "the writers", every=0.01)

    writers = [lambda done=done: write(done) for done in writers_done]
    others = [lambda action=action: meanwhile(action) for action in (seal, seal, verify_database)]
    assert in_parallel(*writers, *others) == [None] * 6
    seal()
    counts = verify_database()
    assert (counts["threads"], counts["unsealed"], Unsealed.objects.count()) == (12, 0, 0)
    assert Leaf.objects.values("chain", "seq").distinct().count() == Leaf.objects.count()


def test_in_another_time_zone(db, monkeypatch):
    finished(), seal()
    try:
        with monkeypatch.context() as patch, timezone.override("America/St_Johns"):
            patch.setenv("TZ", "Asia/Kathmandu")
            time.tzset()
            finished(), seal()
            assert verify_database()["threads"] == 2
    finally:
        time.tzset()
    assert verify_database()["threads"] == 2


def test_across_a_rotation_of_the_key(db, configure, tmp_path):
    configure(home=tmp_path)
    ensure_keys()
    old, thread = keyring(), waiting()
    thread.decide(by=ADA)
    (kept := tmp_path / "old.checkpoint").write_text(current_checkpoint())

    new_id = rotate_key(ADMIN)
    thread.decide(by=BEN)
    seal()

    assert keyring().key_id == new_id != old.key_id
    assert thread.steps("send")[0].status == "completed"
    rotation = Event.objects.get(chain=INSTALLATION, kind="key.rotated")
    assert (rotation.actor, rotation.data["envelope"]["signatures"][0]["keyid"]) == (ADA.id, old.key_id)
    assert verify_database(kept=[kept])["signatures"] == 3
    (key_folder() / f"{old.key_id[:16]}.pub.pem").unlink()
    with pytest.raises(Unverified, match="a key that is not trusted"):
        verify_database()


def test_a_restored_dump_under_another_time_zone(transactional_db, installation, tmp_path):
    finished(), waiting()
    (kept := tmp_path / "kept.checkpoint").write_text(current_checkpoint())
    (public := tmp_path / "public.pem").write_text(keyring().public_pem())
    installation.environment["TZ"] = "Pacific/Chatham"
    name = connection.settings_dict["NAME"]
    if POSTGRES_URL:
        source = urlsplit(POSTGRES_URL)._replace(path=f"/{name}").geturl()
        dump = subprocess.run(
            ["pg_dump", source], capture_output=True, check=True, env={**os.environ, "PGTZ": "Asia/Tokyo"}
        )
        target = installation.environment["DATABASE_URL"]
        subprocess.run(
            ["psql", "-q", "-v", "ON_ERROR_STOP=1", target], input=dump.stdout, capture_output=True, check=True
        )
        subprocess.run(
            ["psql", "-qc", f"ALTER DATABASE {urlsplit(target).path[1:]} SET timezone = 'Asia/Kathmandu'", target],
            check=True,
        )
    else:
        installation.home.mkdir()
        with (
            closing(sqlite3.connect(name)) as old,
            closing(sqlite3.connect(installation.home / "vidima.sqlite3")) as new,
        ):
            new.executescript(dump_of(old))

    # This installation has no private key: an auditor's copy needs none.
    assert "The database verifies." in installation.run("verify", "--key", public, "--checkpoint", kept).stdout
