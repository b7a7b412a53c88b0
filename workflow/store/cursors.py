"""Running the engine's frequent statements.

Django's cursor quotes every value into the SQL, so PostgreSQL parses and plans each statement again. These are
prepared instead, unless the connection's `prepare_threshold` forbids it, as it does behind PgBouncer.
"""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections

# A plan that was made for a small table scans all of it, and PostgreSQL would keep that plan until the next ANALYZE.
# So a slow query has the connection's plans made again, though not more often than this.
SLOW_SECONDS, REPLAN_SECONDS = 0.005, 5
MAX_CURSORS = 32
KEPT_SECONDS = 60  # a cursor holds its last arguments, which may be content that has since been erased


class _Kept:
    """A PostgreSQL connection's cursors, one for each statement.

    Making a cursor, and its adapters for a statement's types, costs as much as a short query. psycopg keeps the
    adapters for as long as the cursor is given the same string object.
    """

    def __init__(self, connection: Any) -> None:
        import psycopg  # slow to import, and not needed on SQLite

        self.connection = connection
        self.made_at = self.planned_at = time.monotonic()
        self.quoting = psycopg.ClientCursor(connection)
        self.cursor_for: Any = lru_cache(MAX_CURSORS)(lambda sql: (psycopg.Cursor(connection), sql))
        self.call_of: Any = lru_cache(MAX_CURSORS)(lambda *call: (psycopg.RawCursor(connection), _call_sql(*call)))


def query(sql: str, *arguments: Any) -> Sequence[tuple[Any, ...]]:
    database: Any = connections[DEFAULT_DB_ALIAS]
    if database.vendor == "postgresql" and not database.queries_logged:  # Django cannot log a prepared statement
        database.close_if_health_check_failed()
        kept, began = _kept(database), time.monotonic()
        cursor, sql = kept.cursor_for(sql)
        database.make_cursor(cursor).execute(sql, arguments)
        rows: list[tuple[Any, ...]] = cursor.fetchall()
        cursor.pgresult.clear()  # it may be large
        if time.monotonic() - began > SLOW_SECONDS and began - kept.planned_at > REPLAN_SECONDS:
            kept.planned_at = began
            with database.wrap_database_errors:
                kept.connection.execute("DISCARD PLANS")
        return rows
    with database.cursor() as cursor:
        cursor.execute(sql, [value.hex if isinstance(value, UUID) else value for value in arguments])
        return list(cursor.fetchall())


def call(database: Any, function: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The one row of a function with many parameters. They are written as `$1`, so psycopg need not parse them."""
    cursor, sql = _kept(database).call_of(function, len(arguments))
    with database.wrap_database_errors:
        row: tuple[Any, ...] = cursor.execute(sql, arguments).fetchone()
    return row


def _call_sql(function: str, arity: int) -> str:
    return f"SELECT * FROM {function}({', '.join(f'${number + 1}' for number in range(arity))})"


def composed(database: Any, sql: str, arguments: Any) -> str:
    """A statement with its values quoted into it."""
    return str(_kept(database).quoting.mogrify(sql, arguments))


def guard_iterators(connection: Any, **_: object) -> None:
    """The garbage collector may close an unfinished iterator in the middle of another query on its connection.

    psycopg would then wait for ever for a lock that its own thread holds. The cursor is left open instead.
    """

    def create_cursor(name: str | None = None) -> Any:
        cursor = type(connection).create_cursor(connection, name)
        if name:  # on the server
            close, lock = cursor.close, cursor.connection.lock
            cursor.close = lambda: None if lock.locked() else close()
        return cursor

    if connection.vendor == "postgresql":
        connection.create_cursor = create_cursor


def _kept(database: Any) -> _Kept:
    kept: _Kept | None = getattr(database, "vidima_cursors", None)
    if kept is None or kept.connection is not database.connection or time.monotonic() - kept.made_at > KEPT_SECONDS:
        database.ensure_connection()
        kept = database.vidima_cursors = _Kept(database.connection)
    return kept
