import hashlib
import json
import subprocess
import sys
from base64 import b64decode

import pytest
import rfc8785
from django.db import connection, transaction
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from audit.bundles import export_bundle
from audit.log.sealer import current_checkpoint
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from tests.audit.bundles.zips import files_of
from tests.audit.histories import ADMIN, finished, waiting
from tests.installation import CHECKOUT
from tests.tampering import tampering
from workflow.errors import Refused, Unverified
from workflow.machine.chain import INSTALLATION
from workflow.models import Blob, Event
from workflow.signing.keys import keyring


def test_a_bundle_holds_its_own_thread_and_is_on_the_record(bundle, thread):
    files = files_of(bundle)
    assert b"my card is lost" in files[f"content/{thread.input_ref}"]
    assert not any(b"another customer" in data for data in files.values())
    report = files["report.html"].decode()
    assert all(words in report for words in ("say more of my card is lost", "ben", "cannot read my card", thread.head))
    export = Event.objects.get(chain=INSTALLATION)
    assert (export.kind, export.actor_name, export.data["thread"]) == ("content.exported", "ada", str(thread.id))


def test_securesystemslib_verifies_every_envelope(bundle):
    files, keys = files_of(bundle), keyring()
    key = SSlibKey.from_crypto(keys.private.public_key(), keyid=keys.key_id)
    envelopes = [*files["decisions.jsonl"].splitlines(), files["manifest.json"]]
    assert len(envelopes) == 4
    for line in envelopes:
        assert list(Envelope.from_dict(json.loads(line)).verify([key], 1)) == [keys.key_id]


def test_the_specification_is_enough_to_check_one(bundle):
    """With none of Vidima's code, by docs/bundle-format.md."""

    def sha256(data):
        return hashlib.sha256(data).digest()

    files, previous = files_of(bundle), ""
    manifest = json.loads(b64decode(json.loads(files["manifest.json"])["payload"]))
    assert all(sha256(files[name]).hex() == listed["sha256"] for name, listed in manifest["files"].items())
    events = [json.loads(line) for line in files["events.jsonl"].splitlines()]
    assert sha256(files["flow.json"][:-1]).hex() == events[0]["data"]["fingerprint"]
    for event in events:
        assert event["previous"] == previous
        previous = event.pop("hash")
        assert sha256(rfc8785.dumps(event)).hex() == previous
    for blob in map(json.loads, files["content.jsonl"].splitlines()):
        assert sha256(bytes.fromhex(blob["salt"]) + files[f"content/{blob['digest']}"]).hex() == blob["digest"]
    _, size, root, *_ = files["checkpoint.txt"].decode().split("\n")
    leaf = f"vidima leaf v1\n{manifest['chain']}\n{manifest['seq']}\n{previous}\n"
    assert (size, b64decode(root)) == ("1", sha256(b"\0" + leaf.encode()))


def test_checking_one_needs_no_django_settings_or_home(bundle, tmp_path):
    (tmp_path / "public.pem").write_text(keyring().public_pem())
    code = "import sys; sys.modules['django'] = None; from vidima.cli import main; main()"
    environment = {"PYTHONPATH": str(CHECKOUT), "DATABASE_URL": "nonsense", "VIDIMA_LEASE_SECONDS": "nonsense"}
    command = [sys.executable, "-c", code, "verify", bundle.name, "--key", "public.pem"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("The bundle verifies.")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle.zip", "public.pem"]


def test_a_live_thread_is_exported_as_far_as_it_has_come(db, tmp_path):
    thread = waiting()
    export_bundle(thread.id, tmp_path / "b.zip", ADMIN)
    ledger = verify_bundle(tmp_path / "b.zip", keyring().trusted).history.ledger
    assert ledger.status == "waiting_for_human_review"


@pytest.mark.parametrize("erased", [True, False])
def test_a_bundle_without_content_verifies_and_holds_none(thread, tmp_path, erased):
    if erased:
        erase_thread(thread.id, ADMIN, reason="asked to be forgotten")
    export_bundle(thread.id, tmp_path / "b.zip", ADMIN, content=erased)
    assert verify_bundle(tmp_path / "b.zip", keyring().trusted).history.seq == thread.seq
    files = files_of(tmp_path / "b.zip")
    assert not any(b"my card" in data for data in files.values())
    assert (b"erased this thread" if erased else b"Left out of this bundle") in files["report.html"]


def test_text_stays_text_in_the_report(db, tmp_path):
    export_bundle(finished("<script>alert(1)</script>\u202e").id, tmp_path / "b.zip", ADMIN)
    report = files_of(tmp_path / "b.zip")["report.html"].decode()
    assert "<script" not in report
    assert "\u202e" not in report
    assert "&lt;script&gt;alert(1)&lt;/script&gt;<mark" in report


def test_a_bundle_proves_that_the_log_continues_a_kept_checkpoint(thread, tmp_path):
    kept, forked, out = tmp_path / "kept.checkpoint", tmp_path / "forked.checkpoint", tmp_path / "b.zip"
    current_checkpoint()
    with transaction.atomic():
        waiting()
        forked.write_text(current_checkpoint())
        transaction.set_rollback(True)
    waiting()
    kept.write_text(current_checkpoint())
    later = finished()

    export_bundle(later.id, out, ADMIN, kept=[kept])
    assert verify_bundle(out, keyring().trusted, kept=[kept]).checkpoint.size == 4
    with pytest.raises(Unverified, match="does not continue"):
        verify_bundle(out, keyring().trusted, kept=[forked])
    export_bundle(later.id, out, ADMIN)
    with pytest.raises(Unverified, match="export it again with --checkpoint"):
        verify_bundle(out, keyring().trusted, kept=[kept])


@pytest.mark.parametrize(
    "tamper",
    [
        lambda thread: Blob.objects.filter(digest=thread.input_ref).update(body=b"{}"),
        lambda thread: Blob.objects.filter(digest=thread.input_ref).delete(),
        lambda thread: Event.objects.filter(chain=thread.id, seq=3).update(actor="user:7"),
        lambda thread: Event.objects.filter(chain=thread.id, seq=thread.seq).delete(),
    ],
)
def test_no_bundle_is_signed_over_a_history_that_was_changed(thread, tmp_path, tamper):
    with tampering(connection):
        tamper(thread)
    with pytest.raises(Refused, match="the history does not verify"):
        export_bundle(thread.id, tmp_path / "b.zip", ADMIN)
    assert list(tmp_path.iterdir()) == []
