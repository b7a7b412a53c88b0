"""The one module that writes a thread's changes. Plain SQL, since the ORM would cost more than the commit."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from django.db import connection, models

from workflow.models import Blob, Branch, Call, Delivery, Event, Step, Thread, Unsealed
from workflow.rules.chain import Chain
from workflow.rules.memory import Memory
from workflow.rules.run import Run

APPEND_ONLY = (Blob, Event, Unsealed)


def write_run(run: Run, *, is_new: bool = False) -> bool:
    """Write a run's journal, inside a transaction. False, with nothing written, if the thread changed meanwhile."""
    thread, journal = run.thread, run.journal
    thread.revision += 1
    with connection.cursor() as cursor:
        if is_new:
            cursor.execute(_insert(Thread), _values(Thread, thread))
        else:
            expected = [Thread._meta.pk.get_db_prep_save(thread.id, connection), thread.revision - 1]
            cursor.execute(_update_thread(), [*_values(Thread, thread)[1:], *expected])
            if not cursor.rowcount:
                return False
    if journal.dropped:
        Branch.objects.filter(thread_id=thread.id, path__in=journal.dropped).delete()
    _put(Branch, journal.branches.values())
    _put(Step, journal.steps.values())
    _put(Call, journal.calls.values())
    _put(Delivery, journal.deliveries.values())
    write_chain(journal)
    return True


def write_chain(chain: Chain) -> None:
    _put(Blob, chain.blobs)
    _put(Event, chain.events)
    _put(Unsealed, chain.events[-1:])


def _put(model: type[models.Model], records: Iterable[Any]) -> None:
    with connection.cursor() as cursor:
        for record in records:
            cursor.execute(_insert(model) if model in APPEND_ONLY else _upsert(model), _values(model, record))


@cache
def _columns(model: type[models.Model]) -> list[Any]:
    return sorted(model._meta.concrete_fields, key=lambda field: not field.primary_key)


def _values(model: type[models.Model], record: Any) -> list[Any]:
    values = ((field, getattr(record, field.attname)) for field in _columns(model))
    return [field.get_db_prep_save(_plain(value), connection) for field, value in values]


def _plain(value: Any) -> Any:
    return json.loads(value.model_dump_json(exclude_defaults=True)) if isinstance(value, Memory) else value


@cache
def _insert(model: type[models.Model]) -> str:
    names = [f'"{field.column}"' for field in _columns(model)]
    return f"INSERT INTO {model._meta.db_table} ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})"


@cache
def _upsert(model: type[models.Model]) -> str:
    key = ", ".join(f'"{field.column}"' for field in model._meta.pk_fields)
    changes = ", ".join(f'"{field.column}" = excluded."{field.column}"' for field in _columns(model))
    return f"{_insert(model)} ON CONFLICT ({key}) DO UPDATE SET {changes}"


@cache
def _update_thread() -> str:
    changes = ", ".join(f'"{field.column}" = %s' for field in _columns(Thread)[1:])
    return f"UPDATE {Thread._meta.db_table} SET {changes} WHERE id = %s AND revision = %s"
