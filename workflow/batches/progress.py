"""How far batches have come, and what they have cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from itertools import accumulate

from django.db.models import Count, Sum

from workflow.engine import clock
from workflow.models.batch import Batch, BatchRow, RowState
from workflow.money import from_nanos
from workflow.rules.words import LIVE, Status

EXPIRED = "expired"
STANDINGS = (
    *(Status.COMPLETED, Status.FAILED, Status.CANCELLED, RowState.BAD, RowState.REPEATED, EXPIRED),
    *(Status.REVIEW, Status.RECONCILIATION, Status.EVENT, Status.RUNNING, RowState.PENDING),
)
INTERRUPTED_AFTER = timedelta(minutes=1)


def standing(state: str, thread_status: str | None) -> str:
    """A row's status is its thread's, once it has one of its own."""
    if state == RowState.REPEATED:
        return state
    return thread_status or (EXPIRED if state == RowState.STARTED else state)


@dataclass
class Progress:
    batch: Batch
    counts: Counter[str] = field(default_factory=Counter)  # of rows, by standing
    cost_nanos: int = 0
    unpriced_calls: int = 0

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.unpriced_calls else from_nanos(self.cost_nanos)

    @property
    def parts(self) -> list[tuple[str, int]]:
        return [(str(each), self.counts[each]) for each in STANDINGS if self.counts[each]]

    @property
    def spans(self) -> list[tuple[str, int, int]]:
        """The parts laid end to end: each with where it starts."""
        starts = accumulate((count for _, count in self.parts), initial=0)
        return [(each, start, count) for (each, count), start in zip(self.parts, starts, strict=False)]

    @property
    def through(self) -> int:
        """Rows that need no more of the workers for now: they have ended, or wait."""
        return self.batch.size - self.counts[Status.RUNNING] - self.counts[RowState.PENDING]

    @property
    def is_open(self) -> bool:
        return any(self.counts[each] for each in (*LIVE, RowState.PENDING))

    @property
    def status(self) -> str:
        if self.batch.cancelled_at:
            return "cancelling" if self.is_open else "cancelled"
        if self.counts[RowState.PENDING] and not self.batch.feeding:
            return "interrupted" if clock.now() - self.batch.fed_at > INTERRUPTED_AFTER else "running"
        if self.through < self.batch.size:
            return "running"
        return "waiting" if self.is_open else "finished"


def progress_of(batches: Sequence[Batch]) -> list[Progress]:
    found = {batch.id: Progress(batch) for batch in batches}
    groups = BatchRow.objects.filter(batch__in=found).values_list("batch", "state", "thread__status")
    totals = groups.annotate(count=Count("*"), nanos=Sum("thread__cost_nanos"), unpriced=Sum("thread__unpriced_calls"))
    for batch_id, state, status, count, nanos, unpriced in totals:
        progress = found[batch_id]
        progress.counts[standing(state, status)] += count
        if state != RowState.REPEATED:
            progress.cost_nanos += int(nanos or 0)
            progress.unpriced_calls += unpriced or 0
    return list(found.values())
