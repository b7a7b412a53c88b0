"""Empties the outbox. Each message goes out at least once, however many sweepers run and whenever they die."""

import logging
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta
from uuid import UUID

from django.db import connection, transaction
from django.db.models import Exists, OuterRef, QuerySet

from vidima.models import Attempt, Message, Webhook
from vidima.webhooks.posting import post
from vidima.webhooks.signatures import decrypted, signed_headers
from workflow.disk import cause_of
from workflow.engine import clock
from workflow.errors import Refused

LEASE = timedelta(minutes=1)
# Between one try and the next; about three days in all.
PAUSES = [timedelta(seconds=each) for each in (5, 30, 120, 600, 1800, 7200, 18_000, 36_000, 86_400, 86_400)]

logger = logging.getLogger("vidima.webhooks")


class Courier:
    """Gives each webhook a thread of its own, so that a slow receiver holds up no other."""

    def __init__(self) -> None:
        self._rounds: dict[UUID, threading.Thread] = {}

    def dispatch(self) -> None:
        self._rounds = {webhook_id: thread for webhook_id, thread in self._rounds.items() if thread.is_alive()}
        if not _due().exists():  # far cheaper than the query below, and nearly always the end of it
            return
        has_work = Webhook.objects.filter(Exists(_due().filter(webhook=OuterRef("id"))), paused=False)
        for webhook_id in has_work.exclude(id__in=self._rounds).values_list("id", flat=True):
            self._rounds[webhook_id] = threading.Thread(target=_round, args=[webhook_id], daemon=True)
            self._rounds[webhook_id].start()


def deliver_due(webhook_id: UUID) -> None:
    """Oldest first, until none is due or one fails: a receiver that is down is not sent its whole backlog at once."""
    waiting = _due().filter(webhook_id=webhook_id, webhook__paused=False).select_related("webhook")
    while message := waiting.order_by("due_at").first():
        # Of sweepers that read the same row, one finds it unchanged.
        unchanged = Message.objects.filter(id=message.id, due_at=message.due_at, tries=message.tries)
        message.tries += 1
        if unchanged.update(due_at=clock.now() + LEASE, tries=message.tries) and not _try(message):
            return


def _round(webhook_id: UUID) -> None:
    try:
        deliver_due(webhook_id)
    except Exception as error:
        logger.error("Sending to webhook %s failed (%s), and will be tried again.", webhook_id, cause_of(error))
    finally:
        connection.close()


def _due() -> QuerySet[Message]:
    return Message.objects.filter(due_at__lte=clock.now())


def _secrets(webhook: Webhook, now: datetime) -> list[str]:
    secrets = [decrypted(webhook.secret)]
    if webhook.old_secret_until and now < webhook.old_secret_until:
        with suppress(Refused):  # it may have been replaced because its keys were lost
            secrets.append(decrypted(webhook.old_secret))
    return secrets


def _try(message: Message) -> bool:
    webhook = message.webhook
    started_at = clock.now()
    stopwatch = time.monotonic()
    try:
        headers = signed_headers(message.public_id, message.body, _secrets(webhook, started_at))
    except Refused as refusal:
        delivered, outcome = False, str(refusal)
    else:
        delivered, outcome = post(webhook.url, message.body.encode(), headers)
    took = round((time.monotonic() - stopwatch) * 1000)

    with transaction.atomic():
        row = Message.objects.filter(id=message.id)
        if not row.select_for_update().first():
            return False  # its webhook was deleted meanwhile
        Attempt.objects.create(
            message=message, started_at=started_at, milliseconds=took, delivered=delivered, outcome=outcome
        )
        # A failure that outlasted its lease must not undo what a later try has done.
        still_ours = row.filter(tries=message.tries, standing=Message.Standing.PENDING)
        if delivered:
            row.update(standing=Message.Standing.DELIVERED, due_at=None)
        elif message.tries > len(PAUSES):
            still_ours.update(standing=Message.Standing.FAILED, due_at=None)
        else:
            still_ours.update(due_at=clock.now() + PAUSES[message.tries - 1])
    return delivered
