"""Applying the periods: what is due, and doing it."""

import logging
from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet

from audit.integrity.database import verify_thread
from audit.retention.erasing import erase_thread
from audit.retention.expiry import expire_thread
from audit.retention.periods import periods_by_flow
from audit.retention.scrubbing import scrub
from audit.signed_events import SCHEDULE, Signer
from workflow.engine import clock
from workflow.engine.reading import read_run
from workflow.errors import Refused, Unverified
from workflow.models import Thread

logger = logging.getLogger("vidima.audit")

THREADS_PER_QUERY = 500


class Action(StrEnum):
    ERASE = "erase"
    EXPIRE = "expire"


class Due(NamedTuple):
    thread_id: UUID
    flow: str
    finished_at: datetime
    action: Action
    days: int


def due_threads() -> Iterator[Due]:
    """Changes nothing: this is the dry run."""
    now = clock.now()
    for flow, (content_days, metadata_days, *_) in periods_by_flow().items():
        threads = Thread.objects.filter(flow=flow, hold=None)
        if metadata_days is not None:
            cutoff = now - timedelta(days=metadata_days)
            yield from (Due(id, flow, at, Action.EXPIRE, metadata_days) for id, at in _ended_by(threads, cutoff))
            threads = threads.filter(finished_at__gt=cutoff)
        if content_days is not None:
            ended = _ended_by(threads.filter(erased_at=None), now - timedelta(days=content_days))
            yield from (Due(id, flow, at, Action.ERASE, content_days) for id, at in ended)


def enforce(signer: Signer) -> Iterator[tuple[Due, str | None]]:
    """Each thread that was due, with the reason where it was left alone."""
    for due in due_threads():
        try:
            _apply(due, signer)
        except (Refused, Unverified) as refusal:
            yield due, str(refusal)
        else:
            yield due, None


def enforce_on_schedule() -> None:
    for due, refusal in enforce(SCHEDULE):
        if refusal:
            logger.warning("Retention left thread %s alone: %s", due.thread_id, refusal)
    scrub()


def _apply(due: Due, signer: Signer) -> None:
    # A signed deletion would cover the traces of tampering, such as an end that was moved into the past.
    verify_thread(due.thread_id)
    with transaction.atomic():
        thread = read_run(due.thread_id, lock=True).thread
        if thread.finished_at != due.finished_at:
            raise Refused("It was retried meanwhile.")
        if not thread.erased_at:
            erase_thread(due.thread_id, signer, reason=f"The retention period of {due.days:,} days has passed.")
    if due.action == Action.EXPIRE:
        expire_thread(due.thread_id, signer, days=due.days)


def _ended_by(threads: QuerySet[Thread], cutoff: datetime) -> Iterator[tuple[UUID, datetime]]:
    """Oldest first, with no cursor left open while the caller deletes."""
    ended = threads.filter(created_at__lte=cutoff, finished_at__lte=cutoff).order_by("created_at", "id")
    rest = Q()
    while some := list(ended.filter(rest).values_list("id", "created_at", "finished_at")[:THREADS_PER_QUERY]):
        yield from ((id, finished_at) for id, _, finished_at in some if finished_at)
        last_id, last_created, _ = some[-1]
        rest = Q(created_at__gte=last_created) & (Q(created_at__gt=last_created) | Q(id__gt=last_id))
