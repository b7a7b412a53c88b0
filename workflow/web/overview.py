"""What stands above a list of threads: how long they have waited, today's figures, and whatever needs someone."""

from datetime import timedelta
from typing import Any

from django.db.models import Count, Min

from workflow.batches.progress import Progress, progress_of
from workflow.engine import clock
from workflow.models import Batch, Order, Pause
from workflow.rules.words import LIVE
from workflow.web.failure_groups import failure_groups
from workflow.web.reuse import reused
from workflow.web.stuck import holdups
from workflow.web.thread_lists import of_flow
from workflow.web.today import today

SHOWN = 3
RECENT = timedelta(days=7)


def overview(listed: dict[str, Any]) -> dict[str, Any]:
    """`listed` is what `thread_list` gave."""
    flow = listed["flow"]
    if flow and flow not in listed["flow_names"]:
        return {"tiles": [(status, 0, None) for status, _ in listed["counts"]]}
    threads = of_flow(flow)
    same_flow = {"flow": flow} if flow else {}
    rows = sum(counts.total() for counts in listed["versions"].values())

    def oldest() -> dict[str, Any]:
        return dict(threads.filter(status__in=LIVE).values_list("status").annotate(since=Min("status_since")))

    since = {} if listed["version"] else reused(("oldest", flow), oldest, rows=rows)
    groups = reused(("failures", flow), lambda: failure_groups(threads), rows=rows)
    recent = Batch.objects.filter(created_at__gte=clock.now() - RECENT, **same_flow).order_by("-created_at")
    return {
        "tiles": [(status, count, since.get(status) if count else None) for status, count in listed["counts"]],
        "today": reused(("today", flow), lambda: today(threads), rows=rows),
        "holdups": reused(("holdups", flow), lambda: holdups(flow), rows=rows),
        "groups": groups[:SHOWN],
        "group_count": len(groups),
        "batches": [each for each in progress_shown(list(recent[:SHOWN])) if each.is_open],
        "pauses": Pause.objects.filter(**same_flow).order_by("flow"),
        "orders": Order.objects.annotate(left=Count("items")).filter(left__gt=0),
    }


def progress_shown(batches: list[Batch]) -> list[Progress]:
    key = tuple((batch.id, batch.cancelled_at, batch.feeding, batch.trouble, batch.name) for batch in batches)
    return reused(key, lambda: progress_of(batches), rows=sum(batch.size for batch in batches))
