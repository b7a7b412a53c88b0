"""Checking an evidence bundle against keys that the caller trusts."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from audit.log import merkle
from audit.log.checkpoints import Checkpoint, checkpoint_files, read_checkpoint, verified_checkpoint
from audit.verifier import bundle_format as files
from audit.verifier.archive import MAX_UNPACKED_BYTES, Archive, open_archive
from audit.verifier.edits import check_edits
from audit.verifier.naming import within
from audit.verifier.threads import ThreadHistory
from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.rules.chain import SALT_BYTES
from workflow.signing.envelopes import PAYLOAD_TYPE, Envelope, Statement, payload_of, signer_of, verified_statement
from workflow.signing.keys import Trusted, TrustedKey

MAX_MANIFEST_BYTES = 64 * 1024


class VerifiedBundle(NamedTuple):
    manifest: Statement
    history: ThreadHistory
    checkpoint: Checkpoint
    envelope: Envelope  # of the manifest
    is_report_trusted: bool


def verify_bundle(path: Path, trusted: Trusted, *, kept: Iterable[Path] = (), name: str = "") -> VerifiedBundle:
    with within(name or str(path)), open_archive(path) as archive:
        envelope, manifest, key = _manifest(archive, trusted)
        is_listed = key.is_trusted_for(payload_of(envelope))
        # Nothing else is parsed until it is known to be what was signed.
        for listed in files.LISTED:
            archive.check(listed, manifest["files"][listed]["size"], manifest["files"][listed]["sha256"])
        # A retired key's list lacks the statements of expired threads. The checkpoint, checked below, covers them.
        history = _history(archive, manifest, {**trusted, signer_of(envelope): TrustedKey(key.public)})
        if manifest["content"]:
            history.check_content(_content(archive))
            check_edits(history, lambda digest: archive.read(files.content_name(digest), at_most=MAX_UNPACKED_BYTES))
        archive.check_nothing_else()
        checkpoint = verified_checkpoint(archive.read(files.CHECKPOINT).decode(), trusted, name=files.CHECKPOINT)
        if not key.is_trusted_for(checkpoint.text.encode()):
            raise Unverified(f"it is signed with a key that was retired before {files.CHECKPOINT} was made")
        proofs = json.loads(archive.read(files.PROOFS))
        leaf = merkle.leaf_data(history.chain, history.seq, history.head)
        inclusion = proofs["inclusion"]
        if not merkle.is_included(leaf, inclusion["index"], checkpoint.size, _hashes(inclusion), checkpoint.root):
            raise Unverified(f"{files.PROOFS} does not show that the thread is in the log")
        for kept_path in checkpoint_files(kept):
            _check_kept(read_checkpoint(kept_path, trusted), kept_path, checkpoint, proofs["consistency"])
    return VerifiedBundle(manifest, history, checkpoint, envelope, is_listed)


def _manifest(archive: Archive, trusted: Trusted) -> tuple[Envelope, Statement, TrustedKey]:
    text = archive.read(files.MANIFEST, at_most=MAX_MANIFEST_BYTES)
    with within(files.MANIFEST):
        envelope = json.loads(text)
        manifest = verified_statement(envelope, {name: TrustedKey(key.public) for name, key in trusted.items()})
        # The signature covers the payload alone. Allowing one spelling covers the rest of the file.
        signature = envelope["signatures"][0]
        bare = {
            "payloadType": PAYLOAD_TYPE,
            "payload": _respelled(envelope["payload"]),
            "signatures": [{"keyid": signature["keyid"], "sig": _respelled(signature["sig"])}],
        }
        if text != files.line_of(bare):
            raise Unverified("it was changed")
        if manifest["type"] != "bundle":
            raise Unverified("what it signs is not a bundle")
        if manifest["format"] != files.BUNDLE_FORMAT:
            raise Unverified(f"it has format {manifest['format']}, which needs a newer Vidima")
        key = trusted[signer_of(envelope)]
        export = files.unlisted_export(manifest["chain"], manifest["actor"], content=manifest["content"])
        if not (key.is_trusted_for(payload_of(envelope)) or key.is_trusted_for(export)):
            raise Unverified("it is signed with a retired key, and was not on record when that was retired")
    return envelope, manifest, key


def _history(archive: Archive, manifest: Statement, trusted: Trusted) -> ThreadHistory:
    history = ThreadHistory(UUID(manifest["chain"]), trusted, Graph.model_validate_json(archive.read(files.FLOW)))
    decisions = archive.lines(files.DECISIONS)
    with within(files.EVENTS):
        for line in archive.lines(files.EVENTS):
            event = files.event_from(line)
            previous = history.head
            history.add(event)
            if event.chain != history.chain or line != files.event_line(event, previous):
                raise Unverified(f"event {event.seq} is not written as it was hashed")
            if (envelope := event.data.get("envelope")) and next(decisions, None) != files.line_of(envelope):
                raise Unverified(f"the statement of event {event.seq} is not in {files.DECISIONS}")
        if not history.seq or (history.seq, history.head) != (manifest["seq"], manifest["head"]):
            raise Unverified("it does not end at the head that the manifest names")
    if next(decisions, None):
        raise Unverified(f"{files.DECISIONS} has a statement that is in no event")
    return history


def _content(archive: Archive) -> Iterator[str]:
    for blob in map(json.loads, archive.lines(files.CONTENT_INDEX)):
        salt = bytes.fromhex(blob["salt"])
        if len(salt) != SALT_BYTES:
            raise Unverified(f"the salt of blob {blob['digest'][:12]} does not have {SALT_BYTES} bytes")
        archive.check(files.content_name(blob["digest"]), blob["size"], blob["digest"], salt=salt)
        yield blob["digest"]


def _check_kept(kept: Checkpoint, path: Path, checkpoint: Checkpoint, proofs: list[dict[str, Any]]) -> None:
    proof = next((_hashes(proof) for proof in proofs if proof["size"] == kept.size), None)
    if proof is None and kept.size != checkpoint.size:
        raise Unverified(f"it has no proof that leads from {path}; export it again with --checkpoint")
    consistent = merkle.is_consistent(kept.size, kept.root, checkpoint.size, checkpoint.root, proof or [])
    if kept.origin != checkpoint.origin or not consistent:
        raise Unverified(f"its log does not continue that of {path}")


def _hashes(proof: dict[str, Any]) -> list[bytes]:
    return [b64decode(each, validate=True) for each in proof["hashes"]]


def _respelled(encoded: str) -> str:
    return b64encode(b64decode(encoded)).decode()
