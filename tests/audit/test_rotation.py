"""A retired key is trusted for what it signed before, and for nothing else. `stolen` is a copy of it."""

import shutil
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.db import connection

from audit.bundles import export_bundle
from audit.enums import AuditKind
from audit.events import append_signed
from audit.integrity.database import verify_database
from audit.log.checkpoints import sign_checkpoint, verified_checkpoint
from audit.log.sealer import current_checkpoint, seal
from audit.models import Log
from audit.retention import erase_thread, expire_thread
from audit.rotation import finish_rotations, rotate_key
from audit.verifier.bundle import verify_bundle
from audit.views.timeline import signatures_of
from tests.audit.bundles.zips import files_of, signed_again, zipped
from tests.audit.histories import ADMIN, finished
from tests.harness import in_parallel, run, work
from tests.tampering import tampering
from tests.workflow.machine.refunds import refunds
from workflow.errors import KeyRetired, Refused, Unverified
from workflow.models import Event, Installation
from workflow.signing.envelopes import sign, verified_statement
from workflow.signing.keys import (
    SIGNING_KEY,
    ensure_keys,
    key_folder,
    keyring,
    private_pem,
    public_pem,
    read_public_keys,
    replace_signing_key,
)
from workflow.store import clock
from workflow.store.transaction import installation_chain

pytestmark = pytest.mark.django_db


@pytest.fixture
def stolen(configure, tmp_path):
    configure(home=tmp_path / "home")
    ensure_keys()
    return keyring()


def as_thief(stolen, act):
    """Act through the engine with the old key, having cleared the row that stops an honest process."""
    path = key_folder() / SIGNING_KEY
    current = path.read_bytes()
    path.write_bytes(private_pem(stolen.private))
    Installation.objects.update(retired_keys="")
    act()
    path.write_bytes(current)


def test_an_approval_from_before_runs_after_any_number_of_rotations(stolen, tmp_path):
    case = refunds()
    thread = run(case.flow, text="x")
    thread.answer("approved")
    (kept := tmp_path / "kept.checkpoint").write_text(current_checkpoint())
    rotate_key(ADMIN)
    rotate_key(ADMIN)
    work()
    assert (thread.status, case.paid) == ("completed", [500])
    assert verify_database(kept=[kept])["signatures"] == 3


def test_a_later_approval_is_trusted_nowhere_though_it_is_dated_earlier(stolen, tmp_path):
    case = refunds()
    thread = run(case.flow, text="x")
    clock.shift += (day := timedelta(days=1))
    rotate_key(ADMIN)
    clock.shift -= day
    as_thief(stolen, lambda: thread.answer("approved"))
    work()
    seal()

    decision = Event.objects.get(kind="gate.decided")
    assert decision.at < Event.objects.get(kind="key.rotated").at
    assert (thread.status, thread.cause, case.paid) == ("failed", "unverified", [])
    assert "retired key" in signatures_of([decision])[decision.seq].fault
    with pytest.raises(Refused, match="retired key"):
        export_bundle(thread.id, tmp_path / "b.zip", ADMIN)
    rotate_key(ADMIN)  # which must not add to the first key's list
    with pytest.raises(Unverified, match="retired key"):
        verify_database()


def test_a_retired_key_cannot_rotate(stolen):
    rotate_key(ADMIN)
    theirs = Ed25519PrivateKey.generate().public_key()

    def name_a_successor():
        with installation_chain() as chain:
            append_signed(chain, AuditKind.KEY_ROTATED, "rotation", ADMIN, was="", public_key=public_pem(theirs))

    as_thief(stolen, name_a_successor)
    assert len(keyring().trusted) == 2
    with pytest.raises(Unverified, match=r"key\.rotated.*retired key"):
        verify_database()


def test_a_retired_key_signs_no_new_or_other_checkpoint(stolen):
    finished()
    before = verified_checkpoint(current_checkpoint(), stolen.trusted)
    rotate_key(ADMIN)
    after = verified_checkpoint(current_checkpoint(), keyring().trusted)

    assert verified_checkpoint(sign_checkpoint(before, stolen.private), keyring().trusted) == before
    for forged in (after, before._replace(root=after.root), before._replace(origin="another")):
        with pytest.raises(Unverified, match="retired key"):
            verified_checkpoint(sign_checkpoint(forged, stolen.private), keyring().trusted)


def test_bundles_from_before_verify_and_none_signed_later(stolen, tmp_path):
    thread, expired = finished(), finished()
    for name, each in (("old", thread), ("expired", expired)):
        export_bundle(each.id, tmp_path / f"{name}.zip", ADMIN)
    erase_thread(expired.id, ADMIN, reason="Old")
    expire_thread(expired.id, ADMIN, days=0)
    rotate_key(ADMIN)
    export_bundle(thread.id, tmp_path / "new.zip", ADMIN)
    # An auditor who still passes the earlier file too.
    (first := tmp_path / "first.pem").write_text(stolen.public_pem())
    (shown := tmp_path / "shown.pem").write_text("".join(key.pem() for key in keyring().trusted.values()))
    trusted = read_public_keys([shown, first])

    assert all(verify_bundle(tmp_path / f"{name}.zip", trusted).is_report_trusted for name in ("old", "expired", "new"))
    for files in (files_of(tmp_path / "new.zip"), {**files_of(tmp_path / "old.zip"), "report.html": b"All is well"}):
        with pytest.raises(Unverified, match="retired key"):
            verify_bundle(zipped(tmp_path / "forged.zip", signed_again(files, stolen)), trusted)


def test_an_export_with_no_digest_on_record_is_held_to_the_log(stolen, tmp_path):
    thread = finished()
    export_bundle(thread.id, tmp_path / "old.zip", ADMIN)
    with tampering(connection):
        Event.objects.filter(kind="content.exported").update(data={"page": "bundle", "thread": str(thread.id)})
    rotate_key(ADMIN)
    seal()
    export_bundle(thread.id, tmp_path / "new.zip", ADMIN)

    assert not verify_bundle(tmp_path / "old.zip", keyring().trusted).is_report_trusted
    with pytest.raises(Unverified, match="retired before"):
        verify_bundle(
            zipped(tmp_path / "b.zip", signed_again(files_of(tmp_path / "new.zip"), stolen)), keyring().trusted
        )


def test_a_list_that_was_cut_short_is_refused(stolen, tmp_path):
    rotate_key(ADMIN)
    (cut := tmp_path / "cut.pem").write_text(keyring().trusted[stolen.key_id].pem()[:-40])
    with pytest.raises(Refused, match="does not hold"):
        read_public_keys([cut])


def test_a_machine_with_the_old_keys_stores_nothing(stolen, configure, tmp_path):
    thread = run(refunds().flow, text="x")
    shutil.copytree(key_folder(), tmp_path / "other" / "keys")
    rotate_key(ADMIN)
    configure(home=tmp_path / "other")
    for act in (lambda: thread.answer("approved"), lambda: rotate_key(ADMIN)):
        with pytest.raises(KeyRetired, match="copy VIDIMA_HOME/keys"):
            act()
    assert (thread.events("gate.decided"), keyring().key_id) == ([], stolen.key_id)


def test_a_rotation_by_release_0_1_is_finished_on_upgrade(stolen):
    case = refunds()
    thread = run(case.flow, text="x")
    thread.answer("approved")
    seal()
    with installation_chain() as chain:
        append_signed(chain, AuditKind.KEY_ROTATED, "rotation", ADMIN, was=stolen.key_id)
    replace_signing_key(Ed25519PrivateKey.generate())
    later = sign({"type": "decision"}, stolen)
    assert verified_statement(later, keyring().trusted)

    finish_rotations()
    work()
    assert case.paid == [500]
    assert verify_database()["signatures"] == 2
    with pytest.raises(Unverified, match="retired key"):
        verified_statement(later, keyring().trusted)


def test_a_damaged_log_does_not_stop_a_rotation(stolen):
    current_checkpoint()
    Log.objects.update(note="damaged")
    rotate_key(ADMIN)
    assert keyring().trusted[stolen.key_id].is_retired


@pytest.mark.django_db(transaction=True)
def test_decisions_that_race_a_rotation_verify_or_are_refused(stolen):
    case = refunds()
    threads = [run(case.flow, text="x") for _ in range(6)]

    def approve(thread):
        with suppress(KeyRetired):
            thread.answer("approved")

    in_parallel(lambda: rotate_key(ADMIN), *(partial(approve, thread) for thread in threads))
    for thread in threads:
        if not thread.events("gate.decided"):
            thread.answer("approved")
    work()
    assert sorted(case.paid) == list(range(500, 506))
    assert verify_database()["signatures"] == 7
