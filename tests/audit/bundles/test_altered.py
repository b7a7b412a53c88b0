"""Anything changed, added or missing fails a bundle, and so does anything that is no bundle."""

import json
import random
from zipfile import ZIP_BZIP2, ZipFile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from audit.verifier import bundle as verifier_bundle
from audit.verifier.bundle import line_of, verify_bundle
from tests.audit.bundles.zips import files_of, signed_again, zipped
from workflow.errors import Unverified
from workflow.signing.keys import Keyring, keyring

pytestmark = pytest.mark.sqlite


def fault_of(path):
    with pytest.raises(Unverified) as raised:
        verify_bundle(path, keyring().trusted)
    return str(raised.value).removeprefix(f"{path}: ")


def test_zipping_the_same_files_again_changes_nothing(bundle, thread):
    files = dict(reversed(files_of(bundle).items())) | {"content/": b""}
    assert verify_bundle(zipped(bundle, files), keyring().trusted).history.head == thread.head


def test_each_file_changed_or_missing_is_named(bundle):
    files = files_of(bundle)
    assert len(files) > 20
    for name, data in files.items():
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        for altered in (flipped, data + b"\n", data[:-1], b""):
            assert fault_of(zipped(bundle, {**files, name: altered})).startswith(name)
        assert fault_of(zipped(bundle, {each: files[each] for each in files.keys() - {name}})) == f"{name} is missing"


def test_no_byte_of_the_manifest_can_change(bundle):
    files = files_of(bundle)
    manifest = files["manifest.json"]
    for at in [*range(30), *range(len(manifest) - 280, len(manifest))]:
        altered = manifest[:at] + bytes([manifest[at] ^ 1]) + manifest[at + 1 :]
        assert fault_of(zipped(bundle, {"manifest.json": altered})).startswith("manifest.json")
    padded = line_of({**json.loads(manifest), "note": "trust me"})
    assert fault_of(zipped(bundle, {**files, "manifest.json": padded})) == "manifest.json: it was changed"


@pytest.mark.parametrize("name", ["notes.txt", "content/" + "0" * 64, "../report.html", "key.pem", "content/"])
def test_an_added_file_is_named(bundle, name):
    assert fault_of(zipped(bundle, {**files_of(bundle), name: b"more"})) == f"{name} was added"


def test_a_key_inside_the_bundle_is_not_trusted(bundle):
    forger = Keyring(Ed25519PrivateKey.generate())
    files = signed_again({**files_of(bundle), "report.html": b"All is well."}, forger)
    files["key.pem"] = forger.public_pem()
    assert fault_of(zipped(bundle, files)) == "manifest.json: the statement is signed with a key that is not trusted"


def test_the_server_s_signature_excuses_no_flaw_in_what_it_signed(bundle):
    files = files_of(bundle)
    events, proofs = files["events.jsonl"].splitlines(keepends=True), json.loads(files["proofs.json"])
    proofs["inclusion"]["index"] += 1
    cases = [
        ("events.jsonl", b"".join(events[:-1]), "does not end at the head"),
        ("events.jsonl", b"".join(events[:3] + events[4:]), "event 4 is missing"),
        ("events.jsonl", files["events.jsonl"].replace(b'"ben"', b'"eve"'), "does not match its hash"),
        ("events.jsonl", b"[" * 100_000 + b"\n", "malformed data"),
        ("decisions.jsonl", b"", "is not in decisions.jsonl"),
        ("decisions.jsonl", files["decisions.jsonl"] * 2, "a statement that is in no event"),
        ("flow.json", files["flow.json"].replace(b'"approval":[["review"]],', b""), "graph is not the one"),
        ("content.jsonl", b"", "no signed erasure covers it"),
        ("proofs.json", line_of(proofs), "does not show that the thread is in the log"),
        ("checkpoint.txt", files["checkpoint.txt"].replace(b"\n1\n", b"\n2\n"), "no valid signature"),
    ]
    for name, data, words in cases:
        assert words in fault_of(zipped(bundle, signed_again({**files, name: data}, keyring())))
    assert "needs a newer Vidima" in fault_of(zipped(bundle, signed_again(files, keyring(), format=3)))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_what_is_no_plain_zip_is_refused(bundle):
    whole, files = bundle.read_bytes(), files_of(bundle)
    for data, words in [
        (b"", "not a zip"),
        (b"Dear auditor, all is well. Yours, the server.", "not a zip"),
        (whole[: len(whole) // 2], "cut short"),
        (whole + b"more", "something added at its end"),
        (b"more" + whole, "other data before its first file"),
    ]:
        bundle.write_bytes(data)
        assert words in fault_of(bundle)
    assert fault_of(zipped(bundle, {})) == "manifest.json is missing"
    assert "compression" in fault_of(zipped(bundle, files, ZIP_BZIP2))
    with ZipFile(zipped(bundle, files), "a") as again:
        again.writestr("report.html", "All is well.")
    assert fault_of(bundle) == "report.html is in the zip twice"


def test_random_damage_fails_cleanly_or_touches_no_file(bundle):
    whole, files, dice = bundle.read_bytes(), files_of(bundle), random.Random(6)
    for at in dice.sample(range(len(whole)), 150):
        bundle.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :])
        try:
            verify_bundle(bundle, keyring().trusted)
        except Unverified:
            continue
        assert files_of(bundle) == files  # a date, say, in the zip's own headers


def test_what_is_too_large_is_refused_before_it_is_unpacked(bundle, monkeypatch):
    files, huge = files_of(bundle), bytes(20 * 2**20)
    assert "it has 20,971,520 bytes" in fault_of(zipped(bundle, {**files, "manifest.json": huge}))
    assert "it has 20,971,520 bytes" in fault_of(zipped(bundle, {**files, "events.jsonl": huge}))
    monkeypatch.setattr(verifier_bundle, "MAX_UNPACKED_BYTES", 2**20)
    assert "would unpack to more than" in fault_of(bundle)
    monkeypatch.setattr(verifier_bundle, "MAX_DIRECTORY_BYTES", 1_000)
    assert "more files than a bundle may have" in fault_of(bundle)
