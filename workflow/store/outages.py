"""Pauses a provider's model for all workers when it refuses a call as busy, and lets calls return gradually.

While an endpoint has an `Outage` row, each call needs a permit. A refusal removes all permits. After a wait, a few are
given out as probes, and each answer gives two more, so the calls in flight double until nobody waits.
"""

import math
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from workflow.config import config
from workflow.machine.outages import Turn, probe_interval
from workflow.machine.wording import sentence
from workflow.models import Outage
from workflow.store import clock
from workflow.store.sql import query, table
from workflow.store.transaction import bounded_transaction
from workflow.text import duration

PROBES = 2
REREAD_SECONDS = 0.5  # how long a process may be unaware of a pause that another began
TURN_GAP = timedelta(milliseconds=20)  # so that at most 50 waiting branches a second look again, however many wait
# An outage ends once nobody has waited for this long.
QUIET_AFTER_ANSWER, QUIET_WITHOUT_ANSWER = timedelta(seconds=5), timedelta(minutes=2)

# The endpoints that have a row, so that a call to any other needs no query.
_known: frozenset[str] = frozenset()
_read_at = -math.inf


class OutageState(StrEnum):
    PAUSED = "paused"
    RECOVERING = "recovering"
    PAST_CEILING = "past_ceiling"


class OutageReport(NamedTuple):
    """What the dashboard, `doctor` and the metrics say about an outage."""

    endpoint: str
    state: OutageState
    since: datetime
    finding: str
    advice: str


def current_outages() -> list[OutageReport]:
    now = clock.now()
    return [_report(outage, now) for outage in Outage.objects.order_by("endpoint") if not _has_ended(outage, now)]


def _report(outage: Outage, now: datetime) -> OutageReport:
    name, cause = outage.endpoint, f"A call {sentence(outage.reason)}."
    if _is_past_ceiling(outage, now):
        state, finding = OutageState.PAST_CEILING, f"{name} has not answered for {duration(_ceiling())}"
        advice = f"{cause} Threads no longer wait for it, and may fail. Retry them once it answers."
    elif outage.failing_since or now < outage.resume_at:
        state, finding = OutageState.PAUSED, f"Calls to {name} are paused"
        left = duration((outage.failing_since or now) + _ceiling() - now)
        advice = f"{cause} Threads wait for up to {left} more, and continue by themselves when it answers."
    else:
        state, finding = OutageState.RECOVERING, f"{name} answers again"
        advice = "The threads that waited for it are continuing, a few at first."
    return OutageReport(name, state, outage.since, finding, advice)


class DatabaseOutages:
    """Lock an outage after a thread, never before."""

    def __init__(self, run: Callable[[Callable[[], Any]], Any] = lambda work: work()) -> None:
        """`run` calls a function with a database connection."""
        self._run = run

    def admit(self, endpoint: str) -> bool:
        return not self._is_known(endpoint) or bool(self._run(partial(_admit, endpoint)))

    def refused(self, endpoint: str, reason: str, *, retry_after: float) -> bool:
        global _known
        if not config().max_outage_seconds:
            return False
        _known |= {endpoint}
        return bool(self._run(partial(_record_refusal, endpoint, reason, retry_after)))

    def answered(self, endpoint: str, *, took: float) -> None:
        if endpoint in _known:
            self._run(partial(_record_answer, endpoint, took))

    def next_turn(self, endpoints: Collection[str]) -> Turn | None:
        return _next_turn(endpoints)  # a rule calls this, and already has a connection

    def _is_known(self, endpoint: str) -> bool:
        global _known, _read_at
        if time.monotonic() - _read_at > REREAD_SECONDS:
            _read_at = time.monotonic()
            rows = self._run(lambda: query(f"SELECT endpoint FROM {table(Outage).name}"))
            _known = frozenset(name for (name,) in rows)
        return endpoint in _known


def _admit(endpoint: str) -> bool:
    with bounded_transaction():
        outage, now = _locked(endpoint), clock.now()
        if outage is None or _is_past_ceiling(outage, now):
            return True
        if not _has_permit(outage, now):
            return False
        if not outage.permits:  # also replaces the permits of workers that were killed
            outage.permits, outage.probe_at = PROBES, now + _probe_interval(outage, now)
        outage.permits -= 1
        outage.save()
        return True


def _record_refusal(endpoint: str, reason: str, retry_after: float) -> bool:
    with bounded_transaction():
        now = clock.now()
        while (outage := _locked(endpoint)) is None:
            times = dict.fromkeys(["since", "refused_at", "resume_at", "probe_at", "release_at", "last_turn"], now)
            Outage.objects.bulk_create([Outage(endpoint=endpoint, **times)], ignore_conflicts=True)
        outage.reason, outage.refused_at, outage.permits = reason, now, 0
        outage.failing_since = outage.failing_since or now
        wait = max(_probe_interval(outage, now), timedelta(seconds=min(retry_after, config().max_outage_seconds)))
        outage.resume_at = outage.probe_at = max(outage.resume_at, min(now + wait, outage.failing_since + _ceiling()))
        outage.save()
        return not _is_past_ceiling(outage, now)


def _record_answer(endpoint: str, took: float) -> None:
    with bounded_transaction():
        if outage := _locked(endpoint):
            # A call that was sent before the last refusal does not show that there is room for more.
            outage.permits += 2 if clock.now() - timedelta(seconds=took) >= outage.refused_at else 1
            outage.failing_since = None
            outage.save()


def _next_turn(endpoints: Collection[str]) -> Turn | None:
    with bounded_transaction():
        outages, now = [outage for endpoint in sorted(endpoints) if (outage := _locked(endpoint))], clock.now()
        if len(outages) < len(endpoints) or any(_is_past_ceiling(outage, now) for outage in outages):
            return None
        for outage in outages:
            if _has_permit(outage, now) and now >= outage.release_at:
                # A branch takes its permit only when it makes its call. Spacing keeps many from starting for one.
                outage.release_at = now + _look_interval() / max(outage.permits, PROBES)
                outage.save()
                return None
        outage = min(outages, key=partial(_turn_at, now=now))
        outage.last_turn = _turn_at(outage, now)
        outage.save()
        return Turn(outage.last_turn, outage.endpoint)


def _turn_at(outage: Outage, now: datetime) -> datetime:
    # A call in flight may be answered at any moment, so the branch does not wait for the next probe.
    return max(outage.resume_at if now < outage.resume_at else now + _look_interval(), outage.last_turn + TURN_GAP)


def _look_interval() -> timedelta:
    return timedelta(seconds=config().backoff_seconds / 2)


def _locked(endpoint: str) -> Outage | None:
    outage = Outage.objects.select_for_update().filter(endpoint=endpoint).first()
    if outage and _has_ended(outage, clock.now()):
        outage.delete()
        return None
    return outage


def _has_permit(outage: Outage, now: datetime) -> bool:
    return now >= outage.resume_at and (outage.permits > 0 or now >= outage.probe_at)


def _is_past_ceiling(outage: Outage, now: datetime) -> bool:
    return outage.failing_since is not None and now >= outage.failing_since + _ceiling()


def _has_ended(outage: Outage, now: datetime) -> bool:
    quiet = QUIET_WITHOUT_ANSWER if outage.failing_since else QUIET_AFTER_ANSWER
    return now > max(outage.refused_at, outage.probe_at, outage.last_turn) + quiet


def _probe_interval(outage: Outage, now: datetime) -> timedelta:
    return timedelta(seconds=probe_interval((now - (outage.failing_since or now)).total_seconds()))


def _ceiling() -> timedelta:
    return timedelta(seconds=config().max_outage_seconds)
