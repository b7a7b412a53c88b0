"""Running the engine's frequent statements.

Django's cursor quotes every value into the SQL, so PostgreSQL parses and plans each statement again. These are
prepared instead, unless the connection's `prepare_threshold` forbids it, as it does behind PgBouncer.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections

# A plan that was made for a small table scans all of it, and PostgreSQL would keep that plan until the next ANALYZE.
# So a slow query has the connection's plans made again, though not more often than this.
SLOW_SECONDS, REPLAN_SECONDS = 0.005, 5


@dataclass
class _Kept:
    cursor: Any
    raw_cursor: Any
    planned_at: float


def query(sql: str, *arguments: Any) -> Sequence[tuple[Any, ...]]:
    database: Any = connections[DEFAULT_DB_ALIAS]
    if database.vendor == "postgresql":
        database.close_if_health_check_failed()
        wrap = database.make_debug_cursor if database.queries_logged else database.make_cursor
        kept, began = _kept(database), time.monotonic()
        cursor = wrap(kept.cursor)
        cursor.execute(sql, arguments)
        rows = list(cursor.fetchall())
        if time.monotonic() - began > SLOW_SECONDS and began - kept.planned_at > REPLAN_SECONDS:
            kept.planned_at = began
            cursor.execute("DISCARD PLANS")
        return rows
    with database.cursor() as cursor:
        cursor.execute(sql, [value.hex if isinstance(value, UUID) else value for value in arguments])
        return list(cursor.fetchall())


def kept_raw_cursor(database: Any) -> Any:
    """For statements with many parameters. They are written as `$1`, so psycopg need not parse them."""
    return _kept(database).raw_cursor


def _kept(database: Any) -> _Kept:
    """The PostgreSQL connection's own cursors. They are not closed: making one costs as much as a short query."""
    if database.connection is None:
        database.ensure_connection()
    kept: _Kept | None = getattr(database, "vidima_cursors", None)
    if kept is None or kept.cursor.connection is not database.connection:
        import psycopg  # slow to import, and not needed on SQLite

        cursors = psycopg.Cursor(database.connection), psycopg.RawCursor(database.connection)
        kept = database.vidima_cursors = _Kept(*cursors, time.monotonic())
    return kept
