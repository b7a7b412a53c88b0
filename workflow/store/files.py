"""Writing and reading the files of threads, a piece at a time. `workflow.machine.files` defines their stored form."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from uuid import UUID

from django.db import connection
from django.db.models import QuerySet

from workflow.definition.attachments import Content
from workflow.errors import Unverified
from workflow.machine.files import NewFile, read_listing
from workflow.models import Blob, StoredFile
from workflow.store import blobs
from workflow.store.pool import pool
from workflow.store.sql import query, table

_COPIES_TRIED = 5

Lookup = Callable[[], Content | None]
# A worker sets this around a job, so that reading a file outlasts a database outage as its other reads do.
retrying: ContextVar[Callable[[Lookup], Content | None]] = ContextVar("retrying", default=lambda lookup: lookup())


def write(chain: UUID, files: Iterable[NewFile]) -> None:
    """Call in the transaction of the commit that refers to them."""
    # Not through Django's cursor. It quotes each piece into its statement, and psycopg keeps the last 100 statements.
    insert = f"INSERT INTO {table(Blob).name} (chain, digest, salt, body) VALUES (%s, %s, %s, %s)"
    returning = " RETURNING 1" if connection.vendor == "postgresql" else ""  # `query` needs a result there
    for file in files:
        StoredFile.objects.create(chain=chain, sha256=file.content.sha256, digest=file.listing.digest)
        for blob in file.blobs():
            query(insert + returning, chain, blob.digest, blob.salt, blob.body)


def listing_of(chain: UUID, sha256: str) -> str | None:
    return StoredFile.objects.filter(chain=chain, sha256=sha256).values_list("digest", flat=True).first()


def holders_of(sha256: str) -> "QuerySet[StoredFile, UUID]":
    """The ids of the threads that have this file."""
    return StoredFile.objects.filter(sha256=sha256).values_list("chain", flat=True)


def read(chain: UUID, sha256: str) -> Content:
    """The whole file is checked before any of it is given out. Raises `Unverified`."""
    if (listing := listing_of(chain, sha256)) is None:
        raise Unverified(f"file {sha256[:12]} is missing")
    _, pieces = read_listing(blobs.stored_body(chain, listing))
    content = Content(blobs.stored_body(chain, digest) for digest in pieces)
    if content.sha256 != sha256:
        raise Unverified(f"file {sha256[:12]} has been altered")
    return content


def find(sha256: str) -> Content | None:
    """For a flow's code or a program, which have the digest from a stored value. Any thread's copy will do."""
    lookup = partial(retrying.get(), partial(_find, sha256))
    if asyncio._get_running_loop() is None:
        return lookup()
    with ThreadPoolExecutor(1) as helper:  # Django refuses a query in a coroutine
        return helper.submit(lookup).result()


def _find(sha256: str) -> Content | None:
    fault = None
    with pool.borrowed():
        for chain in holders_of(sha256)[:_COPIES_TRIED]:
            try:
                return read(chain, sha256)
            except Unverified as error:  # that thread may have been erased meanwhile
                fault = error
    if fault:
        raise fault
    return None
