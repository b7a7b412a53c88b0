"""From events to spans, once their transaction has committed."""

import atexit
import logging
from copy import copy
from functools import cache, partial

from celery.signals import worker_process_shutdown
from django.db import transaction

from workflow.rules.records import EventRecord, ThreadRecord
from workflow.rules.words import ENDED, Kind
from workflow.signals import announced
from workflow.signing.canonical import timestamp
from workflow.tracing.content import content_of
from workflow.tracing.exporting import Outbox
from workflow.tracing.identity import sampler
from workflow.tracing.spans import Span, call_span, step_span, thread_span

KINDS = (Kind.STEP_FINISHED, Kind.CALL_FINISHED, Kind.THREAD_STATUS)

logger = logging.getLogger("vidima.tracing")


def listen(on: bool) -> None:
    outbox.cache_clear()
    sampler.cache_clear()
    for kind in KINDS:
        if on:
            announced.connect(_heard, sender=kind)
        else:
            announced.disconnect(_heard, sender=kind)


@cache
def outbox() -> Outbox:
    made = Outbox()
    atexit.register(made.flush)
    worker_process_shutdown.connect(made.flush, weak=False)  # a pool's child ends without running `atexit`
    return made


def _heard(event: EventRecord, thread: ThreadRecord, **_: object) -> None:
    transaction.on_commit(partial(_export, event, copy(thread)))


def _export(event: EventRecord, thread: ThreadRecord) -> None:
    try:
        if span := _span_for(event, thread):
            outbox().put(span)
    except Exception as error:
        logger.warning("A span was dropped (%s).", type(error).__name__)


def _span_for(event: EventRecord, thread: ThreadRecord) -> Span | None:
    if event.kind == Kind.THREAD_STATUS:
        return thread_span(thread, event.at) if thread.status in ENDED else None
    if event.data.get("finished_at") != timestamp(event.at):
        return None  # the record is being corrected, and its span has gone
    if event.kind == Kind.STEP_FINISHED:
        return step_span(thread, event.data)
    span = call_span(thread, event.data)
    span.attributes |= content_of(thread.id, event.data)
    return span
