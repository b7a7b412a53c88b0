"""Appending to a hash chain, and the blobs that its events commit to."""

from datetime import datetime
from typing import Any, Protocol
from uuid import UUID

from msgspec import Struct

from workflow.machine.blobs import BlobRecord, new_blob
from workflow.machine.enums import Actor
from workflow.signing.canonical import canonical_metadata, canonical_record, sha256, timestamp
from workflow.signing.envelopes import Statement

INSTALLATION = UUID(int=0)
EVENT_FORMAT = 1


class EventRecord(Struct, kw_only=True, frozen=True):
    chain: UUID
    seq: int
    kind: str
    at: datetime
    actor: str
    actor_name: str
    data: dict[str, Any]
    hash: str


class Head(Protocol):
    id: UUID
    seq: int
    head: str


def event_hash(
    *, chain: UUID, seq: int, kind: str, at: datetime, actor: str, actor_name: str, data: Any, previous: str
) -> str:
    return sha256(canonical_metadata(_link(str(chain), seq, kind, at, Actor(actor, actor_name), data, previous)))


def _link(chain: UUID | str, seq: int, kind: str, at: datetime, by: Actor, data: Any, previous: str) -> dict[str, Any]:
    return {
        "format": EVENT_FORMAT,
        "chain": chain,
        "seq": seq,
        "previous": previous,
        "at": timestamp(at),
        "kind": kind,
        "actor": by.id,
        "actor_name": by.name,
        "data": data,
    }


class ChainWriter(Struct):
    """The events and blobs that one transaction adds to a chain."""

    tip: Head
    now: datetime
    events: list[EventRecord] = []
    blobs: list[BlobRecord] = []

    def append(self, kind: str, by: Actor, data: dict[str, Any]) -> EventRecord:
        tip, seq = self.tip, self.tip.seq + 1
        hash = sha256(canonical_record(_link(tip.id, seq, kind, self.now, by, data, tip.head)))
        event = EventRecord(
            chain=tip.id, seq=seq, kind=kind, at=self.now, actor=by.id, actor_name=by.name, data=data, hash=hash
        )
        tip.seq, tip.head = seq, hash
        self.events.append(event)
        return event

    def put_blob(self, content: bytes | str) -> str:
        """Store content as a blob and return its digest."""
        body = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        self.blobs.append(new_blob(self.tip.id, body))
        return self.blobs[-1].digest

    def statement(self, type: str, by: Actor, *, role: str, authenticated: str, **claims: Any) -> Statement:
        """The statement that `by` signs. It includes the chain's head, so it is valid at one position of one chain."""
        return {
            "type": type,
            "chain": str(self.tip.id),
            "head": self.tip.head,
            "at": timestamp(self.now),
            "actor": by.id,
            "actor_name": by.name,
            "role": role,
            "authenticated": authenticated,
            **claims,
        }
