"""One chain in the database: its events against the log, its blobs, and its rows."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from uuid import UUID

from audit.integrity.enrolments import check_enrolments
from audit.integrity.rows import check_rows, check_summary
from audit.integrity.tables import Row, Tables
from audit.integrity.tombstones import check_expired, check_tombstone_kept
from audit.models import Leaf, Tombstone
from audit.verifier.edits import check_edits
from audit.verifier.history import History
from audit.verifier.naming import chain_name, within
from audit.verifier.threads import ThreadHistory
from workflow.definition.graph import Graph
from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Blob, Definition, Event, Installation, Thread, Unsealed
from workflow.rules.chain import INSTALLATION, checked_body
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind
from workflow.signing.keys import Trusted, keyring


class ChainChecks:
    """For use within one snapshot. Without `keys`, it trusts those of the installation."""

    def __init__(self, counts: Counter[str], keys: Trusted | None = None) -> None:
        self.counts, self._keys = counts, keys
        self._graphs: dict[str, Graph] = {}

    @cached_property
    def trusted(self) -> Trusted:
        """Read once the snapshot has begun, so that no key in it is too new."""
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
                        check_expired(tables, self.trusted)
                        self.counts["expired"] += 1
                    if left_over := tables.left_over():
                        raise Unverified(f"{left_over[0]} has a row of it that should not be there")

    def _installation(self, tables: Tables) -> None:
        history = History(INSTALLATION, self.trusted)
        tip = Installation.objects.filter(id=INSTALLATION).values("seq", "head").first()
        for event in self._events(history, dict(tip or {"seq": 0, "head": ""}), tables):
            if event.kind == Kind.THREAD_EXPIRED:
                check_tombstone_kept(event)
        history.check_content(digest for digest, _ in self._blobs(tables))

    def _thread(self, thread: Row, tables: Tables) -> None:
        if tables.has(Tombstone):
            raise Unverified("it has a tombstone, though it has not expired")
        history = ThreadHistory(tables.chain, self.trusted, self._graph(thread["definition_id"]))
        if not sum(1 for _ in self._events(history, thread, tables)):
            raise Unverified("it has no events")
        check_enrolments(history.gates)
        running = check_rows(thread, history, tables)
        history.check_content(self._content(thread, history.ledger.summary_ref, tables), not_yet_named=running)
        check_edits(history, partial(content.read, tables.chain))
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
        if max(sealed, marked) < history.seq:
            raise Unverified(f"event {max(sealed, marked) + 1} is neither sealed nor waiting to be")
        self.counts.update(events=history.seq, unsealed=history.seq - sealed, signatures=history.signatures)

    def _content(self, thread: Row, summary_ref: str | None, tables: Tables) -> Iterator[str]:
        for digest, body in self._blobs(tables):
            yield digest
            if digest == summary_ref:
                check_summary(thread, body)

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
