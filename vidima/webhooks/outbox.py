"""Puts a message in the outbox for each change of status, in the transaction that makes the change."""

import json
import uuid
from datetime import datetime, timedelta
from typing import Any

from django.db import connection
from django.db.models import Exists, OuterRef, Q

from vidima.models import Message, Webhook
from workflow.engine import clock
from workflow.models import Thread
from workflow.rules.records import EventRecord, ThreadRecord
from workflow.rules.words import Kind, Status
from workflow.signals import announced
from workflow.signing.canonical import timestamp

PAYLOAD_FORMAT = 1
TYPES = {status: f"thread.{status}" for status in Status if status != Status.RUNNING}
TEST = "webhook.test"
KEPT_FOR = timedelta(days=30)
_PRUNED_AT_ONCE = 500

# One statement, whether no webhook listens or many do: it runs for every thread, under the thread's lock.
_FAN_OUT = f"""
    INSERT INTO {Message._meta.db_table}
        (webhook_id, public_id, type, thread_id, body, created_at, due_at, standing, tries)
    SELECT id, %(public_id)s, %(type)s, %(thread)s, %(body)s, %(at)s, %(at)s, '{Message.Standing.PENDING}', 0
    FROM {Webhook._meta.db_table} WHERE events LIKE %(listed)s AND flow IN ('', %(flow)s)
"""


def listen() -> None:
    announced.connect(_status_changed, sender=Kind.THREAD_STATUS)


def _status_changed(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    if (type := TYPES.get(event.data["status"])) is None:
        return
    # No reason and no facts: those are content, which a receiver fetches with a token that may read it.
    data = {
        "thread_id": str(thread.id),
        "flow": thread.flow,
        "version": thread.version,
        "status": event.data["status"],
        "cause": event.data["cause"],
        "outcome": thread.outcome,
        "current_nodes": thread.current_nodes,
        "seq": event.seq,
    }
    values = {
        "public_id": f"msg_{event.hash[:32]}",
        "type": type,
        "thread": Message._meta.get_field("thread_id").get_db_prep_save(thread.id, connection),
        "body": _payload(type, event.at, data),
        "at": connection.ops.adapt_datetimefield_value(event.at),
        "listed": f'%"{type}"%',
        "flow": thread.flow,
    }
    with connection.cursor() as cursor:
        cursor.execute(_FAN_OUT, values)


def add_test_message(webhook: Webhook) -> None:
    now = clock.now()
    body = _payload(TEST, now, {})
    webhook.messages.create(public_id=f"msg_{uuid.uuid4().hex}", type=TEST, body=body, created_at=now, due_at=now)


def prune() -> None:
    """A message that was not delivered stays as long as its thread, so that it can still be sent."""
    has_expired = Q(thread_id__isnull=False) & ~Exists(Thread.objects.filter(id=OuterRef("thread_id")))
    finished = Message.objects.filter(Q(standing=Message.Standing.DELIVERED) | has_expired)
    old = finished.filter(created_at__lt=clock.now() - KEPT_FOR).values_list("id", flat=True)
    while some := list(old[:_PRUNED_AT_ONCE]):
        Message.objects.filter(id__in=some).delete()


def _payload(type: str, at: datetime, data: dict[str, Any]) -> str:
    return json.dumps({"type": type, "timestamp": timestamp(at), "format": PAYLOAD_FORMAT, "data": data})
