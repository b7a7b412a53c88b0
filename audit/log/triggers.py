"""Installs the triggers that make history append-only. A database's owner can still drop them."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from audit.models import Leaf, Tombstone
from review.models import Decision, ReviewRequest
from workflow.models import Event
from workflow.store import routines

_TABLES = {model._meta.db_table for model in (Event, Decision, ReviewRequest, Leaf, Tombstone)}


def triggers(using: str = DEFAULT_DB_ALIAS) -> list[routines.Routine]:
    """The triggers for this database. Empty until all their tables exist."""
    connection = connections[using]
    if not _TABLES.issubset(connection.introspection.table_names()):
        return []
    return routines.routines_in(routines.sql_file("audit", f"triggers.{connection.vendor}"))


def install_triggers(using: str, **_: Any) -> None:
    """Runs after every migration, since SQLite loses a table's triggers whenever it rebuilds the table."""
    routines.install(triggers(using), using)


def drop_triggers(using: str) -> None:
    if installed := triggers(using):  # a host site's other databases have none, and may be of any kind
        routines.drop(installed, using)


def drop_triggers_to_migrate(using: str, plan: list[Any] | None = None, **_: Any) -> None:
    """SQLite cannot rebuild a table that another table's trigger names."""
    if plan and connections[using].vendor == "sqlite":
        drop_triggers(using)
