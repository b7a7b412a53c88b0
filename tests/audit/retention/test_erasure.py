import sqlite3
from contextlib import closing

import pytest
from django.db import connection, transaction

from audit.integrity.database import verify_database
from audit.log.sealer import seal
from audit.models import Hold
from audit.retention import erase_thread, place_hold, release_hold
from audit.scrub import scrub
from tests.audit.histories import ADMIN, finished, reconciled, tickets, waiting
from tests.harness import ADA, in_parallel, start
from tests.tampering import tampering
from workflow.actions import cancel_thread
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.models import Blob, Thread
from workflow.serializers import details
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring

MARKER = "zqxmarker7391"


def places_with(marker):
    """Tables and files that hold it."""
    found = {path.name for path in config().home.rglob("*") if path.is_file() and marker.encode() in path.read_bytes()}
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            cursor.execute(f'SELECT * FROM "{table}"')
            if marker in repr(cursor.fetchall()):
                found.add(table)
    return found


def test_a_marker_is_left_in_no_row_and_no_file(transactional_db):
    kept = finished("somebody else")
    threads = [reconciled(MARKER), finished(f"{MARKER} " * 60), waiting(MARKER)]
    cancel_thread(threads[-1].id, by=ADA, reason=f"{MARKER} withdrew")
    place_hold(threads[0].id, ADMIN, reason=f"{MARKER} sued")
    release_hold(threads[0].id, ADMIN, reason=f"{MARKER} lost")
    seal()
    assert places_with(MARKER) >= {Blob._meta.db_table, Thread._meta.db_table}

    for thread in threads:
        erase_thread(thread.id, ADMIN, reason="asked to be forgotten")
    assert scrub()

    assert places_with(MARKER) == set()
    assert kept.state["text"] == "somebody else"
    assert verify_database()["erased"] == 3


@pytest.mark.sqlite
def test_a_scrub_that_a_reader_holds_up_is_still_owed(transactional_db, monkeypatch):
    monkeypatch.setattr("audit.scrub.READER_TIMEOUT_MS", 1)
    thread = finished(MARKER)
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT 1 FROM sqlite_master").fetchall()
        erase_thread(thread.id, ADMIN, reason="asked to be forgotten")
        assert not scrub()
    assert scrub()
    assert places_with(MARKER) == set()


def test_erasure_is_signed_and_keeps_the_metadata(db):
    thread = finished()
    before, pieces = details(thread.row), Blob.objects.count()
    erase_thread(thread.id, ADMIN, reason="asked to be forgotten")

    statement = verified_statement(thread.events()[-1].data["envelope"], keyring().trusted)
    assert (statement["type"], statement["actor_name"], statement["blobs"]) == ("erasure", "ada", pieces)
    assert Blob.objects.get().body == b"asked to be forgotten"
    after = details(thread.row)
    assert (after["state"], after["facts"], after["reason"]) == ({}, {}, "")
    assert all(after[name] == before[name] for name in ("status", "branch_path", "cost", "finished_at"))


def test_what_cannot_be_erased_loses_nothing(db):
    live, held, erased = waiting(), finished(), finished()
    place_hold(held.id, ADMIN, reason="a claim in court")
    Hold.objects.all().delete()  # its event is what counts
    erase_thread(erased.id, ADMIN, reason="asked")
    count = Blob.objects.count()
    for thread, words in [(live, "has not ended"), (held, "legal hold"), (erased, "already been erased")]:
        with pytest.raises(Refused, match=words):
            erase_thread(thread.id, ADMIN, reason="asked")
    with pytest.raises(Refused, match="needs a reason"):
        erase_thread(held.id, ADMIN, reason=" ")
    assert Blob.objects.count() == count


def test_a_hold_and_an_erasure_at_once_leave_a_history_that_verifies(transactional_db):
    thread = finished()
    erased, held = in_parallel(
        lambda: erase_thread(thread.id, ADMIN, reason="asked"), lambda: place_hold(thread.id, ADMIN, reason="sued")
    )
    assert held is None
    assert isinstance(erased, Refused) == (thread.erased_at is None)
    assert verify_database()["threads"] == 1


def test_a_late_result_brings_no_content_back(db):
    thread = start(tickets, text=MARKER)
    stalled = thread.claim(tickets).perform()
    cancel_thread(thread.id, by=ADA, reason="withdrawn")
    erase_thread(thread.id, ADMIN, reason="asked")
    stalled.commit()
    assert Blob.objects.get().body == b"asked"
    assert verify_database()["erased"] == 1


def test_content_missing_without_a_signed_erasure_is_a_fault(db):
    thread = finished()
    Blob.objects.all().delete()
    with pytest.raises(Unverified, match="no signed erasure covers it"):
        verify_database()
    Thread.objects.update(erased_at=thread.finished_at)
    with pytest.raises(Unverified, match="`erased_at`"):
        verify_database()


def test_content_that_is_back_after_erasure_is_a_fault(db):
    thread = finished()
    blobs = list(Blob.objects.filter(chain=thread.id).values())
    erase_thread(thread.id, ADMIN, reason="asked")
    for blob in blobs:
        with transaction.atomic():
            with tampering(connection):
                Blob.objects.create(**blob)
            with pytest.raises(Unverified, match="was erased, and is back"):
                verify_database()
            transaction.set_rollback(True)
