"""The evidence bundle's format (docs/bundle-format.md), and its offline verification.

The zip is untrusted: nothing is unpacked to disk, and every read has a size limit.
"""

import hashlib
import json
import os
import re
import zlib
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self
from uuid import UUID
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from audit.log import merkle
from audit.log.checkpoints import Checkpoint, checkpoint_files, read_checkpoint, verified_checkpoint
from audit.verifier.history import ThreadHistory, check_edits, within
from workflow.definition.graph import Graph
from workflow.errors import Refused, Unverified
from workflow.machine.blobs import MARKER, SALT_BYTES, BlobReader
from workflow.machine.chain import EVENT_FORMAT, EventRecord
from workflow.signing.canonical import canonical_metadata, timestamp
from workflow.signing.envelopes import PAYLOAD_TYPE, Envelope, Statement, payload_of, signer_of, verified_statement
from workflow.signing.keys import Trusted, TrustedKey

MAX_DIRECTORY_BYTES = 64 * 2**20  # about half a million files
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_PIECE_BYTES = 16 * 2**20  # of a line, or of a file that is read whole
BUNDLE_FORMAT = 2
MANIFEST = "manifest.json"
FLOW = "flow.json"
EARLIER_FLOWS = "earlier-flows.jsonl"  # only for a thread that was moved or upgraded
EVENTS = "events.jsonl"
DECISIONS = "decisions.jsonl"
CONTENT_INDEX = "content.jsonl"
CHECKPOINT = "checkpoint.txt"
PROOFS = "proofs.json"
REPORT = "report.html"
CHILDREN = "children.jsonl"  # only for a thread that has any
LISTED = (FLOW, EVENTS, DECISIONS, CONTENT_INDEX, CHECKPOINT, PROOFS, REPORT)
MAX_MANIFEST_BYTES = 64 * 1024

_END_RECORD_BYTES = 22
_FOLDER = re.compile(r"(children/([0-9a-f-]{36}/)?)?(content/)?")
_UNREADABLE = (BadZipFile, EOFError, NotImplementedError, OSError, RuntimeError, ValueError, zlib.error)


class Archive:
    def __init__(self, zip_file: ZipFile) -> None:
        self._zip = zip_file
        entries = zip_file.infolist()
        if min((entry.header_offset for entry in entries), default=0):
            raise Unverified("the zip has other data before its first file")
        if twice := [name for name, count in Counter(zip_file.namelist()).items() if count > 1]:
            raise Unverified(f"{twice[0]} is in the zip twice")
        if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
            raise Unverified("the zip uses a compression other than deflate")
        if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
            raise Unverified(f"the zip would unpack to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB")
        # Zipping an unpacked bundle again adds an entry for each folder.
        self._unread = {entry.filename for entry in entries if entry.file_size or not _FOLDER.fullmatch(entry.filename)}
        self._folder = ""

    def of_child(self, thread: str) -> Self:
        archive = copy(self)
        archive._folder = child_folder(thread)
        return archive

    def check(self, name: str, size: int, digest: str, *, salt: bytes = b"") -> None:
        with self._open(name, at_most=size) as file:
            if hashlib.file_digest(file, lambda: hashlib.sha256(salt)).hexdigest() != digest:  # type: ignore[call-overload]
                raise Unverified(f"{name} was changed")

    def read(self, name: str, *, at_most: int = MAX_PIECE_BYTES) -> bytes:
        with self._open(name, at_most=at_most) as file:
            return file.read(at_most)

    def starts_with(self, name: str, prefix: bytes) -> bool:
        with self._open(name, at_most=MAX_UNPACKED_BYTES) as file:
            return file.read(len(prefix)) == prefix

    def lines(self, name: str) -> Iterator[bytes]:
        with self._open(name, at_most=MAX_UNPACKED_BYTES) as file:
            while line := file.readline(MAX_PIECE_BYTES):
                if not line.endswith(b"\n"):
                    raise Unverified(f"{name} has a line that is too long, or cut short")
                yield line

    def check_nothing_else(self) -> None:
        if self._unread:
            raise Unverified(f"{min(self._unread)} was added")

    @contextmanager
    def _open(self, name: str, *, at_most: int) -> Iterator[IO[bytes]]:
        name = self._folder + name
        try:
            entry = self._zip.getinfo(name)
        except KeyError:
            raise Unverified(f"{name} is missing") from None
        if entry.file_size > at_most:
            raise Unverified(f"{name} was changed: it has {entry.file_size:,} bytes, and may have {at_most:,}")
        self._unread.discard(name)
        try:
            with self._zip.open(entry) as file:
                yield file
        except _UNREADABLE:
            raise Unverified(f"{name} is damaged or encrypted") from None


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        try:
            _check_end_record(file)
            zip_file = ZipFile(file)
        except _UNREADABLE:
            raise Unverified("it is not a zip file, or is cut short") from None
        yield Archive(zip_file)


def _check_end_record(file: IO[bytes]) -> None:
    """Check the size of the zip's directory before ZipFile loads it into memory."""
    file.seek(-_END_RECORD_BYTES, os.SEEK_END)
    record = file.read()
    if not record.startswith(b"PK\5\6"):
        raise Unverified("it is not a zip file, or is cut short, or has something added at its end")
    if int.from_bytes(record[12:16], "little") > MAX_DIRECTORY_BYTES:
        raise Unverified("the zip lists more files than a bundle may have")


def content_name(digest: str) -> str:
    return f"content/{digest}"


def child_folder(thread: UUID | str) -> str:
    return f"children/{thread}/"


def unlisted_export(thread: str, actor: str, *, content: bool) -> bytes:
    """The entry in a retired key's list for an export by release 0.1, which did not record the manifest's digest."""
    return canonical_metadata({"type": "export", "chain": thread, "actor": actor, "content": content})


def line_of(value: object) -> bytes:
    return canonical_metadata(value) + b"\n"


def event_line(event: EventRecord, previous: str) -> bytes:
    """An event's hashed fields, and its hash."""
    fields = {name: getattr(event, name) for name in ("seq", "kind", "actor", "actor_name", "data", "hash")}
    return line_of(
        {**fields, "format": EVENT_FORMAT, "chain": str(event.chain), "at": timestamp(event.at), "previous": previous}
    )


def event_from(line: bytes) -> EventRecord:
    fields = json.loads(line)
    del fields["format"], fields["previous"]
    return EventRecord(**{**fields, "chain": UUID(fields["chain"]), "at": datetime.fromisoformat(fields["at"])})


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
        # A retired key's list lacks the statements of expired threads. The checkpoint, checked below, covers them.
        signers = {**trusted, signer_of(envelope): TrustedKey(key.public)}
        history = _thread(archive, manifest, signers, listed=LISTED)
        children = _children(archive, manifest, history, signers)
        archive.check_nothing_else()
        checkpoint = verified_checkpoint(archive.read(CHECKPOINT).decode(), trusted, name=CHECKPOINT)
        if not key.is_trusted_for(checkpoint.text.encode()):
            raise Unverified(f"it is signed with a key that was retired before {CHECKPOINT} was made")
        proofs = json.loads(archive.read(PROOFS))
        _check_inclusion(history, proofs, checkpoint)
        for child in children:
            with within(f"its child {child.chain}"):
                _check_inclusion(child, json.loads(archive.of_child(str(child.chain)).read(PROOFS)), checkpoint)
        for kept_path in checkpoint_files(kept):
            _check_kept(read_checkpoint(kept_path, trusted), kept_path, checkpoint, proofs["consistency"])
    return VerifiedBundle(manifest, history, checkpoint, envelope, is_listed)


def _thread(archive: Archive, manifest: Statement, trusted: Trusted, *, listed: Iterable[str]) -> ThreadHistory:
    # Nothing else is parsed until it is known to be what was signed.
    for name in (*listed, *manifest["files"].keys() & {EARLIER_FLOWS}):
        _check_listed(archive, manifest, name)
    history = _history(archive, manifest, trusted)
    if manifest["content"]:
        history.check_content(_content(archive))
        check_edits(history, BlobReader(partial(_bodies, archive)).read)
    return history


def _check_listed(archive: Archive, manifest: Statement, name: str) -> None:
    archive.check(name, manifest["files"][name]["size"], manifest["files"][name]["sha256"])


def _children(archive: Archive, manifest: Statement, top: ThreadHistory, trusted: Trusted) -> list[ThreadHistory]:
    """Every thread below the bundle's own. Each has a line, after that of its parent, in place of a manifest."""
    parents = dict.fromkeys(top.links.started, top)
    if not parents:
        return []
    _check_listed(archive, manifest, CHILDREN)
    found = []
    for line in map(json.loads, archive.lines(CHILDREN)):
        if (parent := parents.pop(child := line["chain"], None)) is None:
            raise Unverified(f"{CHILDREN} lists a thread that no thread of the bundle called")
        if not line.get("expired"):
            with within(f"its child {child}"):
                listed = (name for name in LISTED if name != CHECKPOINT)
                found.append(_thread(archive.of_child(child), line, trusted, listed=listed))
            parent.links.check_child(child, found[-1].links.own)
            parents |= dict.fromkeys(found[-1].links.started, found[-1])
    if parents:
        raise Unverified(f"its child, thread {min(parents)}, is missing")
    return found


def _check_inclusion(history: ThreadHistory, proofs: dict[str, Any], checkpoint: Checkpoint) -> None:
    leaf, inclusion = merkle.leaf_data(history.chain, history.seq, history.head), proofs["inclusion"]
    if not merkle.is_included(leaf, inclusion["index"], checkpoint.size, _hashes(inclusion), checkpoint.root):
        raise Unverified(f"{PROOFS} does not show that the thread is in the log")


def _manifest(archive: Archive, trusted: Trusted) -> tuple[Envelope, Statement, TrustedKey]:
    text = archive.read(MANIFEST, at_most=MAX_MANIFEST_BYTES)
    with within(MANIFEST):
        envelope = json.loads(text)
        manifest = verified_statement(envelope, {name: TrustedKey(key.public) for name, key in trusted.items()})
        # The signature covers only the payload. Requiring the canonical encoding covers the rest of the file.
        signature = envelope["signatures"][0]
        bare = {
            "payloadType": PAYLOAD_TYPE,
            "payload": _respelled(envelope["payload"]),
            "signatures": [{"keyid": signature["keyid"], "sig": _respelled(signature["sig"])}],
        }
        if text != line_of(bare):
            raise Unverified("it was changed")
        if manifest["type"] != "bundle":
            raise Unverified("what it signs is not a bundle")
        if manifest["format"] not in range(1, BUNDLE_FORMAT + 1):
            raise Unverified(f"it has format {manifest['format']}, which needs a newer Vidima")
        key = trusted[signer_of(envelope)]
        export = unlisted_export(manifest["chain"], manifest["actor"], content=manifest["content"])
        if not (key.is_trusted_for(payload_of(envelope)) or key.is_trusted_for(export)):
            raise Unverified("it is signed with a retired key, and was not on record when that was retired")
    return envelope, manifest, key


def _history(archive: Archive, manifest: Statement, trusted: Trusted) -> ThreadHistory:
    earlier = map(Graph.model_validate_json, archive.lines(EARLIER_FLOWS) if EARLIER_FLOWS in manifest["files"] else ())
    history = ThreadHistory(UUID(manifest["chain"]), trusted, Graph.model_validate_json(archive.read(FLOW)), earlier)
    decisions = archive.lines(DECISIONS)
    with within(EVENTS):
        for line in archive.lines(EVENTS):
            event = event_from(line)
            previous = history.head
            history.add(event)
            if event.chain != history.chain or line != event_line(event, previous):
                raise Unverified(f"event {event.seq} is not written as it was hashed")
            if (envelope := event.data.get("envelope")) and next(decisions, None) != line_of(envelope):
                raise Unverified(f"the statement of event {event.seq} is not in {DECISIONS}")
        if not history.seq or (history.seq, history.head) != (manifest["seq"], manifest["head"]):
            raise Unverified("it does not end at the head that the manifest names")
    if next(decisions, None):
        raise Unverified(f"{DECISIONS} has a statement that is in no event")
    return history


def _bodies(archive: Archive, digests: Iterable[str]) -> dict[str, bytes]:
    return {digest: archive.read(content_name(digest), at_most=MAX_UNPACKED_BYTES) for digest in digests}


def _content(archive: Archive) -> Iterator[tuple[str, bytes]]:
    for blob in map(json.loads, archive.lines(CONTENT_INDEX)):
        salt = bytes.fromhex(blob["salt"])
        if len(salt) != SALT_BYTES:
            raise Unverified(f"the salt of blob {blob['digest'][:12]} does not have {SALT_BYTES} bytes")
        name = content_name(blob["digest"])
        archive.check(name, blob["size"], blob["digest"], salt=salt)
        yield blob["digest"], archive.read(name, at_most=blob["size"]) if archive.starts_with(name, MARKER) else b""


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
