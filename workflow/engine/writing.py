"""The one module that writes a thread's changes.

Round trips decide how fast a thread moves, so on PostgreSQL a whole commit is one call of a stored function,
`workflow/sql/commit.postgresql.sql`. Its plans are cached by the server, which works through PgBouncer too. SQLite has
no round trips, and takes a statement a table.
"""

from collections.abc import Collection
from functools import cache
from types import SimpleNamespace
from typing import Any

import psycopg
from django.db import DEFAULT_DB_ALIAS, connection, connections, models
from pydantic_core import to_json

from workflow import routines
from workflow.engine.tables import quoted, table
from workflow.models import Blob, Branch, Call, Delivery, Event, Step, Thread, Unsealed
from workflow.rules.chain import Chain
from workflow.rules.run import Run

CHANGING = (Branch, Step, Call, Delivery)
APPEND_ONLY = (Blob, Event, Unsealed)
_CALL = f"SELECT vidima_commit({', '.join(['%s'] * (3 + len(CHANGING) + len(APPEND_ONLY)))})"

Records = dict[type[models.Model], Collection[Any]]


def is_one_statement() -> bool:
    return connection.vendor == "postgresql"


def write_run(run: Run, *, is_new: bool = False) -> bool:
    """Write a run's journal. False, with nothing written, if the thread has changed since the run was read."""
    journal = run.journal
    run.thread.revision += 1
    records: Records = {
        Branch: journal.branches.values(),
        Step: journal.steps.values(),
        Call: journal.calls.values(),
        Delivery: journal.deliveries.values(),
        **_chain_records(journal),
    }
    return (_write_at_once if is_one_statement() else _write_in_turn)(run, records, is_new)


def write_chain(chain: Chain) -> None:
    _insert(_chain_records(chain))


def _chain_records(chain: Chain) -> Records:
    return {Blob: chain.blobs, Event: chain.events, Unsealed: chain.events[-1:]}


def _write_at_once(run: Run, records: Records, is_new: bool) -> bool:
    def as_json(model: type[models.Model], some: Collection[Any]) -> str | None:
        return to_json(table(model).rows(some), bytes_mode="hex").decode() if some else None

    tables = [as_json(model, records[model]) for model in (*CHANGING, *APPEND_ONLY)]
    arguments = [is_new, as_json(Thread, [run.thread]), list(run.journal.dropped) or None, *tables]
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


def _write_in_turn(run: Run, records: Records, is_new: bool) -> bool:
    thread = run.thread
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
    if run.journal.dropped:
        Branch.objects.filter(thread_id=thread.id, path__in=run.journal.dropped).delete()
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
