"""Cases and results hold copies of a thread's content, so erasing the thread takes them too."""

from typing import Any
from uuid import UUID

from audit.models import EvalCase, EvalResult, Tombstone
from workflow.models import Thread
from workflow.rules.records import EventRecord


def erase_copies(event: EventRecord, **_: Any) -> None:
    """A result keeps its verdict, path and cost, so that the figures of its run still add up."""
    EvalCase.objects.filter(thread_id=event.chain).delete()
    EvalResult.objects.filter(thread_id=event.chain).update(details=None)


def is_erased(thread_id: UUID | None, *, lock: bool = False) -> bool:
    """False for a thread of another installation, as a case from a file may name."""
    if thread_id is None:
        return False
    threads = Thread.objects.select_for_update() if lock else Thread.objects.all()
    return (
        any(threads.filter(pk=thread_id).values_list("erased_at", flat=True))
        or Tombstone.objects.filter(pk=thread_id).exists()
    )
