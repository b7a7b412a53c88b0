"""Exports an evidence bundle: a zip with one thread's history, proofs and a printable report."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple
from uuid import UUID
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from django.http import FileResponse, HttpRequest
from jinja2 import Environment, PackageLoader, StrictUndefined

from audit.enums import AuditKind
from audit.events import Signer
from audit.log import sealer
from audit.log.checkpoints import SUFFIX, Checkpoint, checkpoint_files, read_checkpoint, verified_checkpoint
from audit.log.sealer import seal
from audit.models import Leaf, Tombstone
from audit.retention import unexpired_thread
from audit.verifier import bundle as files
from audit.verifier.bundle import content_name, verify_bundle
from audit.verifier.history import ThreadHistory, references, within
from workflow.definition.graph import Verb
from workflow.definition.stored_json import labelled
from workflow.errors import Refused, Unverified
from workflow.files import atomic_write
from workflow.machine.blobs import BlobReader
from workflow.machine.chain import ChainWriter, EventRecord
from workflow.machine.enums import Actor
from workflow.machine.patches import unpack
from workflow.machine.wording import sentence
from workflow.models import Event, Thread
from workflow.money import usd_text
from workflow.serializers import error_message
from workflow.signing.envelopes import Statement, payload_of, sign, signer_of
from workflow.signing.keys import Trusted, keyring, message_digest
from workflow.store import blobs, clock
from workflow.store.transaction import CONTENT_EXPORTED, installation_chain, refuse_retired_keys, snapshot
from workflow.teams import in_scope, unscoped
from workflow.text import label
from workflow.web import formatting
from workflow.web.permissions import AUDITOR, METADATA_AUDITOR, has_role

MAX_SHOWN_CHARACTERS = 20_000
MAX_SHOWN_DEPTH = 4


def checkpoint_covering(thread: Thread) -> str | None:
    """Seal the thread, and return the signed checkpoint. None if that fails, in which case an export says why."""
    try:
        _seal_with_children(thread)
    except (Refused, Unverified):
        return None
    return sealer.stored_checkpoint()


def download_bundle(
    request: HttpRequest,
    thread_id: UUID,
    *,
    authenticated: str,
    content: bool,
    shown: str = "",
    kept: Sequence[str] = (),
) -> FileResponse:
    """`shown` is the checkpoint on the user's page, and `kept` are others that they have. It verifies with each."""
    role = AUDITOR if has_role(request, AUDITOR) else METADATA_AUDITOR
    signer = Signer(Actor.of(request.user), role, authenticated)
    with TemporaryDirectory() as folder:  # removed before the open file is sent, so no copy remains
        path = Path(folder) / f"vidima-{thread_id}.zip"
        notes = {Path(folder) / f"{index}{SUFFIX}": note for index, note in enumerate([shown, *kept]) if note}
        for file, note in notes.items():
            file.write_text(note, encoding="utf-8")
        export_bundle(thread_id, path, signer, content=content, kept=list(notes), preferred=shown)
        return FileResponse(path.open("rb"), as_attachment=True, content_type="application/zip")


def export_bundle(
    thread_id: UUID | str,
    out: Path,
    signer: Signer,
    *,
    content: bool = True,
    kept: Sequence[Path] = (),
    preferred: str = "",
) -> None:
    """Seal, write, verify and record the export. `out` is created only if the bundle verifies.

    The bundle has the checkpoint `preferred` if that covers all of it, and otherwise the newest.
    """
    thread = unexpired_thread(thread_id)
    if out.exists() and not out.is_file():
        raise Refused(f"{out} is not an ordinary file.")
    try:
        with atomic_write(out) as draft:
            with within(f"thread {thread.id}"):
                sealed = _seal_with_children(thread)
                with snapshot():
                    if any(unexpired_thread(each.id).erased_at != each.erased_at for each in sealed):
                        raise Refused("This thread was erased a moment ago. Export it again.")
                    leaves = {leaf.chain: leaf for leaf in sealed.values()}
                    note = _checkpoint_for(leaves.values(), preferred, kept)
                    _write_bundle(draft, thread, leaves, signer, note, content=content, kept=kept)
            draft.flush()
            envelope = verify_bundle(Path(draft.name), keyring().trusted, name=f"thread {thread.id}").envelope
            signed = {"key": signer_of(envelope), "manifest": message_digest(payload_of(envelope)).hex()}
            with installation_chain() as chain:
                refuse_retired_keys([envelope])
                kind = CONTENT_EXPORTED if content else AuditKind.METADATA_EXPORTED
                for each in sealed:
                    chain.append(kind, signer.by, {"page": "bundle", "thread": str(each.id), **signed})
    except Unverified as fault:
        raise Refused(f"No bundle was made, because the history does not verify: {fault}.") from fault
    except OSError as error:
        raise Refused(f"Cannot write {out}: {error.strerror}.") from error


def _seal_with_children(top: Thread) -> dict[Thread, Leaf]:
    """A child is sealed after its parent, so its leaf covers every event that its parent's names."""
    threads, leaves = [top], {}
    for thread in threads:
        seal(thread.id)
        leaf = Leaf.objects.filter(chain=thread.id).order_by("seq").last()
        if leaf is None or leaf.seq < thread.seq:
            unexpired_thread(thread.id)
            raise Unverified("its newest events are missing, or are neither sealed nor waiting to be")
        leaves[thread] = leaf
        with unscoped():
            children = list(Thread.objects.filter(parent_id=thread.id))
        if not all(in_scope(child.flow) for child in children):
            raise Refused("It called a flow that now belongs to another team. Exporting it takes a role in both.")
        threads += [child for child in children if child not in leaves]
    return leaves


def _checkpoint_for(leaves: Iterable[Leaf], preferred: str, kept: Sequence[Path]) -> str:
    if preferred:
        trusted = keyring().trusted
        size = verified_checkpoint(preferred, trusted, name="the page's checkpoint").size
        earlier = (read_checkpoint(path, trusted).size for path in checkpoint_files(kept))
        if size >= max([*earlier, *(leaf.index + 1 for leaf in leaves)]):
            return preferred
    return sealer.stored_checkpoint() or ""


def _write_bundle(
    out: IO[bytes],
    thread: Thread,
    leaves: Mapping[UUID, Leaf],
    signer: Signer,
    note: str,
    *,
    content: bool,
    kept: Sequence[Path],
) -> None:
    """Write the thread, and those below it, each up to its leaf. Call inside a snapshot."""
    keys = keyring()
    write = partial(_write_thread, signer=signer, checkpoint=verified_checkpoint(note, keys.trusted), content=content)
    with ZipFile(out, "w") as zip_file:
        bundle = _Bundle(zip_file)
        bundle.add(files.CHECKPOINT, [note.encode()])
        manifest, children = write(bundle, leaves[thread.id], kept=kept)
        lines: list[dict[str, Any]] = []
        for child in children:
            if child not in leaves:
                if not Tombstone.objects.filter(chain=child).exists():
                    raise Unverified(f"its child, thread {child}, is missing")
                lines.append({"chain": str(child), "expired": True})
                continue
            folder = _Bundle(zip_file, files.child_folder(child))
            stated, below = write(folder, leaves[child], kept=())
            lines.append(
                {name: stated[name] for name in ("chain", "seq", "head", "content")} | {"files": folder.listing}
            )
            children += below
        if lines:
            bundle.add(files.CHILDREN, map(files.line_of, lines))
        bundle.put(files.MANIFEST, files.line_of(sign({**manifest, "files": bundle.listing}, keys)))


def _write_thread(
    bundle: "_Bundle", leaf: Leaf, *, signer: Signer, checkpoint: Checkpoint, content: bool, kept: Sequence[Path]
) -> tuple[Statement, list[UUID]]:
    """Returns its manifest, without the list of files, and its children."""
    keys, thread = keyring(), unexpired_thread(leaf.chain)
    earlier = [definition.graph for definition in thread.earlier_definitions.values()]
    history = ThreadHistory(thread.id, keys.trusted, thread.definition.graph, earlier)
    bundle.add(files.FLOW, [files.line_of(history.gates.graph.structure)])
    if earlier:
        bundle.add(files.EARLIER_FLOWS, (files.line_of(graph.structure) for graph in earlier))
    bundle.add(files.EVENTS, _event_lines(leaf, history))
    envelopes = (event.data.get("envelope") for event in _events(leaf))
    bundle.add(files.DECISIONS, map(files.line_of, filter(None, envelopes)))
    bundle.add(files.CONTENT_INDEX, _add_content(bundle, history) if content else [])
    bundle.add(files.PROOFS, [files.line_of(_proofs(leaf, checkpoint, kept, keys.trusted))])

    thread.seq, thread.head = leaf.seq, leaf.head
    manifest = ChainWriter(thread, clock.now()).statement(
        "bundle",
        signer.by,
        role=signer.role,
        authenticated=signer.authenticated,
        format=files.BUNDLE_FORMAT,
        seq=leaf.seq,
        content=content,
    )
    report = _render_report(history, _events(leaf), manifest, checkpoint, keys.key_id, is_child=bool(bundle.folder))
    bundle.add(files.REPORT, (piece.encode(errors="backslashreplace") for piece in report))
    return manifest, [UUID(child) for child in history.links.started]


class _Bundle:
    def __init__(self, zip_file: ZipFile, folder: str = "") -> None:
        self._zip, self.folder = zip_file, folder
        self._date = clock.now().timetuple()[:6]
        self.listing: dict[str, dict[str, Any]] = {}

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        """Add a file, and list it in the manifest."""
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
        entry = ZipInfo(self.folder + name, self._date)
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
    """Add the blobs, and return the lines of their index."""
    index = []
    for blob in blobs.needed_by(history.chain, history.blobs):
        bundle.put(files.content_name(blob.digest), blob.body)
        index.append(files.line_of({"digest": blob.digest, "salt": blob.salt.hex(), "size": len(blob.body)}))
    return index


def _proofs(leaf: Leaf, checkpoint: Checkpoint, kept: Sequence[Path], trusted: Trusted) -> dict[str, Any]:
    consistency = {}
    for path in checkpoint_files(kept):
        earlier = read_checkpoint(path, trusted)
        consistency[earlier.size] = sealer.consistency_proof(earlier, checkpoint, name=str(path))
    return {
        "inclusion": {"index": leaf.index, "hashes": _encoded(sealer.inclusion_proof(leaf.index, checkpoint.size))},
        "consistency": [{"size": size, "hashes": _encoded(proof)} for size, proof in sorted(consistency.items())],
    }


def _encoded(hashes: list[bytes]) -> list[str]:
    return [b64encode(each).decode() for each in hashes]


class Shown(NamedTuple):
    """A blob in the report: its value, or a note in place of it."""

    value: Any = None
    note: str = ""


def _render_report(
    history: ThreadHistory,
    events: Iterable[EventRecord],
    manifest: Statement,
    checkpoint: Checkpoint,
    key_id: str,
    *,
    is_child: bool,
) -> Iterator[str]:
    """Render from events and blobs, never from rows. Streams, so a long thread is not held in memory."""
    jinja = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    jinja.filters.update(marked=_marked, label=label, sentence=sentence, when=_when, usd=usd_text)
    return jinja.get_template("bundle_report.html").generate(
        history=history,
        ledger=history.ledger,
        events=events,
        manifest=manifest,
        checkpoint=checkpoint,
        key_id=key_id,
        is_child=is_child,
        max_depth=MAX_SHOWN_DEPTH,
        references=references,
        shown=partial(_shown, history, blobs.reader(history.chain), included=manifest["content"]),
    )


def _shown(history: ThreadHistory, reader: BlobReader, digest: str, key: str = "", *, included: bool) -> Shown:
    if digest in history.erased:
        return Shown(note="Erased")
    if not included:
        return Shown(note="Left out of this bundle")
    body = reader.read(digest)
    whole = body.decode(errors="replace")
    if key == "error_ref" and (message := error_message(whole)) != whole.strip():
        return Shown(message[:MAX_SHOWN_CHARACTERS], f"The traceback is in {content_name(digest)}")
    if len(whole) > MAX_SHOWN_CHARACTERS:
        return Shown(whole[:MAX_SHOWN_CHARACTERS], f"Cut short here. All of it is in {content_name(digest)}")
    try:
        return Shown(_decoded(body, whole, key))
    except (ValueError, LookupError, TypeError, RecursionError):
        return Shown(whole)  # the report must still show a blob that is malformed


def _decoded(body: bytes, text: str, key: str) -> Any:
    if key in ("input_ref", "inputs_ref"):
        return {name: labelled(value) for verb, name, value in unpack(body) if verb != Verb.CLEAR}
    if key in ("output_ref", "patch_ref"):
        return {name if verb == Verb.SET else f"{name} ({verb})": labelled(value) for verb, name, value in unpack(body)}
    if key == "summary_ref":
        summary = json.loads(text)
        return labelled(summary | {"reason": sentence(summary["reason"])})
    if key in ("ref", "request_ref", "reply_ref", "signals_ref", "edits_ref", "discrepancies_ref"):
        return labelled(json.loads(text))
    return text


def _marked(value: object) -> str:
    return formatting.marked(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _when(moment: datetime | str) -> str:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
