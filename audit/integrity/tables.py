"""Reading many tables side by side, chain by chain, with a few rows of each in memory."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import F, Model

from audit.models import Hold, Leaf, Tombstone
from audit.verifier.naming import within
from review.models import Alarm, Decision, Doubt, LateResult, Request
from workflow.models import Blob, Branch, Call, Delivery, Event, Step, Thread, Unsealed

Row = dict[str, Any]


class Table(NamedTuple):
    model: type[Model]
    chain: str  # the way from a row to its chain
    order: tuple[str, ...] = ()
    rows_at_once: int = 500


TABLES = (
    Table(Thread, "id"),
    Table(Event, "chain", ("seq",)),
    Table(Leaf, "chain", ("seq",)),
    Table(Unsealed, "chain", ("seq",)),
    Table(Blob, "chain", ("digest",), rows_at_once=16),  # each may be megabytes
    Table(Step, "thread_id", ("number",)),
    Table(Call, "thread_id", ("number",)),
    Table(Branch, "thread_id"),
    Table(Delivery, "thread_id", ("seq",)),
    Table(Request, "thread_id", ("seq",)),
    Table(Decision, "request__thread_id", ("seq",)),
    Table(Doubt, "thread_id", ("seq",)),
    Table(LateResult, "thread_id", ("seq",)),
    Table(Alarm, "doubt__thread_id", ("seq",)),
    Table(Hold, "thread_id"),
    Table(Tombstone, "chain"),
)


class _Cursor:
    def __init__(self, table: Table, bounds: dict[str, UUID]) -> None:
        self._name = table.model._meta.db_table
        rows = table.model._default_manager.filter(**{f"{table.chain}__{way}": to for way, to in bounds.items()})
        columns = [field.attname for field in table.model._meta.concrete_fields]
        ordered = rows.values(*columns, of_chain=F(table.chain)).order_by(table.chain, *table.order)
        self.rows: Any = ordered.iterator(table.rows_at_once)
        self.chain: UUID | None = None
        self.advance()

    def advance(self) -> None:
        with within(f"a row of {self._name}" + (f" at or after chain {self.chain}" if self.chain else "")):
            self.row: Row = next(self.rows, {"of_chain": None})
        self.chain = self.row.pop("of_chain")


class Tables:
    """Every audited row of the chains within `bounds`, such as `gt=` and `lte=`. Use it inside a transaction."""

    def __init__(self, **bounds: UUID) -> None:
        self._bounds = bounds
        self._cursors: dict[type[Model], _Cursor] = {}

    @classmethod
    def opened(cls, **bounds: UUID) -> closing["Tables"]:
        return closing(cls(**bounds))

    def chains(self) -> Iterator[UUID]:
        """Each chain that any table has a row of. The caller takes all its rows before the next."""
        for table in TABLES:
            self._cursors[table.model] = _Cursor(table, self._bounds)
        while waiting := [cursor.chain for cursor in self._cursors.values() if cursor.chain is not None]:
            self.chain = min(waiting)
            yield self.chain

    def take(self, model: type[Model]) -> Iterator[Row]:
        cursor = self._cursors[model]
        while cursor.chain == self.chain:
            yield cursor.row
            cursor.advance()

    def has(self, model: type[Model]) -> bool:
        return self._cursors[model].chain == self.chain

    def left_over(self) -> list[str]:
        return [model._meta.db_table for model in self._cursors if self.has(model)]

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.rows.close()
