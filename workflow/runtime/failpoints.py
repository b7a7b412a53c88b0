"""Points at which a crash test stops a worker. With no hook set they do nothing."""

from collections.abc import Callable
from enum import StrEnum

from workflow.machine.state import ThreadState
from workflow.machine.steps import Job


class Point(StrEnum):
    BEFORE_COMMIT = "before_commit"  # with the ThreadState; its changeset holds what is about to commit
    # With the first thread's state. SQLite has written that thread's rows, and has not committed. PostgreSQL has
    # committed them all in one statement, and no thread has been told.
    IN_SHARED_COMMIT = "in_shared_commit"
    AFTER_COMMIT = "after_commit"  # with the ThreadState, before any message is sent
    BEFORE_CODE = "before_code"  # with the Job
    AFTER_CALL = "after_call"  # with the Job, before the reply is recorded
    AFTER_CODE = "after_code"  # with the Job


hook: Callable[[Point, ThreadState | Job], None] | None = None


def reach(point: Point, subject: ThreadState | Job) -> None:
    if hook is not None:
        hook(point, subject)
