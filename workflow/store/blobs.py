"""Reading blobs. Every read checks the digest."""

from collections.abc import Iterable
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic_core import from_json

from workflow.errors import Unverified
from workflow.machine.chain import checked_body
from workflow.models import Blob
from workflow.store.sql import select

_DIGESTS_PER_QUERY = 900


def read_many(chain: UUID, digests: Iterable[str | None]) -> dict[str, bytes]:
    """Leaves out what is missing, as erased content is. Raises `Unverified` for what was altered."""
    wanted = iter(set(filter(None, digests)))
    found: dict[str, bytes] = {}
    while some := list(islice(wanted, _DIGESTS_PER_QUERY)):
        for row in select(Blob, f"chain = %s AND digest IN ({', '.join(['%s'] * len(some))})", chain, *some):
            found[row["digest"]] = checked_body(row["digest"], _bytes(row["salt"]), _bytes(row["body"]))
    return found


def read_all(chain: UUID, digests: Iterable[str]) -> dict[str, bytes]:
    wanted = set(digests)
    found = read_many(chain, wanted)
    if missing := wanted - found.keys():
        raise Unverified(f"blob {min(missing)[:12]} is missing")
    return found


def read(chain: UUID, digest: str) -> bytes:
    return read_all(chain, [digest])[digest]


def read_text(chain: UUID, digest: str) -> str:
    return read(chain, digest).decode()


def read_json(chain: UUID, digest: str) -> Any:
    return from_json(read(chain, digest))


def _bytes(stored: bytes | memoryview | str) -> bytes:
    # SQLite lets an UPDATE leave text in a binary column.
    return stored.encode() if isinstance(stored, str) else bytes(stored)
