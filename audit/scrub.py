"""Removes deleted bytes from SQLite's files.

With `secure_delete`, SQLite zeroes deleted rows and freed pages. Copies remain in the write-ahead log (WAL), and in a
page's unallocated region after a row has moved to another page. A scrub zeroes those regions and truncates the WAL.
The page layout is at https://sqlite.org/fileformat.html#b_tree_pages.

Writing to the file directly is safe because:

- The write lock is held and the WAL is fully checkpointed, so the file is current and nothing else writes to it.
- SQLite never interprets an unallocated region, so readers, and a crash part-way, are unaffected.
- A power loss does not change bytes outside the range written. SQLite assumes this too (https://sqlite.org/psow.html).
- The file descriptor is never closed, so this process keeps its POSIX locks.
"""

import os
import sqlite3
import struct
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from django.db import connection

from audit.models import Unscrubbed
from audit.search.index import purge_deleted_tokens
from workflow import sqlite

READER_TIMEOUT_MS = 5_000  # writers are blocked meanwhile, so this must be well below their own timeout
STILL_IN_FILES = (
    "Something is reading the database, so its files still hold the deleted bytes. "
    "The sweeper, or `vidima retention run`, removes them once that has finished."
)

_FILE_HEADER_BYTES = 100
_RESERVED_SIZE_OFFSET = 20  # in the file header
_INTERIOR, _LEAF = (2, 5), (10, 13)  # page types, for an index and for a table


def schedule_scrub() -> None:
    """Call in the transaction that deletes."""
    if connection.vendor == "sqlite":
        Unscrubbed.objects.create()


def scrub() -> bool:
    """Scrub if one is scheduled. False if a reader or an open transaction prevents it; the sweeper then retries."""
    newest = Unscrubbed.objects.order_by("id").last()
    if newest is None or (path := sqlite.file_of(connection)) is None:
        return True
    if connection.in_atomic_block:
        return False
    purge_deleted_tokens()
    with connection.wrap_database_errors, sqlite.checkpointing(path):
        is_done = _zero_unused_bytes(path) and sqlite.empty_wal(path, seconds=READER_TIMEOUT_MS / 1000)
    if is_done:
        Unscrubbed.objects.filter(id__lte=newest.id).delete()
    return is_done


def _zero_unused_bytes(path: Path) -> bool:
    with sqlite.write_lock(path) as writer:
        deadline = time.monotonic() + READER_TIMEOUT_MS / 1000
        while not sqlite.copy_wal(path):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        file = _descriptor(path, path.stat().st_ino, os.getpid())
        if os.pread(file, 1, _RESERVED_SIZE_OFFSET) != b"\0":
            # Extensions keep a checksum of the whole page there, and changing the page would invalidate it.
            raise sqlite3.NotSupportedError("the database cannot be scrubbed, because an extension uses its pages")
        (page_size,) = writer.execute("PRAGMA page_size").fetchone()
        roots = [1, *(root for (root,) in writer.execute("SELECT rootpage FROM sqlite_master WHERE rootpage > 0"))]
        # Check every page before the first write, so that a damaged file is not changed.
        for offset, length in list(_regions_to_zero(file, page_size, roots)):
            os.pwrite(file, bytes(length), offset)
        os.fsync(file)
        # A commit makes every other connection drop its cached pages, from which it could write the old bytes back.
        (version,) = writer.execute("PRAGMA user_version").fetchone()
        writer.execute(f"PRAGMA user_version = {version}")
    return True


def _regions_to_zero(file: int, page_size: int, roots: list[int]) -> Iterator[tuple[int, int]]:
    """The offset and length of each unallocated region that is not all zeros, in the b-trees with these roots."""
    pending, seen = list(roots), set()
    while pending:
        number = pending.pop()
        offset = (number - 1) * page_size
        page = os.pread(file, page_size, offset) if number else b""
        header = _FILE_HEADER_BYTES if number == 1 else 0
        if number in seen or len(page) < page_size or page[header] not in _INTERIOR + _LEAF:
            raise _damaged(number)
        seen.add(number)
        kind, first_freeblock, cell_count, content_start = struct.unpack_from(">BHHH", page, header)
        pointers = header + (12 if kind in _INTERIOR else 8)
        start, end = pointers + 2 * cell_count, content_start or 65_536
        if not start <= end <= page_size or 0 < first_freeblock < end:
            raise _damaged(number)
        cells = struct.unpack_from(f">{cell_count}H", page, pointers)
        if min(cells, default=end) < end:
            raise _damaged(number)
        if kind in _INTERIOR:  # the header ends with a child's page number, and each cell starts with one
            pending.extend(int.from_bytes(page[at : at + 4]) for at in (header + 8, *cells))
        if page[start:end] != bytes(end - start):
            yield offset + start, end - start


def _damaged(page: int) -> sqlite3.DatabaseError:
    return sqlite3.DatabaseError(f"page {page} of the database is damaged")


@cache
def _descriptor(path: Path, inode: int, pid: int) -> int:
    """Never closed: closing any descriptor of a file drops all the locks that SQLite holds on it in this process.

    The cache key has `inode` because the file may be replaced, and `pid` because a forked child may close the
    descriptors that it inherits and reuse their numbers for other files.
    """
    return os.open(path, os.O_RDWR)
