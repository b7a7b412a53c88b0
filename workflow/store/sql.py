"""Reading and writing a thread's rows in plain SQL, since building an ORM query costs more than running it.

On PostgreSQL a commit is one call of the function in `workflow/sql/commit.postgresql.sql`, and so one round trip.
The server caches its plans, also behind PgBouncer. SQLite has no round trips, and runs one statement for each row.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connection, connections, models, transaction
from django.db.models.sql import InsertQuery, UpdateQuery
from pydantic_core import to_json

from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.state import ThreadState, Write
from workflow.models import Blob, Branch, Call, Day, Delivery, Event, Installation, Step, Thread, Unsealed
from workflow.models.fields import JSONText, json_text
from workflow.signing.envelopes import signer_of
from workflow.store import routines

Row = dict[str, Any]
Records = dict[type[models.Model], Collection[Any]]

CHANGING = (Branch, Step, Call, Delivery)
APPEND_ONLY = (Blob, Event, Unsealed)
_ADD_TO_DAY = routines.sql_file("workflow", "add_to_day")


class WriteResult(StrEnum):
    WRITTEN = "written"
    STALE = "stale"  # the thread has changed since it was read, or the daily budget no longer has room
    KEY_RETIRED = "key_retired"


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


def insert(row: models.Model) -> Write:
    """The statement that would save a new row, for `Changeset.writes`."""
    statement = InsertQuery(type(row))
    statement.insert_values([field for field in table(type(row)).fields if field is not row._meta.auto_field], [row])
    compiler: Any = statement.get_compiler(DEFAULT_DB_ALIAS)
    return Write(*compiler.as_sql()[0])


def update(rows: models.QuerySet[Any], **values: Any) -> Write:
    """The statement that `rows.update(**values)` would run, for `Changeset.writes`."""
    statement: Any = rows.query.chain(UpdateQuery)
    statement.add_update_values(values)
    return Write(*statement.get_compiler(DEFAULT_DB_ALIAS).as_sql())


def write_changeset(state: ThreadState, *, is_new: bool) -> WriteResult:
    changeset = state.changeset
    state.thread.revision += 1
    records: Records = {
        Branch: changeset.branches.values(),
        Step: changeset.steps.values(),
        Call: changeset.calls.values(),
        Delivery: changeset.deliveries.values(),
        **_chain_records(changeset),
    }
    signers = [signer_of(event.data["envelope"]) for event in changeset.events if event.data.get("envelope")]
    charges = [Write(_ADD_TO_DAY, [state.thread.flow, *charge]) for charge in sorted(changeset.day_charges)]
    write = _write_to_postgresql if connection.vendor == "postgresql" else _write_to_sqlite
    return write(state, records, signers, [*charges, *changeset.writes], is_new)


def write_chain(chain: ChainWriter) -> None:
    _insert(_chain_records(chain))


def _chain_records(chain: ChainWriter) -> Records:
    return {Blob: chain.blobs, Event: chain.events, Unsealed: chain.events[-1:]}


def _write_to_postgresql(
    state: ThreadState, records: Records, signers: list[str], writes: list[Write], is_new: bool
) -> WriteResult:
    def as_json(model: type[models.Model], some: Collection[Any]) -> str | None:
        return to_json(table(model).rows(some), bytes_mode="hex").decode() if some else None

    database: Any = connections[DEFAULT_DB_ALIAS]
    arguments = [
        is_new,
        as_json(Thread, [state.thread]),
        list(state.changeset.dropped) or None,
        *(as_json(model, records[model]) for model in (*CHANGING, *APPEND_ONLY)),
        *(state.changeset.day_limit or (None, None)),
        signers or None,
        [database.ops.compose_sql(*write) for write in writes] or None,
    ]
    database.ensure_connection()
    import psycopg  # slow to import, and not needed on SQLite

    # Django's cursor would quote every value into the SQL, and the server would parse it again for each commit.
    with database.wrap_database_errors, psycopg.Cursor(database.connection) as cursor:
        cursor.execute(f"SELECT vidima_commit({', '.join(['%s'] * len(arguments))})", arguments, prepare=True)
        [(result,)] = cursor.fetchall()
    return WriteResult(result)


def _write_to_sqlite(
    state: ThreadState, records: Records, signers: list[str], writes: list[Write], is_new: bool
) -> WriteResult:
    """The same steps as in `commit.postgresql.sql`. The transaction locks the whole database."""
    thread, changeset = state.thread, state.changeset
    with transaction.atomic(savepoint=False), connection.cursor() as cursor:
        if limit := changeset.day_limit:
            days = select(Day, "flow = %s AND day = %s", thread.flow, limit.day)
            if sum(day["spent_nanos"] + day["reserved_nanos"] for day in days) > limit.max_used_nanos:
                return WriteResult.STALE
        if signers:
            retired = Installation.objects.get_or_create(id=INSTALLATION)[0].retired_keys.split()
            if any(signer in retired for signer in signers):
                return WriteResult.KEY_RETIRED
        if is_new:
            _insert({Thread: [thread]})
        else:
            columns, values = table(Thread).changeable, _values(Thread, thread)
            changes = f"({quoted(columns)}) = ({', '.join(['%s'] * len(columns))})"
            arguments = [*(values[column] for column in columns), values["id"], thread.revision - 1]
            cursor.execute(f"UPDATE {table(Thread).name} SET {changes} WHERE id = %s AND revision = %s", arguments)
            if not cursor.rowcount:
                return WriteResult.STALE
        if changeset.dropped:
            Branch.objects.filter(thread_id=thread.id, path__in=changeset.dropped).delete()
        _insert(records)
        for write in writes:
            cursor.execute(*write)
    return WriteResult.WRITTEN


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


def commit_function(using: str = DEFAULT_DB_ALIAS) -> list[routines.Routine]:
    """The function, filled in with the models' columns. Empty on SQLite, and until the tables exist."""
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
    template = routines.sql_file("workflow", "commit.postgresql")
    return routines.routines_in(template.format(installation=INSTALLATION, **lists))


def install_commit_function(*, using: str = DEFAULT_DB_ALIAS, **_: object) -> None:
    routines.install(commit_function(using), using)
