"""Plain SQL over the models' tables, for a worker's path, where building an ORM query costs more than running it.

The one module that writes a thread's changes.

Round trips decide how fast a thread moves, so on PostgreSQL a whole commit is one call of a stored function,
`workflow/sql/commit.postgresql.sql`. Its plans are cached by the server, which works through PgBouncer too. SQLite has
no round trips, and takes a statement a table.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import psycopg
from django.db import DEFAULT_DB_ALIAS, connection, connections, models
from pydantic_core import to_json

from workflow.machine.chain import ChainWriter
from workflow.machine.state import ThreadState
from workflow.models import Blob, Branch, Call, Delivery, Event, Step, Thread, Unsealed
from workflow.models.fields import JSONText, json_text
from workflow.store import routines

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    fields: tuple[Any, ...]
    key: tuple[str, ...]
    json_columns: tuple[str, ...]

    @cached_property
    def columns(self) -> list[str]:
        return [field.column for field in self.fields]

    @cached_property
    def select_all(self) -> str:
        return f"SELECT {quoted(self.columns)} FROM {self.name}"

    @property
    def changeable(self) -> list[str]:
        return [column for column in self.columns if column not in self.key]

    @property
    def on_conflict_update(self) -> str:
        changes = ", ".join(f'"{column}" = excluded."{column}"' for column in self.changeable)
        return f"ON CONFLICT ({quoted(self.key)}) DO UPDATE SET {changes}"

    @cached_property
    def _values_of(self) -> Callable[[Any], tuple[Any, ...]]:
        return attrgetter(*self.columns)

    def rows(self, records: Iterable[Any]) -> list[Row]:
        rows = [dict(zip(self.columns, self._values_of(record), strict=True)) for record in records]
        for column in self.json_columns:
            for row in rows:
                row[column] = json_text(row[column])
        return rows


def quoted(columns: list[str] | tuple[str, ...], prefix: str = "") -> str:
    return ", ".join(f'{prefix}"{column}"' for column in columns)


@cache
def table(model: type[models.Model]) -> Table:
    meta, fields = model._meta, tuple(model._meta.concrete_fields)
    json_columns = tuple(field.attname for field in fields if isinstance(field, JSONText))
    return Table(meta.db_table, fields, tuple(str(field.column) for field in meta.pk_fields), json_columns)


def select(model: type[models.Model], where: str, *arguments: Any) -> list[Row]:
    """Whole rows, with their values as the ORM would give them."""
    source, database = table(model), connections[DEFAULT_DB_ALIAS]
    found = query(f"{source.select_all} WHERE {where}", *arguments)
    rows = [dict(zip(source.columns, values, strict=True)) for values in found]
    for column, convert, expression in _converters(model):
        for row in rows:
            row[column] = convert(row[column], expression, database)
    return rows


def query(sql: str, *arguments: Any) -> Sequence[tuple[Any, ...]]:
    with connections[DEFAULT_DB_ALIAS].cursor() as cursor:
        cursor.execute(sql, [value.hex if isinstance(value, UUID) else value for value in arguments])
        rows: Sequence[tuple[Any, ...]] = cursor.fetchall()
    return rows


@cache
def _converters(model: type[models.Model]) -> list[tuple[str, Callable[..., Any], Any]]:
    database = connections[DEFAULT_DB_ALIAS]
    columns = [(field.column, field.get_col(table(model).name)) for field in table(model).fields]
    return [
        (name, convert, column)
        for name, column in columns
        for convert in (*database.ops.get_db_converters(column), *column.get_db_converters(database))
    ]


CHANGING = (Branch, Step, Call, Delivery)
APPEND_ONLY = (Blob, Event, Unsealed)
_CALL = f"SELECT vidima_commit({', '.join(['%s'] * (3 + len(CHANGING) + len(APPEND_ONLY)))})"

Records = dict[type[models.Model], Collection[Any]]


def is_one_statement() -> bool:
    return connection.vendor == "postgresql"


def write_run(state: ThreadState, *, is_new: bool = False) -> bool:
    """Write a run's journal. False, with nothing written, if the thread has changed since the run was read."""
    changeset = state.changeset
    state.thread.revision += 1
    records: Records = {
        Branch: changeset.branches.values(),
        Step: changeset.steps.values(),
        Call: changeset.calls.values(),
        Delivery: changeset.deliveries.values(),
        **_chain_records(changeset),
    }
    return (_write_at_once if is_one_statement() else _write_in_turn)(state, records, is_new)


def write_chain(chain: ChainWriter) -> None:
    _insert(_chain_records(chain))


def _chain_records(chain: ChainWriter) -> Records:
    return {Blob: chain.blobs, Event: chain.events, Unsealed: chain.events[-1:]}


def _write_at_once(state: ThreadState, records: Records, is_new: bool) -> bool:
    def as_json(model: type[models.Model], some: Collection[Any]) -> str | None:
        return to_json(table(model).rows(some), bytes_mode="hex").decode() if some else None

    tables = [as_json(model, records[model]) for model in (*CHANGING, *APPEND_ONLY)]
    arguments = [is_new, as_json(Thread, [state.thread]), list(state.changeset.dropped) or None, *tables]
    database = connections[DEFAULT_DB_ALIAS]
    database.ensure_connection()
    # Django's own cursor would quote every value into the SQL, for the server to parse anew each time.
    with database.wrap_database_errors, psycopg.Cursor(database.connection) as cursor:
        return cursor.execute(_CALL, arguments, prepare=True).fetchone() == (True,)


def commit_function(using: str = DEFAULT_DB_ALIAS) -> list[routines.Routine]:
    """With the tables' present columns. The list is empty on SQLite, and until the tables exist."""
    database = connections[using]
    if database.vendor != "postgresql" or table(Thread).name not in database.introspection.table_names():
        return []

    def column_lists(model: type[models.Model]) -> SimpleNamespace:
        into = table(model)
        binary = [field for field in into.fields if isinstance(field, models.BinaryField)]
        values = (f"decode(\"{f.column}\", 'hex')" if f in binary else f'"{f.column}"' for f in into.fields)
        return SimpleNamespace(
            columns=quoted(into.columns),
            types=", ".join(f'"{f.column}" {"text" if f in binary else f.db_type(database)}' for f in into.fields),
            values=", ".join(values),
            key=quoted(into.key),
            changeable=quoted(into.changeable),
            excluded=quoted(into.changeable, "excluded."),
            latest=quoted(into.changeable, "latest."),
            latest_row=quoted(into.columns, "latest."),
        )

    lists = {model.__name__.lower(): column_lists(model) for model in (Thread, *CHANGING, *APPEND_ONLY)}
    return routines.routines_in(routines.sql_file("workflow", "commit.postgresql").format(**lists))


def install_commit_function(*, using: str = DEFAULT_DB_ALIAS, **_: object) -> None:
    routines.install(commit_function(using), using)


def _write_in_turn(state: ThreadState, records: Records, is_new: bool) -> bool:
    thread = state.thread
    if is_new:
        _insert({Thread: [thread]})
    else:
        columns, values = table(Thread).changeable, _values(Thread, thread)
        with connection.cursor() as cursor:
            cursor.execute(
                f"UPDATE {table(Thread).name} SET ({quoted(columns)}) = ({', '.join(['%s'] * len(columns))}) "
                "WHERE id = %s AND revision = %s",
                [*(values[column] for column in columns), values["id"], thread.revision - 1],
            )
            if not cursor.rowcount:
                return False
    if state.changeset.dropped:
        Branch.objects.filter(thread_id=thread.id, path__in=state.changeset.dropped).delete()
    _insert(records)
    return True


def _insert(records: Records) -> None:
    with connection.cursor() as cursor:
        for model, some in records.items():
            for record in some:
                cursor.execute(_insert_sql(model), list(_values(model, record).values()))


def _values(model: type[models.Model], record: Any) -> dict[str, Any]:
    database = connections[DEFAULT_DB_ALIAS]
    return {f.column: f.get_db_prep_save(getattr(record, f.attname), database) for f in table(model).fields}


@cache
def _insert_sql(model: type[models.Model]) -> str:
    into = table(model)
    source = f"VALUES ({', '.join(['%s'] * len(into.fields))})"
    return f"INSERT INTO {into.name} ({quoted(into.columns)}) {source} {into.on_conflict_update * (model in CHANGING)}"
