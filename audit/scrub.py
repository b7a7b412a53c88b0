"""Removes deleted bytes from SQLite's files."""

import os
import sqlite3
import struct
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from django.db import connection

from audit.models import Unscrubbed
from workflow import sqlite

# Writers wait while the checkpoint does, so it must give up long before they would.
READER_TIMEOUT_MS = 5_000
STILL_IN_FILES = (
    "Something is reading the database, so its files still hold the deleted bytes. "
    "The sweeper, or `vidima retention run`, removes them once that has finished."
)

_FILE_HEADER_BYTES = 100
_INTERIOR, _LEAF = (2, 5), (10, 13)  # a page's first byte, in an index and in a table


def schedule_scrub() -> None:
    """Call in the transaction that deletes."""
    if connection.vendor == "sqlite":
        Unscrubbed.objects.create()


def scrub() -> bool:
    """False where a reader or an open transaction is in the way; the sweeper then tries again."""
    newest = Unscrubbed.objects.order_by("id").last()
    if newest is None or (path := sqlite.file_of(connection)) is None:
        return True
    if connection.in_atomic_block:
        return False
    with connection.wrap_database_errors, sqlite.checkpointing(path):
        is_done = _zero_unused_bytes(path) and sqlite.empty_wal(path, seconds=READER_TIMEOUT_MS / 1000)
    if is_done:
        Unscrubbed.objects.filter(id__lte=newest.id).delete()
    return is_done


def _zero_unused_bytes(path: Path) -> bool:
    with sqlite.write_lock(path) as writer:
        give_up_at = time.monotonic() + READER_TIMEOUT_MS / 1000
        while not sqlite.copy_wal(path):
            if time.monotonic() > give_up_at:
                return False
            time.sleep(0.01)
        file = _descriptor(path, path.stat().st_ino)
        (page_size,) = writer.execute("PRAGMA page_size").fetchone()
        roots = [1, *(root for (root,) in writer.execute("SELECT rootpage FROM sqlite_master WHERE rootpage > 0"))]
        # All are found before any is written, so that a damaged file is left as it is.
        for offset, length in list(_leftovers(file, page_size, roots)):
            os.pwrite(file, bytes(length), offset)
        os.fsync(file)
        # A commit makes every other connection drop its cached pages, from which it could write the old bytes back.
        (version,) = writer.execute("PRAGMA user_version").fetchone()
        writer.execute(f"PRAGMA user_version = {version}")
    return True


def _leftovers(file: int, page_size: int, roots: list[int]) -> Iterator[tuple[int, int]]:
    """The offset and length of each unused middle that is not all zeros, in the trees with these root pages."""
    waiting, seen = list(roots), set()
    while waiting:
        number = waiting.pop()
        offset = (number - 1) * page_size
        page = os.pread(file, page_size, offset) if number else b""
        header = _FILE_HEADER_BYTES if number == 1 else 0
        if number in seen or len(page) < page_size or page[header] not in _INTERIOR + _LEAF:
            raise _damaged(number)
        seen.add(number)
        kind, first_free, count, end = struct.unpack_from(">BHHH", page, header)
        pointers = header + (12 if kind in _INTERIOR else 8)
        start, end = pointers + 2 * count, end or 65_536
        if not start <= end <= page_size or 0 < first_free < end:
            raise _damaged(number)
        cells = struct.unpack_from(f">{count}H", page, pointers)
        if min(cells, default=end) < end:
            raise _damaged(number)
        if kind in _INTERIOR:  # the header ends with a child's number, and each cell starts with one
            waiting.extend(int.from_bytes(page[at : at + 4]) for at in (header + 8, *cells))
        if page[start:end] != bytes(end - start):
            yield offset + start, end - start


def _damaged(page: int) -> sqlite3.DatabaseError:
    return sqlite3.DatabaseError(f"page {page} of the database is damaged")


@cache
def _descriptor(path: Path, inode: int) -> int:
    """Never closed: closing any descriptor of a file drops all the locks that SQLite holds on it in this process."""
    return os.open(path, os.O_RDWR)
