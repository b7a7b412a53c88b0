"""The files of an evidence bundle, as docs/bundle-format.md specifies them."""

import json
from datetime import datetime
from uuid import UUID

from workflow.rules.chain import EVENT_FORMAT
from workflow.rules.records import EventRecord
from workflow.signing.canonical import canonical_metadata, timestamp

BUNDLE_FORMAT = 1

MANIFEST = "manifest.json"
FLOW = "flow.json"
EVENTS = "events.jsonl"
DECISIONS = "decisions.jsonl"
CONTENT_INDEX = "content.jsonl"
CHECKPOINT = "checkpoint.txt"
PROOFS = "proofs.json"
REPORT = "report.html"
LISTED = (FLOW, EVENTS, DECISIONS, CONTENT_INDEX, CHECKPOINT, PROOFS, REPORT)


def content_name(digest: str) -> str:
    return f"content/{digest}"


def unlisted_export(thread: str, actor: str, *, content: bool) -> bytes:
    """Stands in a retired key's list for a manifest whose digest is not on record, as release 0.1 left them."""
    return canonical_metadata({"type": "export", "chain": thread, "actor": actor, "content": content})


def line_of(value: object) -> bytes:
    return canonical_metadata(value) + b"\n"


def event_line(event: EventRecord, previous: str) -> bytes:
    """What is hashed, with the hash beside it."""
    fields = {name: getattr(event, name) for name in ("seq", "kind", "actor", "actor_name", "data", "hash")}
    return line_of(
        {**fields, "format": EVENT_FORMAT, "chain": str(event.chain), "at": timestamp(event.at), "previous": previous}
    )


def event_from(line: bytes) -> EventRecord:
    fields = json.loads(line)
    del fields["format"], fields["previous"]
    return EventRecord(**{**fields, "chain": UUID(fields["chain"]), "at": datetime.fromisoformat(fields["at"])})
