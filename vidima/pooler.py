"""Working behind a connection pooler, such as PgBouncer, which may run each transaction in another session.

A prepared statement or a cursor would be missing there. Worse, another client's statement could have the same name.
"""

from typing import Any

from workflow.config import config


def is_pooled(database: Any) -> bool:
    """As VIDIMA_PGBOUNCER says, or else whether the process id that came with the connection is not the server's."""
    if (given := config().pgbouncer) is not None:
        return given
    settings = database.settings_dict  # shared by the process's connections, so only the first one asks
    if "IS_POOLED" not in settings:
        database.ensure_connection()
        with database.wrap_database_errors:
            (server_pid,) = database.connection.execute("SELECT pg_backend_pid()").fetchone()
        settings["IS_POOLED"] = server_pid != database.connection.info.backend_pid
    return bool(settings["IS_POOLED"])


def avoid_session_state(connection: Any, **_: object) -> None:
    if connection.vendor == "postgresql" and is_pooled(connection):
        connection.connection.prepare_threshold = None
        connection.settings_dict["DISABLE_SERVER_SIDE_CURSORS"] = True
