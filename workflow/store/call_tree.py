"""Reading the threads above and below a thread, and the budgets that it shares with them."""

from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import QuerySet, Sum, UUIDField
from django.db.models.expressions import RawSQL

from workflow.machine.state import SharedBudget, Spend, ThreadRecord, Use
from workflow.models import Thread
from workflow.store import routines
from workflow.store.sql import query

_DESCENDANTS, _SHARED_BUDGETS = (routines.sql_file("workflow", name) for name in ("descendants", "shared_budgets"))


def descendants(thread_id: UUID) -> QuerySet[Thread]:
    stored = UUIDField().get_db_prep_value(thread_id, connection)
    return Thread.objects.filter(id__in=RawSQL(_DESCENDANTS, [stored]))


def ancestors(parent_id: UUID | None) -> list[Thread]:
    """The thread with this id and those above it, nearest first. The list stops at one that has expired."""
    found: list[Thread] = []
    while parent_id and (parent := Thread.objects.filter(id=parent_id).first()) and parent not in found:
        found.append(parent)
        parent_id = parent.parent_id
    return found


def total_spend(thread: Thread | ThreadRecord) -> Spend:
    """Of the thread and of all below it."""
    names = Spend.__struct_fields__
    below = descendants(thread.id).aggregate(**{f"all_{name}": Sum(name, default=0) for name in names})
    return Spend(**{name: getattr(thread, name) + below[f"all_{name}"] for name in names})


class DatabaseBudgets:
    def __init__(self, thread_id: UUID) -> None:
        self._thread_id = thread_id
        self._are_none = False  # a budget can be raised, but never added

    def read(self, *, lock: bool) -> list[SharedBudget]:
        rows = [] if self._are_none else self._rows()
        self._are_none = not rows
        if rows and lock and connection.vendor == "postgresql":  # SQLite has locked the whole database
            # Not a thread's row, which its own worker may hold while it waits for this lock.
            query("SELECT pg_advisory_xact_lock(%s)", rows[0][0].int >> 65)
            rows = self._rows()
        return [SharedBudget(row[1:4], Use(*map(int, row[4:7])), Use(*map(int, row[7:]))) for row in rows]

    def _rows(self) -> list[Any]:
        return list(query(_SHARED_BUDGETS, *[self._thread_id] * 3))
