"""Reading and deleting stored content. A read checks every digest, and joins a blob's parts.

`workflow.machine.blobs` defines the stored form. New blobs are written with the commit that names them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import BinaryField, Count, Sum
from django.db.models.functions import Length, Substr
from django.utils.encoding import force_bytes
from pydantic_core import from_json

from workflow.errors import Unverified
from workflow.machine.blobs import MARKER, BlobReader, BlobRecord, checked_body, content_parts, shared_by
from workflow.machine.files import read_listing
from workflow.models import Blob, StoredFile
from workflow.store.sql import placeholders, query, table
from workflow.text import count_of

_DIGESTS_PER_QUERY = 900
_BLOBS_PER_FETCH = 16  # each may be megabytes


def reader(chain: UUID) -> BlobReader:
    """For many reads of one thread. It keeps the shared blobs that it has read."""
    return BlobReader(partial(_bodies, chain))


def read_many(chain: UUID, digests: Iterable[str | None]) -> dict[str, bytes]:
    """Leaves out what is missing, as erased content is. Raises `Unverified` for what was altered."""
    return reader(chain).read_many(set(filter(None, digests)))


def read_all(chain: UUID, digests: Iterable[str], *, fetched: BlobRecord | None = None) -> dict[str, bytes]:
    """`fetched` is a row that the caller already has. It is checked like any other."""

    def fetch(some: Collection[str]) -> dict[str, bytes]:
        if fetched is None or fetched.digest not in some:
            return _bodies(chain, some)
        body = checked_body(fetched.digest, fetched.salt, fetched.body)
        return _bodies(chain, {*some} - {fetched.digest}) | {fetched.digest: body}

    wanted = set(digests)
    found = BlobReader(fetch).read_many(wanted)
    if missing := wanted - found.keys():
        raise Unverified(f"blob {min(missing)[:12]} is missing")
    return found


def read(chain: UUID, digest: str) -> bytes:
    return reader(chain).read(digest)


def read_text(chain: UUID, digest: str) -> str:
    return read(chain, digest).decode()


def read_json(chain: UUID, digest: str) -> Any:
    return from_json(read(chain, digest))


def read_starts(digests: Mapping[UUID, str], length: int) -> dict[UUID, bytes]:
    """The first bytes of one input of each thread, with its files as empty strings. They are not verified."""
    rows = Blob.objects.filter(chain__in=digests, digest__in=digests.values())
    starts = rows.values_list("chain", Substr("body", 1, length, output_field=BinaryField()))
    return {chain: _without_references(force_bytes(start)) for chain, start in starts}


def stored_body(chain: UUID, digest: str) -> bytes:
    """Checked, with its parts not joined."""
    if (body := _bodies(chain, [digest]).get(digest)) is None:
        raise Unverified(f"blob {digest[:12]} is missing")
    return body


def stored_bodies(chain: UUID) -> dict[str, bytes]:
    """The same for every blob of a chain, but for the pieces of files."""
    listings = _bodies(chain, StoredFile.objects.filter(chain=chain).values_list("digest", flat=True))
    pieces = {digest for listing in listings.values() for digest in read_listing(listing)[1]}
    kept = [blob for blob in _records(chain) if blob.digest not in pieces]
    return {blob.digest: checked_body(blob.digest, blob.salt, blob.body) for blob in kept}


def needed_by(chain: UUID, named: Collection[str]) -> Iterator[BlobRecord]:
    """The named blobs and those that they refer to, as stored and unchecked, in the order of their digests."""
    rows = Blob.objects.filter(chain=chain).alias(start=Substr("body", 1, len(MARKER), output_field=BinaryField()))
    lists = {digest: force_bytes(body) for digest, body in rows.filter(start=MARKER).values_list("digest", "body")}
    needed = {*named, *(digest for digest, _ in shared_by(named, lists))}
    return (blob for blob in _records(chain) if blob.digest in needed)


def record_of(chain: UUID, digest: str, salt: Any, body: Any) -> BlobRecord:
    """From a row's values, unchecked."""
    return BlobRecord(chain=chain, digest=digest, salt=force_bytes(salt), body=force_bytes(body))


def salt_of(chain: UUID, digest: str) -> bytes | None:
    return next((force_bytes(salt) for (salt,) in _rows("salt", chain, [digest])), None)


def among(chain: UUID, digests: Iterable[str]) -> set[str]:
    """Those of the digests that are stored."""
    return {digest for (digest,) in _rows("digest", chain, digests)}


class ContentSize(NamedTuple):
    blobs: int
    size: int  # in bytes

    def __str__(self) -> str:
        return f"{count_of(self.blobs, 'piece')} of content ({self.size:,} bytes)"


def content_of(chain: UUID) -> ContentSize:
    rows = Blob.objects.filter(chain=chain)
    return ContentSize(**rows.aggregate(blobs=Count("digest"), size=Sum(Length("body"), default=0)))


def delete_all(chain: UUID) -> None:
    Blob.objects.filter(chain=chain).delete()
    StoredFile.objects.filter(chain=chain).delete()


def _bodies(chain: UUID, digests: Iterable[str]) -> dict[str, bytes]:
    # SQLite lets an UPDATE leave text in a binary column, hence `force_bytes`.
    rows = _rows("digest, salt, body", chain, digests)
    return {digest: checked_body(digest, force_bytes(salt), force_bytes(body)) for digest, salt, body in rows}


def _rows(columns: str, chain: UUID, digests: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    wanted = iter(digests)
    while some := list(islice(wanted, _DIGESTS_PER_QUERY)):
        where = f"chain = %s AND digest IN ({placeholders(some)})"
        yield from query(f"SELECT {columns} FROM {table(Blob).name} WHERE {where}", chain, *some)


def _records(chain: UUID) -> Iterator[BlobRecord]:
    rows = Blob.objects.filter(chain=chain).order_by("digest").values_list("digest", "salt", "body")
    for digest, salt, body in rows.iterator(_BLOBS_PER_FETCH):
        yield record_of(chain, digest, salt, body)


def _without_references(start: bytes) -> bytes:
    try:
        return b"".join(part if isinstance(part, bytes) else b'""' for part in content_parts(start, cut_short=True))
    except Unverified:
        return b""  # the thread's own page says what is wrong with its content
