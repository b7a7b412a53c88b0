"""Calls as they are charged: each with the step that made it, and what it was for."""

from collections.abc import Collection, Iterator
from typing import NamedTuple
from uuid import UUID

from audit.explorer.index.tags import FIRST, LOST, RETRY
from workflow.models import Call, Step
from workflow.rules.words import CallStatus


class Charge(NamedTuple):
    call: Call
    node: str
    place: str
    attempt: int

    @property
    def purpose(self) -> str:
        if self.call.status == CallStatus.LOST:
            return LOST
        return RETRY if self.attempt > 1 else FIRST


def charges_of(thread_ids: Collection[UUID]) -> Iterator[Charge]:
    """A call in flight has only a reservation, and a reused one never went out, so neither is a charge."""
    settled = Call.objects.filter(thread_id__in=thread_ids).exclude(status__in=[CallStatus.RUNNING, CallStatus.REUSED])
    # The calls are read first, so that the step of each is sure to be found.
    calls = list(settled.defer("settings", "price", "usage").order_by("thread_id", "number"))
    rows = Step.objects.filter(thread_id__in={call.thread_id for call in calls})
    steps = {row[:2]: row[2:] for row in rows.values_list("thread_id", "number", "node", "place", "attempt")}
    for call in calls:
        yield Charge(call, *steps.get((call.thread_id, call.step), ("", "", 1)))
