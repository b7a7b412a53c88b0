"""Reading rows and building statements in plain SQL, since building an ORM query costs more than running it."""

from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models
from django.db.models.sql import InsertQuery, UpdateQuery

from workflow.machine.state import Write
from workflow.store.cursors import query as query

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    fields: tuple[Any, ...]
    key: tuple[str, ...]

    @cached_property
    def columns(self) -> list[str]:
        return [field.column for field in self.fields]

    @cached_property
    def select_all(self) -> str:
        return f"SELECT {quoted(self.columns)} FROM {self.name}"

    @property
    def changeable(self) -> list[str]:
        return [column for column in self.columns if column not in self.key]


def quoted(columns: list[str] | tuple[str, ...], prefix: str = "") -> str:
    return ", ".join(f'{prefix}"{column}"' for column in columns)


def placeholders(values: Sized) -> str:
    return ", ".join(["%s"] * len(values))


@cache
def table(model: type[models.Model]) -> Table:
    meta, fields = model._meta, tuple(model._meta.concrete_fields)
    return Table(meta.db_table, fields, tuple(str(field.column) for field in meta.pk_fields))


def select(model: type[models.Model], where: str, *arguments: Any) -> list[Row]:
    """Whole rows, with their values as the ORM would give them."""
    return rows_of(model, query(f"{table(model).select_all} WHERE {where}", *arguments))


def rows_of(model: type[models.Model], found: Iterable[Sequence[Any]]) -> list[Row]:
    """From a query's values for all the model's columns, in order."""
    columns, database = table(model).columns, connections[DEFAULT_DB_ALIAS]
    rows = [dict(zip(columns, values, strict=True)) for values in found]
    for column, convert, expression in _converters(model):
        for row in rows:
            row[column] = convert(row[column], expression, database)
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
