"""Recognising a full disk, which the operating system and each database report in their own way."""

import errno
import sqlite3

DISK_FULL = "The disk is full. Free some space on it, and then try again."

# SQLite words the second as "disk I/O error": it could not extend the index of its write-ahead log.
_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_POSTGRESQL_STATE = "53100"


def is_disk_full(error: BaseException | None) -> bool:
    """Also where a full disk led to this error, as when the rollback after a failed write fails too."""
    seen = set()
    while error is not None and id(error) not in seen:
        if (
            (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT))
            or getattr(error, "sqlite_errorcode", None) in _SQLITE_CODES
            or getattr(error, "sqlstate", None) == _POSTGRESQL_STATE
        ):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def cause_of(error: BaseException) -> str:
    """For a log line, which must not hold an error's message, since that can quote content."""
    return "the disk is full" if is_disk_full(error) else type(error).__name__
