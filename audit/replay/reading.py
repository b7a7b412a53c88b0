"""A stored thread, read whole."""

from uuid import UUID

from django.db import transaction

from workflow.engine import content
from workflow.engine.reading import read_run, records, thread_uuid
from workflow.errors import Refused, Unverified
from workflow.models import Blob, Call, Event, Step
from workflow.rules.records import CallRecord, EventRecord, StepRecord
from workflow.simulation.transcript import Transcript


class Unreadable(Refused):
    """The thread's content was erased, or is not what was recorded."""


def transcript_of(thread_id: UUID | str) -> Transcript:
    """Under the thread's lock, so that one that is moving is seen as it stood at one moment."""
    id = thread_uuid(thread_id)
    with transaction.atomic():
        thread = read_run(id, lock=True).thread
        if thread.erased_at:
            raise Unreadable(f"The content of thread {id} was erased on {thread.erased_at:%Y-%m-%d}.")
        steps = records(StepRecord, Step.objects.filter(thread_id=id).order_by("number"))
        calls = records(CallRecord, Call.objects.filter(thread_id=id).order_by("number"))
        events = records(EventRecord, Event.objects.filter(chain=id).order_by("seq"))
        try:
            blobs = content.read_many(id, Blob.objects.filter(chain=id).values_list("digest", flat=True))
        except Unverified as fault:
            raise damaged(id, fault) from None
    return Transcript(
        thread, {each.number: each for each in steps}, {each.number: each for each in calls}, events, blobs
    )


def damaged(thread_id: UUID, fault: Unverified) -> Unreadable:
    return Unreadable(f"A recording of thread {thread_id} is missing or damaged: {fault}.")
