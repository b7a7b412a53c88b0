"""Delivering the messages between parents and children.

A message's row is written in its sender's commit, and deleted in its recipient's. The process that sent it delivers it
at once. If that process dies or finds the recipient locked, the sweeper does.
"""

import logging
from functools import partial
from typing import Any
from uuid import UUID

from django.db import connection

from workflow.errors import cause_of
from workflow.machine import messages
from workflow.machine.chain import EventRecord
from workflow.machine.state import Changeset, ThreadRecord, ThreadState, Use
from workflow.models import Thread, ThreadMessage
from workflow.signals import event_committed, event_recorded
from workflow.store.call_tree import total_spend
from workflow.store.queries import events_at
from workflow.store.sql import insert, select
from workflow.store.transaction import bounded_transaction, change, is_lock_timeout

SWEEP_SECONDS = 1
LOCK_SECONDS = 1

logger = logging.getLogger("vidima.engine")


def connect() -> None:
    for kind in messages.KINDS:
        event_recorded.connect(_store, sender=kind)
        event_committed.connect(_send, sender=kind)


def deliver_all() -> bool:
    """Returns whether any message was delivered."""
    pairs = list(ThreadMessage.objects.values_list("sender", "recipient").distinct())
    return sum(_deliver(*pair) for pair in pairs) > 0


def _store(event: EventRecord, thread: ThreadRecord, changeset: Changeset, **_: Any) -> None:
    if recipient := messages.recipient(event, thread):
        changeset.writes.append(insert(ThreadMessage(sender=event.chain, seq=event.seq, recipient=recipient)))


def _send(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    if recipient := messages.recipient(event, thread):
        _deliver(event.chain, recipient)


def _deliver(sender: UUID, recipient: UUID) -> int:
    """Returns how many it delivered. It raises nothing: the sender has committed, and other messages must go on."""
    delivered = 0
    try:
        while _deliver_oldest(sender, recipient):
            delivered += 1
    except Exception as error:
        if not is_lock_timeout(error):
            logger.error("A message for thread %s will be delivered later (%s).", recipient, cause_of(error))
        if not (connection.in_atomic_block or (connection.connection and connection.is_usable())):
            connection.close()
    return delivered


def _deliver_oldest(sender: UUID, recipient: UUID) -> bool:
    waiting = ThreadMessage.objects.filter(sender=sender, recipient=recipient).order_by("seq")
    if not waiting.exists():
        return False
    with bounded_transaction(lock_seconds=LOCK_SECONDS):
        # Whoever delivers the next one waits for this row, so the order holds.
        if (message := waiting.select_for_update().first()) is None:
            return False
        events = events_at(sender, [message.seq])
        waiting.filter(seq=message.seq).delete()
        if events and Thread.objects.filter(id=recipient).exists():  # either thread may have expired
            change(recipient, partial(_receive, events[0]))
    return True


def _receive(event: EventRecord, state: ThreadState) -> None:
    if not messages.is_for_parent(event):
        messages.receive_from_parent(state, event)
        return
    thread = ThreadRecord(**select(Thread, "id = %s", event.chain)[0])
    spent = Use.of(total_spend(thread))
    messages.receive_from_child(state, event, messages.Sender(thread, events_at(thread.id, [1])[0], spent))
