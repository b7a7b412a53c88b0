"""What the pulses say, and what to do about it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from django.template.defaultfilters import pluralize

from workflow.engine import clock, restores
from workflow.engine.waking import BULK_QUEUE, QUEUE
from workflow.health.pulses import EVERY_SECONDS, SWEEPER, WORKER
from workflow.models import LostEffect, Pulse

SILENT_AFTER = timedelta(seconds=3.5 * EVERY_SECONDS)


class State(StrEnum):
    UP = "up"
    DOWN = "down"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    finding: str
    advice: str = ""  # what follows from a fault, and how to mend it; commands stand in `backticks`
    alive: int = 0  # processes
    seen_at: datetime | None = None

    @property
    def is_up(self) -> bool:
        return self.state is State.UP

    @property
    def advice_parts(self) -> list[tuple[str, bool]]:
        """Its words in turn, each with whether it is code."""
        return [(words, bool(index % 2)) for index, words in enumerate(self.advice.split("`"))]


def check_health() -> list[Check]:
    """Workers, sweeper and broker, and the database if it is an earlier copy. It never waits for the broker."""
    pulses = list(Pulse.objects.order_by("-seen_at"))
    since = clock.now() - SILENT_AFTER
    alive = [pulse for pulse in pulses if pulse.seen_at >= since]
    seen = {pulse.role: pulse.seen_at for pulse in reversed(pulses)}
    return [
        _workers([pulse for pulse in alive if pulse.role == WORKER], seen.get(WORKER)),
        _sweeper(sum(pulse.role == SWEEPER for pulse in alive), seen.get(SWEEPER)),
        _broker(alive),
        *check_restore(),
    ]


def check_restore() -> list[Check]:
    """Empty unless effects are held."""
    if not restores.unacknowledged():
        return []
    lost = LostEffect.objects.filter(restore__acknowledged=False).count()
    forgotten = f"It has no record of {lost:,} effect{pluralize(lost)} that started later. " if lost else ""
    advice = (
        f"{forgotten}Every effect waits for an admin at Reconcile, so that none is repeated. Find out what ran after "
        "the copy was made, and then run `vidima restored` to let new threads run."
    )
    return [Check("database", State.DOWN, "The database is an earlier copy", advice)]


def _workers(alive: list[Pulse], seen_at: datetime | None) -> Check:
    if not alive:
        advice = "No step runs, and nothing is lost. Start one with `vidima worker`, or everything with `vidima up`."
        return Check("workers", State.DOWN, "No worker is running", advice, seen_at=seen_at)
    for queue, work in ((QUEUE, "single threads"), (BULK_QUEUE, "batches")):
        if not any(queue in pulse.queues for pulse in alive):
            advice = f"They wait until one does. Start it with `vidima worker --queue {queue}`."
            return Check("workers", State.DOWN, f"No worker takes {work}", advice, len(alive), seen_at)
    return Check("workers", State.UP, f"{len(alive)} worker{pluralize(len(alive))}", "", len(alive), seen_at)


def _sweeper(alive: int, seen_at: datetime | None) -> Check:
    if not alive:
        advice = "Retries, deadlines, uploaded batches and crash recovery all wait. Start one with `vidima sweeper`."
        return Check("sweeper", State.DOWN, "No sweeper is running", advice, seen_at=seen_at)
    return Check("sweeper", State.UP, f"{alive} sweeper{pluralize(alive)}", "", alive, seen_at)


def _broker(alive: list[Pulse]) -> Check:
    if not alive:
        return Check("broker", State.UNKNOWN, "Broker not known", "Workers and sweepers report on it, once one runs.")
    if cut_off := [pulse.process for pulse in alive if not pulse.reaches_broker]:
        finding = "The broker does not answer" + ("" if len(cut_off) == len(alive) else f" {', '.join(cut_off)}")
        advice = "Threads wait, and go on by themselves when it is back. Start it, or check `CELERY_BROKER_URL`."
        return Check("broker", State.DOWN, finding, advice, seen_at=alive[0].seen_at)
    return Check("broker", State.UP, "Broker answers", seen_at=alive[0].seen_at)
