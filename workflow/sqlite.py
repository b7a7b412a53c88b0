"""How Vidima sets up a connection to SQLite, and checkpoints its write-ahead log (WAL).

Most versions of SQLite have the WAL-reset bug (https://sqlite.org/wal.html#walresetbug): if one connection restarts the
WAL just as another begins a checkpoint, commits can be lost. Only a writer restarts the WAL. So on those versions
automatic checkpoints are off, and Vidima makes its own while it holds the write lock.
"""

import fcntl
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from django.db import DEFAULT_DB_ALIAS

WAL_BYTES = 4 * 1024 * 1024  # about where SQLite itself would checkpoint
LOCK_SECONDS = 60
_WRITES = ("BEGIN IMMEDIATE", "BEGIN EXCLUSIVE", "INSERT", "UPDATE", "DELETE")


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    return not (version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45))


def set_up_connection(connection: Any, **_: object) -> None:
    if connection.alias != DEFAULT_DB_ALIAS or (path := file_of(connection)) is None:
        return
    connection.connection.execute("PRAGMA secure_delete = ON")  # erasure relies on it
    if has_wal_reset_bug(sqlite3.sqlite_version_info):
        connection.connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        if not any(isinstance(wrapper, Checkpointer) for wrapper in connection.execute_wrappers):
            # At the front, since Django removes a temporary wrapper from the end.
            connection.execute_wrappers.insert(0, Checkpointer())
        connection.vidima_file = path


def file_of(connection: Any) -> Path | None:
    """None for another kind of database, and for one in memory."""
    if connection.vendor != "sqlite":
        return None
    connection.ensure_connection()
    _, _, file = connection.connection.execute("PRAGMA database_list").fetchone()
    return Path(file) if file else None


class Checkpointer:
    """Before a write begins, checkpoints a WAL that has grown by `WAL_BYTES`. That write then restarts it."""

    def __init__(self) -> None:
        self._multiple = 0  # of WAL_BYTES, when last seen. A reader can keep the WAL from restarting.

    def __call__(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
        connection = context["connection"]
        if not connection.connection.in_transaction and sql.startswith(_WRITES):
            path = connection.vidima_file
            before, self._multiple = self._multiple, max(_wal_size(path) - 1, 0) // WAL_BYTES
            if self._multiple > before:
                with connection.wrap_database_errors, checkpointing(path), write_lock(path):
                    copy_wal(path)
        return execute(sql, params, many, context)


@contextmanager
def checkpointing(path: Path) -> Iterator[None]:
    """One checkpoint at a time, among all processes. Take it before the write lock."""
    with Path(f"{path}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it


@contextmanager
def write_lock(path: Path) -> Iterator[sqlite3.Connection]:
    with _connect(path, LOCK_SECONDS) as writer:
        writer.execute("BEGIN IMMEDIATE")
        yield writer
        writer.execute("COMMIT")


def copy_wal(path: Path) -> bool:
    """Call under `write_lock`. True if the database's file now holds every commit, which a reader can prevent."""
    with _connect(path, 0) as database:
        is_busy, frames, copied = database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    return bool(not is_busy and frames == copied)


def empty_wal(path: Path, *, seconds: float) -> bool:
    """Call after a commit, under the same `checkpointing`: no writer restarts a WAL that has a commit still to copy."""
    with _connect(path, seconds) as database:
        is_busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy


@contextmanager
def _connect(path: Path, seconds: float) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=seconds, isolation_level=None)) as database:
        database.execute("PRAGMA wal_autocheckpoint = 0")
        database.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        yield database


def _wal_size(path: Path) -> int:
    wal = Path(f"{path}-wal")
    return wal.stat().st_size if wal.exists() else 0
