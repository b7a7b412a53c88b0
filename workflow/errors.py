"""Vidima's exceptions, and the functions that classify an exception."""

import errno
import sqlite3
from datetime import timedelta

DISK_FULL = "The disk is full. Free some space on it, and then try again."

# SQLite reports the second as "disk I/O error": it could not extend the index of its write-ahead log.
_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_POSTGRESQL_STATE = "53100"


class Refused(Exception):
    """A request was not carried out. The message can be shown to the person who made it."""


class InvalidInput(Refused):
    """Values that do not fit a flow's fields. `problems` holds a message for each invalid field."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {problem}" for name, problem in problems.items()))
        self.problems = problems


class KeyRetired(Refused):
    """A statement was signed with a key that has been rotated, so it was not stored."""


class ThreadFailed(Exception):
    """A thread has no result. `status` is "failed" or "cancelled", and `reason` says why."""

    def __init__(self, thread_id: str, status: str, reason: str) -> None:
        super().__init__(thread_id, status, reason)
        self.thread_id, self.status, self.reason = thread_id, status, reason

    def __str__(self) -> str:
        return f"Thread {self.thread_id} ended as {self.status}. {self.reason}".strip()


class FlowError(Exception):
    """A flow cannot be loaded as it is written."""


class Fatal(Exception):
    """An error that is not retried."""


class OverBudget(Fatal):
    """The call was not made. Uncaught, it takes the node's `budget` fallback."""


class StateError(Fatal):
    """A field was read or written in a way that its flow does not allow."""


class NotPerformed(Exception):
    """The side effect certainly did not take place, so nobody needs to reconcile it.

    With `retry_in`, the node runs again after that time, with the same key and the same approval.
    With `retry=False`, it is not tried again, since the service would refuse it again.
    """

    retry_in: timedelta | None = None  # also for a subclass with a constructor of its own
    retry: bool = True

    def __init__(self, *args: object, retry_in: timedelta | None = None, retry: bool = True) -> None:
        super().__init__(*args)
        self.retry = retry
        self.retry_in = retry_in  # not checked here: another exception would make the outcome unknown


class BadReply(Exception):
    """The model's last reply is unusable, so the next attempt asks again and does not reuse it."""


class TryLater(Exception):
    """The next attempt should not start for `seconds`. No worker is held meanwhile."""

    def __init__(self, message: str, *, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Unverified(Exception):
    """Something stored is missing, or is not what was signed or hashed."""


class Interruption(BaseException):
    """The engine stops a node. Not an `Exception`, so that a node's own handlers let it through."""


class TimedOut(Interruption):
    """The attempt ran past its node's timeout."""


class LeaseRevoked(Interruption):
    """The attempt no longer owns its visit."""


class Deferred(Interruption):
    """The attempt has to wait, and gives up its worker. It starts again later, and reuses its completed calls."""


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, at any depth. For any other exception, a list of itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


def holds(error: BaseException, cls: type[BaseException]) -> bool:
    return any(isinstance(leaf, cls) for leaf in leaves(error))


def stops_the_worker(error: BaseException) -> bool:
    """Ctrl+C, the end of a simulation, and `pytest.fail` or `pytest.skip`, which are recognised by their `pytrace`."""
    stops_the_attempt = TimedOut | LeaseRevoked | Deferred
    return any(
        (isinstance(leaf, KeyboardInterrupt | Interruption) and not isinstance(leaf, stops_the_attempt))
        or hasattr(leaf, "pytrace")
        for leaf in leaves(error)
    )


def is_failure(error: BaseException) -> bool:
    """Whether a flow's code failed, and was not stopped from outside. `CancelledError` is a failure."""
    return not (stops_the_worker(error) or holds(error, Interruption))


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a full disk caused this error or one in its chain, as when a rollback fails after a failed write."""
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
    """A description for a log line. It omits the error's message, which can quote content."""
    return "the disk is full" if is_disk_full(error) else type(error).__name__
