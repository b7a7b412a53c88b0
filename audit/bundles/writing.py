"""A bundle's files, streamed from the database into a zip."""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from audit.bundles.report import render_report
from audit.log import tree
from audit.log.checkpoints import Checkpoint, checkpoint_files, read_checkpoint, verified_checkpoint
from audit.models import Leaf
from audit.signed_events import Signer
from audit.verifier import bundle_format as files
from audit.verifier.threads import ThreadHistory
from workflow.engine import clock
from workflow.models import Blob, Event, Thread
from workflow.rules.chain import Chain
from workflow.rules.records import EventRecord
from workflow.signing.envelopes import sign
from workflow.signing.keys import Trusted, keyring


def write_bundle(
    out: IO[bytes], thread: Thread, leaf: Leaf, signer: Signer, *, content: bool, kept: Sequence[Path]
) -> None:
    """The thread as far as `leaf` seals it. Call inside a snapshot."""
    keys = keyring()
    note = tree.newest_note() or ""
    checkpoint = verified_checkpoint(note, keys.trusted)
    history = ThreadHistory(thread.id, keys.trusted, thread.definition.graph)
    with ZipFile(out, "w") as zip_file:
        bundle = _Bundle(zip_file)
        bundle.add(files.FLOW, [files.line_of(history.gates.graph.structure)])
        bundle.add(files.EVENTS, _event_lines(leaf, history))
        envelopes = (event.data.get("envelope") for event in _events(leaf))
        bundle.add(files.DECISIONS, map(files.line_of, filter(None, envelopes)))
        bundle.add(files.CONTENT_INDEX, _add_content(bundle, history) if content else [])
        bundle.add(files.CHECKPOINT, [note.encode()])
        bundle.add(files.PROOFS, [files.line_of(_proofs(leaf, checkpoint, kept, keys.trusted))])

        thread.seq, thread.head = leaf.seq, leaf.head
        manifest = Chain(thread, clock.now()).statement(
            "bundle",
            signer.by,
            role=signer.role,
            authenticated=signer.authenticated,
            format=files.BUNDLE_FORMAT,
            seq=leaf.seq,
            content=content,
        )
        report = render_report(history, _events(leaf), manifest, checkpoint, keys.key_id)
        bundle.add(files.REPORT, (piece.encode(errors="backslashreplace") for piece in report))
        bundle.put(files.MANIFEST, files.line_of(sign({**manifest, "files": bundle.listing}, keys)))


class _Bundle:
    def __init__(self, zip_file: ZipFile) -> None:
        self._zip = zip_file
        self._date = clock.now().timetuple()[:6]
        self.listing: dict[str, dict[str, Any]] = {}

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        """A file that the manifest lists."""
        digest = hashlib.sha256()
        entry = self._entry(name)
        with self._zip.open(entry, "w", force_zip64=True) as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        self.listing[name] = {"size": entry.file_size, "sha256": digest.hexdigest()}

    def put(self, name: str, data: bytes) -> None:
        self._zip.writestr(self._entry(name), data)

    def _entry(self, name: str) -> ZipInfo:
        entry = ZipInfo(name, self._date)
        entry.compress_type = ZIP_DEFLATED
        return entry


def _events(leaf: Leaf) -> Iterator[EventRecord]:
    rows = Event.objects.filter(chain=leaf.chain, seq__lte=leaf.seq).order_by("seq")
    return (row.record() for row in rows.iterator(500))


def _event_lines(leaf: Leaf, history: ThreadHistory) -> Iterator[bytes]:
    for event in _events(leaf):
        yield files.event_line(event, history.head)
        history.add(event)


def _add_content(bundle: _Bundle, history: ThreadHistory) -> list[bytes]:
    """Gives the lines of the index."""
    index = []
    blobs = Blob.objects.filter(chain=history.chain).order_by("digest").values_list("digest", "salt", "body")
    for digest, salt, body in blobs.iterator(16):
        if digest in history.blobs:
            bundle.put(files.content_name(digest), bytes(body))
            index.append(files.line_of({"digest": digest, "salt": salt.hex(), "size": len(body)}))
    return index


def _proofs(leaf: Leaf, checkpoint: Checkpoint, kept: Sequence[Path], trusted: Trusted) -> dict[str, Any]:
    consistency = {}
    for path in checkpoint_files(kept):
        earlier = read_checkpoint(path, trusted)
        consistency[earlier.size] = tree.consistency_proof(earlier, checkpoint, name=str(path))
    return {
        "inclusion": {"index": leaf.index, "hashes": _encoded(tree.inclusion_proof(leaf.index, checkpoint.size))},
        "consistency": [{"size": size, "hashes": _encoded(proof)} for size, proof in sorted(consistency.items())],
    }


def _encoded(hashes: list[bytes]) -> list[str]:
    return [b64encode(each).decode() for each in hashes]
