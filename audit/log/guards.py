"""Triggers that refuse to change or delete history. They stop mistakes and ordinary SQL, not a database's owner."""

from collections.abc import Iterator
from typing import Any

from django.db import connections, router, transaction

from audit.models import Leaf, Tombstone
from review.models import Decision, Request
from workflow.models import Event

_TOMBSTONES = Tombstone._meta.db_table

# Each guarded table, with the condition under which a row may be deleted: its thread has expired.
_GUARDED = {
    Event._meta.db_table: f"EXISTS (SELECT 1 FROM {_TOMBSTONES} WHERE chain = OLD.chain)",
    Decision._meta.db_table: (
        f"EXISTS (SELECT 1 FROM {Request._meta.db_table} request JOIN {_TOMBSTONES} ON chain = request.thread_id"
        " WHERE request.id = OLD.request_id)"
    ),
    Leaf._meta.db_table: "FALSE",
    _TOMBSTONES: "FALSE",
}


def install_guards(using: str, **_: Any) -> None:
    """Runs after every migration, since SQLite loses a table's triggers whenever it rebuilds the table."""
    connection = connections[using]
    if not {*_GUARDED, Request._meta.db_table} <= set(connection.introspection.table_names()):
        return
    with transaction.atomic(using), connection.cursor() as cursor:
        for table, may_delete in _GUARDED.items():
            guard = _sqlite_guard if connection.vendor == "sqlite" else _postgresql_guard
            for statement in guard(table, may_delete):
                cursor.execute(statement)


def lift_guards(using: str) -> None:
    connection = connections[using]
    with transaction.atomic(using), connection.cursor() as cursor:
        for table in _GUARDED if router.allow_migrate_model(using, Leaf) else ():
            if connection.vendor == "sqlite":
                cursor.execute(f"DROP TRIGGER IF EXISTS {table}_update")
                cursor.execute(f"DROP TRIGGER IF EXISTS {table}_delete")
            elif connection.vendor == "postgresql":
                cursor.execute(f"DROP FUNCTION IF EXISTS {table}_guard CASCADE")


def lift_guards_to_migrate(using: str, plan: list[Any] | None = None, **_: Any) -> None:
    """SQLite cannot rebuild a table that another table's trigger names."""
    if plan and connections[using].vendor == "sqlite":
        lift_guards(using)


def _sqlite_guard(table: str, may_delete: str) -> Iterator[str]:
    refuse = f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
    yield f"CREATE TRIGGER IF NOT EXISTS {table}_update BEFORE UPDATE ON {table} {refuse}"
    yield f"CREATE TRIGGER IF NOT EXISTS {table}_delete BEFORE DELETE ON {table} WHEN NOT {may_delete} {refuse}"


def _postgresql_guard(table: str, may_delete: str) -> Iterator[str]:
    yield f"""
        CREATE OR REPLACE FUNCTION {table}_guard() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            IF TG_OP = 'DELETE' THEN
                IF {may_delete} THEN RETURN OLD; END IF;
            END IF;
            RAISE integrity_constraint_violation USING MESSAGE = '{table} is append-only';
        END $$"""
    refuse = f"EXECUTE FUNCTION {table}_guard()"
    yield f"CREATE OR REPLACE TRIGGER {table}_rows BEFORE UPDATE OR DELETE ON {table} FOR EACH ROW {refuse}"
    yield f"CREATE OR REPLACE TRIGGER {table}_truncate BEFORE TRUNCATE ON {table} {refuse}"
