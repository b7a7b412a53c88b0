"""Walking one chain: its links, its signatures, and the content that it commits to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from uuid import UUID

from audit.verifier.naming import within
from audit.verifier.references import references
from audit.verifier.statements import statement_in
from workflow.errors import Unverified
from workflow.rules.chain import event_hash
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind
from workflow.signing.envelopes import Statement
from workflow.signing.keys import Trusted


@dataclass
class History:
    """Takes a chain's events in order, and keeps none of them."""

    chain: UUID
    trusted: Trusted
    seq: int = 0
    head: str = ""
    signatures: int = 0
    blobs: dict[str, int] = field(default_factory=dict)  # digest to the first event that names it
    erased: set[str] = field(default_factory=set)

    def add(self, event: EventRecord) -> None:
        if event.seq != self.seq + 1:
            raise Unverified(f"event {self.seq + 1} is missing, and event {event.seq} stands in its place")
        with within(f"event {event.seq} ({event.kind})"):
            if event.hash != self._hash_of(event):
                raise Unverified("it does not match its hash, so it or its place in the chain was changed")
            statement = statement_in(event, self.head, self.trusted)
            if event.kind == Kind.THREAD_ERASED:
                self.erased.update(self.blobs)
                self.blobs.clear()
            for _, digest in references([event.data, statement]):
                if digest not in self.erased:
                    self.blobs.setdefault(digest, event.seq)
            self.follow(event, statement)
        self.seq, self.head = event.seq, event.hash
        self.signatures += statement is not None

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        """Check what a sound event means."""

    def check_content(self, present: Iterable[str], *, not_yet_named: Iterable[str] = ()) -> None:
        """Once every event is added: the blobs present must be those that are named and not erased."""
        missing = dict.fromkeys(not_yet_named, 0) | self.blobs
        for digest in present:
            if missing.pop(digest, None) is None:
                why = "was erased, and is back" if digest in self.erased else "is named by no event"
                raise Unverified(f"blob {digest[:12]} {why}")
        for digest, seq in missing.items():
            owner = f"event {seq}" if seq else "a running call"
            raise Unverified(f"blob {digest[:12]}, of {owner}, is missing, and no signed erasure covers it")

    def _hash_of(self, event: EventRecord) -> str:
        return event_hash(
            chain=self.chain,
            seq=event.seq,
            kind=event.kind,
            at=event.at,
            actor=event.actor,
            actor_name=event.actor_name,
            data=event.data,
            previous=self.head,
        )
