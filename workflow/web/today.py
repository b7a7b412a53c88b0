"""Throughput and spend. A day is UTC's, as a daily budget's is."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from django.db.models import Count, Q, QuerySet, Sum, TextField
from django.db.models.functions import Cast, Substr

from workflow.engine import clock
from workflow.models import Call, Thread
from workflow.money import from_nanos
from workflow.rules.words import Status

HOURS = 24
BAR_HEIGHT = 44


class Hour(NamedTuple):
    start: datetime
    completed: int
    failed: int
    height: int  # of the whole bar
    failed_height: int

    @property
    def label(self) -> str:
        return f"{self.start:%H:%M} UTC"


@dataclass(frozen=True)
class Today:
    started: int
    completed: int
    failed: int
    spent_usd: Decimal  # on the calls that have a price
    unpriced_calls: int
    hours: list[Hour]


def today(threads: QuerySet[Thread]) -> Today:
    now = clock.now().astimezone(UTC)
    this_hour = now.replace(minute=0, second=0, microsecond=0)
    midnight = this_hour.replace(hour=0)
    starts = [this_hour - timedelta(hours=back) for back in reversed(range(HOURS))]
    # The hour is cut from the time's text, since SQLite would call into Python for each row to truncate it.
    ended = threads.filter(finished_at__gte=starts[0]).annotate(hour=Substr(Cast("finished_at", TextField()), 1, 13))
    tallies = ended.values_list("hour", "status").annotate(count=Count("*"))
    counts = Counter({(hour, status): count for hour, status, count in tallies})
    named = {start: f"{start:%Y-%m-%d %H}" for start in starts}
    hours = _bars([(at, counts[hour, Status.COMPLETED], counts[hour, Status.FAILED]) for at, hour in named.items()])

    new = threads.filter(created_at__gte=midnight).aggregate(
        count=Count("*"), nanos=Sum("cost_nanos"), unpriced=Sum("unpriced_calls")
    )
    carried_over = threads.filter(created_at__lt=midnight, updated_at__gte=midnight)
    calls = Call.objects.filter(thread__in=carried_over, started_at__gte=midnight).exclude(finished_at=None)
    old = calls.aggregate(nanos=Sum("cost_nanos"), unpriced=Count("number", filter=Q(cost_nanos=None)))
    return Today(
        started=new["count"],
        completed=sum(hour.completed for hour in hours if hour.start >= midnight),
        failed=sum(hour.failed for hour in hours if hour.start >= midnight),
        spent_usd=from_nanos(int(new["nanos"] or 0) + int(old["nanos"] or 0)),
        unpriced_calls=(new["unpriced"] or 0) + old["unpriced"],
        hours=hours,
    )


def _bars(counts: list[tuple[datetime, int, int]]) -> list[Hour]:
    most = max(completed + failed for _, completed, failed in counts)

    def height(count: int) -> int:
        return max(round(BAR_HEIGHT * count / most), 3) if count else 0

    return [Hour(start, done, failed, height(done + failed), height(failed)) for start, done, failed in counts]
