"""Reads the searchable text of many threads at once: inputs, what steps returned, comments, reasons and errors."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection
from django.utils.encoding import force_bytes
from pydantic_core import from_json

from workflow.definition.stored_json import tag_of
from workflow.errors import Unverified, cause_of
from workflow.machine.blobs import PartKind, checked_body, content_parts
from workflow.machine.patches import unpack
from workflow.store.routines import sql_file

logger = logging.getLogger("vidima.audit")

_PATCHES = ("input_ref", "output_ref", "patch_ref")
_TEXTS = ("comment_ref", "reason_ref", "because_ref", "error_ref")
_ENCODED_BYTES = re.compile(r"[A-Za-z0-9+/_-]{256,}={0,2}")
_SMALL_BYTES = 8192  # a larger blob is fetched alone
_ROWS_PER_QUERY = 300
_EVENTS, _BLOBS = (sql_file("audit", name) for name in ("search_events", "search_blobs"))


class Span(NamedTuple):
    """The events of a thread that come after the one with seq `after`, up to `last`."""

    thread_id: UUID
    after: int
    last: int


def select(sql: str, rows: Sequence[Sequence[Any]], *first: int) -> Iterator[tuple[Any, ...]]:
    """Run a query whose `{rows}` is a list of values, and whose first column is a thread's id."""
    for start in range(0, len(rows), _ROWS_PER_QUERY):
        some = rows[start : start + _ROWS_PER_QUERY]
        row = f"(%s{'::uuid' * (connection.vendor == 'postgresql')}{', %s' * (len(some[0]) - 1)})"
        values = [value.hex if isinstance(value, UUID) else value for each in some for value in each]
        with connection.cursor() as cursor:
            cursor.execute(sql.format(rows=", ".join([row] * len(some))), [*first, *values])
            found = cursor.fetchall()
        yield from ((id if isinstance(id, UUID) else UUID(id), *rest) for id, *rest in found)


class Content:
    """The text that some spans of events name. Blobs over `max_bytes` are left out."""

    def __init__(self, spans: Sequence[Span], *, max_bytes: int = 2**31 - 1) -> None:
        self._max_bytes = max_bytes
        self._is_patch: defaultdict[UUID, dict[str, bool]] = defaultdict(dict)  # by thread and digest
        for thread_id, text in select(_EVENTS, spans):
            data = from_json(text)
            self._is_patch[thread_id] |= {data[key]: key in _PATCHES for key in (*_PATCHES, *_TEXTS) if data.get(key)}
        named = [(thread_id, digest) for thread_id, digests in self._is_patch.items() for digest in digests]
        self._small = {(id, digest): rest for id, digest, *rest in select(_BLOBS, named, _SMALL_BYTES)}

    def texts_of(self, thread_id: UUID) -> Iterator[str]:
        seen: set[str] = set()
        for digest, is_patch in self._is_patch[thread_id].items():
            try:
                yield from self._texts(thread_id, digest, seen) if is_patch else [self._text(thread_id, digest)]
            except (Unverified, ValueError, LookupError, TypeError) as error:  # one damaged thread must not stop all
                logger.warning("Some content of thread %s cannot be searched (%s).", thread_id, cause_of(error))

    def _texts(self, thread_id: UUID, digest: str, seen: set[str]) -> Iterator[str]:
        shared: dict[str, None] = {}
        if patch := self._without_long_strings(thread_id, digest, shared):
            yield from _leaves([change.value for change in unpack(patch)])
        for each in shared:
            if each not in seen:
                seen.add(each)
                yield from _leaves(self._text(thread_id, each))

    def _without_long_strings(self, thread_id: UUID, digest: str, shared: dict[str, None]) -> bytes:
        """Notes each long text in `shared`. Files are never read."""
        pieces = []
        for part in content_parts(self._body(thread_id, digest)):
            if isinstance(part, bytes):
                pieces.append(part)
            elif part.kind != PartKind.CONTENT:
                pieces.append(b'""')
                shared |= {part.digest: None} if part.kind == PartKind.TEXT else {}
            elif nested := self._without_long_strings(thread_id, part.digest, shared):
                pieces.append(nested)
            else:
                return b""
        return b"".join(pieces)

    def _text(self, thread_id: UUID, digest: str) -> str:
        return self._body(thread_id, digest).decode(errors="replace")

    def _body(self, thread_id: UUID, digest: str) -> bytes:
        """Empty if it is too large, or was erased meanwhile."""
        salt, body = self._small.get((thread_id, digest), (None, None))
        if body is None:
            rows = select(_BLOBS, [(thread_id, digest)], self._max_bytes)
            salt, body = next((row[2:] for row in rows), (None, None))
        return b"" if body is None else checked_body(digest, force_bytes(salt), force_bytes(body))


def _leaves(value: Any) -> Iterator[str]:
    if tag_of(value):
        yield from _leaves(value["value"])
    elif isinstance(value, dict) and "media_type" in value and value.keys() & {"base64", "sha256"}:  # an attachment
        yield from _leaves(value.get("name"))
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member)
            yield key  # it may be a customer's address or number
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool) and not _ENCODED_BYTES.fullmatch(text := str(value)):
        yield text
