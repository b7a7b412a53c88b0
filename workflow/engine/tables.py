"""Plain SQL over the models' tables, for a worker's path, where building an ORM query costs more than running it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections, models

from workflow.models.fields import JSONText, json_text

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
