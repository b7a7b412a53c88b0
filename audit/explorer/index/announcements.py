"""What the index does inside the engine's transactions, which is as little as it can."""

from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import UUIDField

from audit.explorer.index import tags
from audit.explorer.index.updating import locked
from audit.models.index import ThreadTag, Unindexed
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind, Status
from workflow.signals import announced

_MARK = f"INSERT INTO {Unindexed._meta.db_table} (thread_id) VALUES (%s)"


def listen() -> None:
    announced.connect(_changed_status, sender=Kind.THREAD_STATUS)
    # These can move a thread and leave it waiting as it was: for a second vote, or at another node.
    for kind in (Kind.GATE_VOTED, Kind.GATE_DECIDED, Kind.EFFECT_SETTLED, Kind.VALUE_SENT):
        announced.connect(_answered, sender=kind)
    announced.connect(_erased, sender=Kind.THREAD_ERASED)
    announced.connect(_expired, sender=Kind.THREAD_EXPIRED)


def _changed_status(event: EventRecord, **_: Any) -> None:
    if event.data["status"] != Status.RUNNING:
        _mark(event.chain)


def _answered(event: EventRecord, **_: Any) -> None:
    _mark(event.chain)


def _erased(event: EventRecord, **_: Any) -> None:
    # Under the lock, or a reading of the thread from before its erasure could be written after it.
    with locked():
        ThreadTag.objects.filter(thread_id=event.chain, tag__startswith=tags.tag(tags.FACT, "")).delete()


def _expired(event: EventRecord, **_: Any) -> None:
    _mark(UUID(event.data["thread"]))


def _mark(thread_id: UUID) -> None:
    with connection.cursor() as cursor:
        cursor.execute(_MARK, [UUIDField().get_db_prep_value(thread_id, connection)])
