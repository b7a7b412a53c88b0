"""Functions, triggers and views in the database. Each is written in an `.sql` file, and replaced if it differs."""

import re
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from django.db import connections, transaction

_STATEMENT = re.compile(r"^CREATE (FUNCTION|TRIGGER|VIEW) (\w+).*?(?=;\n(?:\n|\Z))", re.MULTILINE | re.DOTALL)


class Routine(NamedTuple):
    kind: str  # FUNCTION, TRIGGER or VIEW
    name: str
    sql: str

    @property
    def definition(self) -> str:
        """What the database stores unchanged: a function's body, or a trigger's whole statement."""
        if self.kind == "VIEW":
            return ""  # PostgreSQL respells it. `vidima verify` reads through the view, and so checks what it shows.
        return _spaced(self.sql.split("$$")[1] if self.kind == "FUNCTION" else self.sql)


class Installed(NamedTuple):
    name: str
    definition: str
    is_enabled: bool
    drop: str


def sql_file(package: str, name: str) -> str:
    return (files(package) / "sql" / f"{name}.sql").read_text()


def named_statements(package: str, name: str) -> dict[str, str]:
    """Of a file in which each statement follows a line `-- name: NAME`."""
    _, *parts = re.split(r"^-- name: (\w+)\n", sql_file(package, name), flags=re.MULTILINE)
    return {name: sql.rstrip().removesuffix(";") for name, sql in zip(parts[::2], parts[1::2], strict=True)}


def routines_in(sql: str) -> list[Routine]:
    """Statements have a blank line between them. A function comes before the triggers that call it."""
    return [Routine(found[1], found[2], found[0]) for found in _STATEMENT.finditer(sql)]


def damaged(routines: Iterable[Routine], using: str) -> list[Routine]:
    """Those that are missing, changed or disabled."""
    installed = _installed(using)
    return [
        routine
        for routine in routines
        if [(_spaced(each.definition), each.is_enabled) for each in installed if each.name == routine.name]
        != [(routine.definition, True)]
    ]


def install(routines: Iterable[Routine], using: str) -> None:
    """Skips those that are intact, since replacing a trigger locks its table."""
    with transaction.atomic(using), connections[using].cursor() as cursor:
        # One at a time, since dropping a function also drops its triggers.
        for routine in routines:
            if damaged([routine], using):
                drop([routine], using)
                cursor.execute(routine.sql)


def drop(routines: Iterable[Routine], using: str) -> None:
    names = {routine.name for routine in routines}
    with transaction.atomic(using), connections[using].cursor() as cursor:
        for each in _installed(using):
            if each.name in names:
                cursor.execute(each.drop)


def _installed(using: str) -> list[Installed]:
    with connections[using].cursor() as cursor:
        cursor.execute(sql_file("workflow", f"installed.{connections[using].vendor}"))
        return [Installed(*row) for row in cursor.fetchall()]


def _spaced(sql: str) -> str:
    return " ".join(sql.split())
