"""Verifies the database: the sealed log, then each chain's events, blobs and rows.

Threads are checked in small snapshots, so the installation can keep running.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from uuid import UUID

from django.db.models import Exists, OuterRef

from audit.index.check import check_index
from audit.integrity.fits import check_fits
from audit.integrity.rows import Row, Tables, check_rows, check_summary
from audit.log import merkle, sealer
from audit.log.checkpoints import checkpoint_files, read_checkpoint, verified_checkpoint
from audit.log.sealer import checkpoint_folder
from audit.models import Leaf, Tombstone, Verification
from audit.search.index import check_erased_are_gone
from audit.verifier.history import Gates, History, ThreadHistory, chain_name, check_edits, within
from audit.verifier.links import check_start
from review.models import Alarm, Decision, ReviewRequest, UnknownOutcome
from workflow.caching import cached_property
from workflow.definition.graph import Graph
from workflow.errors import Refused, Unverified
from workflow.machine.blobs import MARKER, checked_body
from workflow.machine.chain import INSTALLATION, EventRecord
from workflow.machine.enums import Actor, Kind, Phase, one_line
from workflow.models import Blob, Branch, Definition, Event, Installation, StoredFile, Thread, Unsealed
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.keys import Trusted, keyring
from workflow.signing.passkeys import ENROLLED, PASSKEY, Assertion
from workflow.store import blobs, clock
from workflow.store.queries import events_at
from workflow.store.transaction import snapshot

LEAVES_PER_QUERY = 2_000
THREADS_PER_SNAPSHOT = 200
COUNT_LABELS = {
    "threads": "Threads",
    "events": "Events",
    "unsealed": "Events not sealed yet",
    "signatures": "Signatures",
    "blobs": "Blobs",
    "erased": "Erased threads",
    "expired": "Expired threads",
    "leaves": "Leaves of the log",
    "checkpoints": "Checkpoints kept elsewhere",
}


def verify_now(by: Actor, *, kept: Sequence[Path] = (), keys: Trusted | None = None) -> Verification:
    """Run a verification. The caller saves the result."""
    now = clock.now()
    return _run(Verification(by_name=str(by), asked_at=now, started_at=now), kept, keys)


def request_verification(by: Actor) -> None:
    if not Verification.objects.filter(started_at=None).exists():
        Verification.objects.create(by_name=str(by), asked_at=clock.now())


def run_requested_verification() -> None:
    waiting = Verification.objects.filter(started_at=None)
    asked = waiting.first()
    # Of several sweepers, the one whose update takes effect does the work.
    if asked and waiting.filter(id=asked.id).update(started_at=clock.now()):
        asked.refresh_from_db()
        try:
            _run(asked, (), None)
        except Refused as refusal:
            asked.fault = f"it could not be run: {refusal}"
            asked.finished_at = clock.now()
        asked.save()


def _run(verification: Verification, kept: Sequence[Path], keys: Trusted | None) -> Verification:
    if not kept and (folder := checkpoint_folder()) and folder.is_dir():
        kept = [folder]
    try:
        verification.counts = dict(verify_database(kept=kept, keys=keys))
        check_index()
        check_erased_are_gone()
    except Unverified as fault:
        verification.fault = one_line(str(fault), 1_000)
    verification.finished_at = clock.now()
    return verification


def labelled_counts(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return [(label, counts.get(name, 0)) for name, label in COUNT_LABELS.items()]


def verify_database(*, kept: Iterable[Path] = (), keys: Trusted | None = None) -> Counter[str]:
    """Return counts of what was checked. Raises `Unverified` with the first problem."""
    counts: Counter[str] = Counter()
    _check_log(kept, counts, keys)
    bounds: dict[str, UUID] = {}
    while True:
        later = Thread.objects.filter(**{f"id__{way}": to for way, to in bounds.items()}).order_by("id")
        end = list(later.values_list("id", flat=True)[THREADS_PER_SNAPSHOT - 1 : THREADS_PER_SNAPSHOT])
        with snapshot():
            ChainChecks(counts, keys).check(**bounds, **({"lte": end[0]} if end else {}))
        if not end:
            break
        bounds = {"gt": end[0]}
    _check_orphans()
    return counts


def verify_thread(thread_id: UUID) -> None:
    """Verify one thread against its leaves. Does not verify the log itself."""
    with snapshot():
        ChainChecks(Counter()).check(exact=thread_id)


def _check_source(forked: Statement | None) -> None:
    """A fork cites the head of its source, which must have that event unless it has expired."""
    if forked and not Tombstone.objects.filter(chain=forked["source"]).exists():
        cited = Event.objects.filter(chain=forked["source"], seq=forked["source_seq"], hash=forked["source_head"])
        if not cited.exists():
            raise Unverified(f"its source, thread {forked['source']}, lacks the event that it was forked at")


def _check_orphans() -> None:
    """Find rows that belong to no chain, which the checks by chain would miss."""
    if orphan := Decision.objects.exclude(Exists(ReviewRequest.objects.filter(id=OuterRef("request_id")))).first():
        raise Unverified(f"decision {orphan.pk} belongs to no request")
    if alarm := Alarm.objects.exclude(Exists(UnknownOutcome.objects.filter(id=OuterRef("doubt_id")))).first():
        raise Unverified(f"alarm {alarm.pk} belongs to no reconciliation")
    if Installation.objects.filter(seq__gt=0).exclude(Exists(Event.objects.filter(chain=INSTALLATION))).exists():
        raise Unverified("the installation's chain: its events are missing")


def _check_log(kept: Iterable[Path], counts: Counter[str], keys: Trusted | None) -> None:
    with snapshot():
        note = sealer.stored_checkpoint()
        last = Leaf.objects.order_by("index").values_list("index", flat=True).last()
    if note is not None:
        checkpoint = verified_checkpoint(note, keys or keyring().trusted)
        if (last is not None and last >= checkpoint.size) or Leaf.objects.filter(index__lt=0).exists():
            raise Unverified(f"the log has a leaf outside the {checkpoint.size:,} that its checkpoint signs")
        with within("the log"):
            if _rebuilt_root(checkpoint.size) != checkpoint.root:
                raise Unverified("its leaves do not add up to the root that its checkpoint signs")
        counts["leaves"] = checkpoint.size
    elif last is not None:
        raise Unverified("the log's checkpoint is missing")

    for path in checkpoint_files(kept):
        _check_kept(path, keys or keyring().trusted)
        counts["checkpoints"] += 1


def _rebuilt_root(size: int) -> bytes:
    frontier = merkle.Frontier()
    for start in range(0, size, LEAVES_PER_QUERY):
        leaves = Leaf.objects.filter(index__gte=start, index__lt=min(start + LEAVES_PER_QUERY, size)).order_by("index")
        for index, chain, seq, head, subtrees in leaves.values_list("index", "chain", "seq", "head", "subtrees"):
            if index != frontier.size:
                break
            if frontier.append(merkle.leaf_data(chain, seq, head)) != subtrees:
                raise Unverified(f"leaf {index}, or the one before it, was changed")
        if frontier.size < min(start + LEAVES_PER_QUERY, size):
            raise Unverified(f"leaf {frontier.size} is missing")
    return frontier.root


def _check_kept(path: Path, trusted: Trusted) -> None:
    # Read the file first: a checkpoint published just now may be newer than the log as read earlier.
    kept = read_checkpoint(path, trusted)
    note = sealer.stored_checkpoint()
    if note is None:
        raise Unverified(f"the log was rolled back: it is empty, and had {kept.size:,} leaves in {path}")
    sealer.consistency_proof(kept, verified_checkpoint(note, trusted), name=str(path))


class ChainChecks:
    """Checks chains within one snapshot. Without `keys`, it trusts the installation's keys."""

    def __init__(self, counts: Counter[str], keys: Trusted | None = None) -> None:
        self.counts, self._keys = counts, keys
        self._graphs: dict[str, Graph] = {}

    @cached_property
    def trusted(self) -> Trusted:
        """Read after the snapshot begins, so that it includes every key that signed something in the snapshot."""
        return self._keys or keyring().trusted

    def check(self, **bounds: UUID) -> None:
        with Tables.opened(**bounds) as tables:
            for chain in tables.chains():
                with within(chain_name(chain)):
                    if chain == INSTALLATION:
                        self._installation(tables)
                    elif thread := list(tables.take(Thread)):
                        self._thread(thread[0], tables)
                    else:
                        _check_expired(tables, self.trusted)
                        self.counts["expired"] += 1
                    if left_over := tables.left_over():
                        raise Unverified(f"{left_over[0]} has a row of it that should not be there")

    def _installation(self, tables: Tables) -> None:
        history = History(INSTALLATION, self.trusted)
        tip = Installation.objects.filter(id=INSTALLATION).values("seq", "head").first()
        for event in self._events(history, dict(tip or {"seq": 0, "head": ""}), tables):
            if event.kind == Kind.THREAD_EXPIRED:
                _check_tombstone_exists(event)
        history.check_content(self._blobs(tables))

    def _thread(self, thread: Row, tables: Tables) -> None:
        if tables.has(Tombstone):
            raise Unverified("it has a tombstone, though it has not expired")
        earlier = [self._graph(move["from_fingerprint"]) for move in thread["moves"] or ()]
        history = ThreadHistory(tables.chain, self.trusted, self._graph(thread["definition_id"]), earlier)
        if not sum(1 for _ in self._events(history, thread, tables)):
            raise Unverified("it has no events")
        _check_enrolments(history.gates)
        _check_links(history)
        _check_source(history.ledger.forked)
        running = check_rows(thread, history, tables)
        history.check_content(self._content(thread, history.ledger.summary_ref, tables), not_yet_named=running)
        if {row["sha256"]: row["digest"] for row in tables.take(StoredFile)} != history.files:
            raise Unverified(f"its rows of {StoredFile._meta.db_table} are not the files that its content has")
        check_edits(history, partial(blobs.read, tables.chain))
        check_fits(history)
        self.counts.update(threads=1, erased=int(history.ledger.erasure is not None))

    def _events(self, history: History, tip: Row, tables: Tables) -> Iterator[EventRecord]:
        leaves = tables.take(Leaf)
        sealed = 0
        leaf = next(leaves, None)
        for row in tables.take(Event):
            history.add(event := EventRecord(**row))
            while leaf and leaf["seq"] == event.seq:
                if leaf["head"] != event.hash:
                    raise Unverified(f"events {sealed + 1} to {event.seq} are not those sealed in leaf {leaf['index']}")
                sealed = event.seq
                leaf = next(leaves, None)
            yield event

        marked = max((mark["seq"] for mark in tables.take(Unsealed)), default=0)
        if leaf:
            raise Unverified(f"event {history.seq + 1} is missing, though leaf {leaf['index']} of the log seals it")
        if max(marked, tip["seq"]) > history.seq:
            raise Unverified(f"event {history.seq + 1} is missing from the end")
        if (tip["seq"], tip["head"]) != (history.seq, history.head):
            raise Unverified(f"its newest event, {history.seq}, is not the `seq` and `head` that its row names")
        if max(sealed, marked) < history.seq and not _is_running(tables):
            raise Unverified(f"event {max(sealed, marked) + 1} is neither sealed nor waiting to be")
        self.counts.update(events=history.seq, unsealed=history.seq - sealed, signatures=history.signatures)

    def _content(self, thread: Row, summary_ref: str | None, tables: Tables) -> Iterator[tuple[str, bytes]]:
        for digest, body in self._blobs(tables):
            yield digest, body
            if digest == summary_ref and not thread["erased_at"]:  # after erasure, the blob itself is the fault
                check_summary(thread, blobs.read(tables.chain, digest) if body.startswith(MARKER) else body)

    def _blobs(self, tables: Tables) -> Iterator[tuple[str, bytes]]:
        for blob in tables.take(Blob):
            # SQLite lets an UPDATE leave text in a binary column.
            salt, body = (part.encode() if isinstance(part, str) else part for part in (blob["salt"], blob["body"]))
            self.counts["blobs"] += 1
            yield blob["digest"], checked_body(blob["digest"], salt, body)

    def _graph(self, fingerprint: str) -> Graph:
        if fingerprint not in self._graphs:
            with within("the definition of its flow"):
                definition = Definition.objects.filter(fingerprint=fingerprint).first()
                if definition is None:
                    raise Unverified("it is missing")
                graph = self._graphs[fingerprint] = definition.graph
                if (graph.fingerprint, graph.name, graph.version) != (fingerprint, definition.flow, definition.version):
                    raise Unverified("it does not match its fingerprint")
        return self._graphs[fingerprint]


def _check_links(history: ThreadHistory) -> None:
    """A parent or a child may be missing only if it has expired. Its own check verifies its tombstone."""
    for child in history.links.started:
        events = {event.seq: event for event in events_at(UUID(child), history.links.seqs_in(child))}
        if events or not Tombstone.objects.filter(chain=child).exists():
            history.links.check_child(child, events)
    if link := history.ledger.started.data.get("parent"):
        if call := events_at(UUID(link["thread"]), [link["seq"]]):
            check_start(call[0], history.ledger.started)
        elif not Tombstone.objects.filter(chain=link["thread"]).exists():
            raise Unverified(f"its parent, thread {link['thread']}, has no event that started it")


def _check_enrolments(gates: Gates) -> None:
    """A passkey that signed a decision must be one that was enrolled for whoever decided."""
    for event, statement in (answer for opening in gates.openings.values() for answer in opening.answers):
        if statement and PASSKEY in statement:
            assertion = Assertion.model_validate(statement[PASSKEY])
            if not was_enrolled(assertion, event.actor):
                raise Unverified(f"event {event.seq} is signed with a passkey that was not enrolled for its actor")


def was_enrolled(assertion: Assertion, actor_id: str) -> bool:
    enrolment = Event.objects.filter(chain=INSTALLATION, seq=assertion.enrolled, kind=ENROLLED).first()
    return enrolment is not None and (enrolment.data["account"], enrolment.data["key"]) == (actor_id, assertion.key)


def _is_running(tables: Tables) -> bool:
    """The sealer finds such a thread without a mark."""
    return tables.has(Branch) and Branch.objects.filter(thread_id=tables.chain, phase=Phase.RUNNING).exists()


def _check_expired(tables: Tables, trusted: Trusted) -> None:
    seqs = [tombstone["seq"] for tombstone in tables.take(Tombstone)]
    if not seqs:
        raise Unverified(f"it was deleted with no tombstone, or never started: it has rows in {tables.left_over()[0]}")
    event = Event.objects.filter(chain=INSTALLATION, seq=seqs[0], kind=Kind.THREAD_EXPIRED).first()
    statement = verified_statement(event.data["envelope"], trusted) if event else {}
    if statement.get("thread") != str(tables.chain):
        raise Unverified("its tombstone points to no signed expiry of it")
    last = [(leaf["seq"], leaf["head"]) for leaf in deque(tables.take(Leaf), maxlen=1)]
    if last != [(statement["thread_seq"], statement["thread_head"])]:
        raise Unverified("its tombstone does not match its last leaf in the log")


def _check_tombstone_exists(expiry: EventRecord) -> None:
    if not Tombstone.objects.filter(chain=expiry.data["thread"], seq=expiry.seq).exists():
        raise Unverified(f"the tombstone of thread {expiry.data['thread']}, from event {expiry.seq}, is missing")
