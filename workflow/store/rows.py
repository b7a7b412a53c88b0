"""Records as rows, and the SQL that is made from their columns: the view of steps, and the commit functions."""

from collections.abc import Callable, Collection
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models

from workflow.machine.chain import INSTALLATION
from workflow.models import Blob, Branch, Call, Delivery, Event, StoredStep, Thread
from workflow.models.fields import JSONText, json_text
from workflow.signing.canonical import compact
from workflow.store import routines
from workflow.store.sql import Row, quoted, table

# The columns of a thread that change from step to step. None is in an index, so their update is heap-only.
_PROGRESS = (
    *("revision", "seq", "head", "step_count", "call_count", "updated_at", "reason", "current_nodes"),
    *("cost_nanos", "unpriced_calls", "input_tokens", "output_tokens", "tool_calls"),
)


def metadata_text(value: Any) -> str:
    return compact(value).decode()


class Columns:
    """Reads some of a model's columns from its records."""

    def __init__(
        self, model: type[models.Model], *, without: Collection[str] = (), as_text: Callable[[Any], Any] = json_text
    ) -> None:
        self.model, self._as_text = model, as_text
        self.fields = [field for field in table(model).fields if field.column not in without]
        self.names = [field.column for field in self.fields]
        self.binary = [str(field.column) for field in self.fields if isinstance(field, models.BinaryField)]
        self._json = [index for index, field in enumerate(self.fields) if isinstance(field, JSONText)]
        self._values_of = attrgetter(*self.names)

    def values(self, record: Any) -> list[Any]:
        values = list(self._values_of(record))
        for index in self._json:
            values[index] = self._as_text(values[index])
        return values

    def row(self, record: Any) -> Row:
        return dict(zip(self.names, self.values(record), strict=True))


PROGRESS = Columns(Thread, without={*table(Thread).columns} - {"id", *_PROGRESS})
SUMMARY = Columns(Thread, without=_PROGRESS)
BRANCH = Columns(Branch, without=["attempt"], as_text=metadata_text)  # `attempt` is its last column
STEP, CALL, DELIVERY, BLOB = map(Columns, (StoredStep, Call, Delivery, Blob))
EVENT = Columns(Event, as_text=metadata_text)


def store_routines(using: str = DEFAULT_DB_ALIAS) -> list[routines.Routine]:
    """The view of steps and, on PostgreSQL, the commit functions. Empty until the tables exist."""
    database = connections[using]
    if database.vendor not in ("postgresql", "sqlite"):  # a host site's other database
        return []
    if table(StoredStep).name not in database.introspection.table_names():
        return []
    named = {"thread": Columns(Thread), "progress": PROGRESS, "branch": Columns(Branch)}
    named |= {"position": Columns(Branch, without=["due_at"]), "attempt": Columns(StoredStep, without=["thread_id"])}
    named |= {"step": STEP, "call": CALL, "delivery": DELIVERY, "blob": BLOB, "event": EVENT}
    lists: dict[str, object] = {name: _column_lists(columns, database) for name, columns in named.items()}
    lists |= {"installation": INSTALLATION, "usual": _usual_step_lists(database)}
    files = [f"steps.{database.vendor}", *(["commit.postgresql"] if database.vendor == "postgresql" else [])]
    templates = (routines.sql_file("workflow", name) for name in files)
    return [routine for template in templates for routine in routines.routines_in(template.format(**lists))]


def _usual_step_lists(database: Any) -> SimpleNamespace:
    """`vidima_commit_step` has a parameter for each column of these rows, in this order."""
    rows = {"progress": PROGRESS, "branch": Columns(Branch), "step": STEP}
    rows |= {"first_blob": BLOB, "last_blob": BLOB, "finished": EVENT, "moved": EVENT}

    def listed(row: str, *, but: Collection[str] = ()) -> str:
        return ", ".join(f"{row}_{name}" for name in rows[row].names if name not in but)

    return SimpleNamespace(
        parameters=", ".join(
            f"{row}_{field.column} {field.db_type(database)} = NULL" for row in rows for field in rows[row].fields
        ),
        position=listed("branch", but=[*table(Branch).key, "due_at"]),
        **{row: listed(row, but=["id"]) for row in rows},
    )


def _column_lists(columns: Columns, database: Any) -> SimpleNamespace:
    def type_of(field: Any) -> str:
        return f'"{field.column}" {"integer[]" if field.column in columns.binary else field.db_type(database)}'

    def value_of(name: str) -> str:
        return f'substring(content FROM "{name}"[1] FOR "{name}"[2])' if name in columns.binary else f'"{name}"'

    # SQLite searches a view by index only if both of its halves give each column the same affinity.
    def stored(field: Any) -> str:
        name = f'"{field.column}"'
        return f"CAST({name} AS text) AS {name}" if isinstance(field, models.DateTimeField) else name

    def extracted(field: Any) -> str:
        value = f"json_extract(attempt, '$.{field.column}')"
        if isinstance(field, models.DateTimeField):
            return f"CAST(replace(replace({value}, 'T', ' '), 'Z', '') AS text)"
        return f"CAST({value} AS {field.db_type(database)})"

    key = table(columns.model).key
    changeable = [name for name in columns.names if name not in key]
    return SimpleNamespace(
        columns=quoted(columns.names),
        types=", ".join(map(type_of, columns.fields)),
        values=", ".join(map(value_of, columns.names)),
        key=quoted(key),
        changeable=quoted(changeable),
        excluded=quoted(changeable, "excluded."),
        given=quoted(changeable, "given."),
        running=quoted(columns.names, "running."),
        stored=", ".join(map(stored, columns.fields)),
        extracted=", ".join(map(extracted, columns.fields)),
    )


def install_routines(*, using: str = DEFAULT_DB_ALIAS, **_: object) -> None:
    routines.install(store_routines(using), using)


def drop_routines_to_migrate(*, using: str = DEFAULT_DB_ALIAS, plan: list[Any] | None = None, **_: object) -> None:
    """Neither database can alter a table that a view reads."""
    is_ours = any(migration.app_label == Thread._meta.app_label for migration, _ in plan or ())
    if is_ours and (installed := store_routines(using)):
        routines.drop(installed, using)
