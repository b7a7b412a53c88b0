"""The thread that stands for what a flow usually costs."""

from typing import NamedTuple

from audit.explorer.index.updating import catch_up_briefly
from audit.models.index import ThreadEntry
from workflow.models import Thread
from workflow.rules.words import Status

_LATEST = 500


class Median(NamedTuple):
    thread: Thread
    among: int


def median_of(flow: str) -> Median | None:
    """Of the flow's latest completed threads whose cost is known; the lower one, where two are in the middle."""
    catch_up_briefly()
    completed = ThreadEntry.objects.filter(flow=flow, status=Status.COMPLETED, unpriced_calls=0)
    costs = sorted(completed.order_by("-created_at").values_list("cost_nanos", "created_at", "id")[:_LATEST])
    thread = Thread.objects.filter(id=costs[(len(costs) - 1) // 2][-1]).first() if costs else None
    return Median(thread, len(costs)) if thread else None
