"""Starting a thread at each due time of a schedule, and pausing a schedule.

A schedule's row holds its next due time. That time is advanced in the transaction that starts its thread, and only if
it is still the one that was read, so any number of sweepers start each thread once.
"""

import logging
from datetime import datetime, timedelta
from typing import Any

from django.db import Error
from django.db.models import Q, QuerySet

from workflow.actions import start_thread
from workflow.definition.schedules import Schedule
from workflow.errors import InvalidInput, Refused, cause_of, is_failure
from workflow.machine.enums import Actor, checked_comment
from workflow.machine.reasons import Code, read
from workflow.models import StoredSchedule
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import KeyReused
from workflow.runtime.registry import newest_flows
from workflow.signing.canonical import timestamp
from workflow.store import clock
from workflow.store.transaction import bounded_transaction, installation_chain

PAUSED, RESUMED = "schedule.paused", "schedule.resumed"
STARTS_PER_TICK = 100  # of one schedule, so that catching up does not delay the others
RETRY_AFTER = timedelta(seconds=30)

logger = logging.getLogger("vidima.engine")


class Timer:
    """The periodic task. It stores its code's schedules once, so sweepers of two releases do not undo each other."""

    def __init__(self) -> None:
        self._flows: dict[str, Flow[Any]] | None = None  # those that have a schedule

    def tick(self) -> None:
        if self._flows is None:
            flows = newest_flows()
            for flow in flows.values():
                _store(flow)
            self._flows = {name: flow for name, flow in flows.items() if flow.schedules}
        now = clock.now()
        due = StoredSchedule.objects.filter(flow__in=self._flows, paused_at=None, next_due__lte=now)
        for row in due.filter(Q(failed_at=None) | Q(failed_at__lte=now - RETRY_AFTER)):
            flow = self._flows[row.flow]
            if schedule := flow.schedules.get(row.name):
                _catch_up(flow, schedule, row)


def _store(flow: Flow[Any]) -> None:
    StoredSchedule.objects.filter(flow=flow.name).exclude(name__in=flow.schedules).delete()
    for name, schedule in flow.schedules.items():
        timetable, now = schedule.timetable, clock.now()
        declared = {"cron": timetable.cron, "tz": timetable.tz}
        with bounded_transaction():
            row, _ = StoredSchedule.objects.select_for_update().get_or_create(
                flow=flow.name, name=name, defaults={**declared, "next_due": timetable.after(now)}
            )
            if row.timetable != timetable:
                # If it was already behind, it catches up from there by the new timetable.
                row.next_due = timetable.after(min(now, row.next_due - timedelta(seconds=1)))
            _row(flow.name, name).update(**declared, next_due=row.next_due, failed_at=None)


def _catch_up(flow: Flow[Any], schedule: Schedule, row: StoredSchedule) -> None:
    due = row.next_due
    for _ in range(STARTS_PER_TICK):
        if due > clock.now():
            return
        unchanged = _row(row.flow, row.name).filter(next_due=due, cron=row.cron, tz=row.tz, paused_at=None)
        following = row.timetable.after(due)
        try:
            if not _start(flow, schedule, due, unchanged, following):
                return
        except BaseException as error:
            if isinstance(error, Error) or not is_failure(error):
                raise
            unchanged.update(trouble=_trouble(flow, schedule, error), failed_at=clock.now())  # the due time stays
            logger.error("The schedule %s of %s could not start a thread (%s).", row.name, row.flow, cause_of(error))
            return
        due = following


def _trouble(flow: Flow[Any], schedule: Schedule, error: BaseException) -> str:
    """It holds only names from the flow's code, since an error's message may quote content."""
    if isinstance(error, InvalidInput) and (names := [name for name in error.problems if name in flow.fields]):
        return Code.INVALID_INPUTS(*names)
    return Code.NODE_FAILED(schedule.name, read(Code.RAISED(type(error).__name__)))


def _start(
    flow: Flow[Any], schedule: Schedule, due: datetime, unchanged: QuerySet[StoredSchedule], following: datetime
) -> bool:
    """Returns False if another sweeper or an operator has changed the row."""
    values = schedule.inputs(due) if schedule.when(due) else None  # the flow's own code, so no lock is held yet
    by = Actor(f"schedule:{schedule.name}", f"schedule {schedule.name}")
    with bounded_transaction():
        if not unchanged.update(next_due=following, trouble="", failed_at=None):
            return False
        if values is None:
            return True
        try:
            # After a restore, the key tells that this thread repeats one that the database has lost.
            start_thread(flow, values, by=by, key=f"{by.id}:{timestamp(due)}")
        except KeyReused:
            logger.info("The schedule %s of %s already has a thread for %s.", schedule.name, flow.name, timestamp(due))
    return True


def declared_schedules(flow: str = "") -> list[StoredSchedule]:
    """The stored schedules that the loaded flows declare, the next to be due first."""
    rows = [row for row in StoredSchedule.objects.order_by("next_due", "flow", "name") if flow in ("", row.flow)]
    flows = newest_flows() if rows else {}
    return [row for row in rows if row.flow in flows and row.name in flows[row.flow].schedules]


def pause_schedule(flow: str, name: str, *, by: Actor, reason: str) -> None:
    reason = checked_comment(reason, needed_for="Pausing")
    with bounded_transaction():
        if _locked(flow, name).paused_at:
            raise Refused(f"The schedule {name} is already paused.")
        _row(flow, name).update(paused_at=_record(PAUSED, flow, name, by, reason), paused_by_name=str(by))


def resume_schedule(flow: str, name: str, *, by: Actor, reason: str) -> None:
    """Due times that have passed start no thread."""
    reason = checked_comment(reason, needed_for="Resuming")
    with bounded_transaction():
        if not (row := _locked(flow, name)).paused_at:
            raise Refused(f"The schedule {name} is not paused.")
        next_due = row.timetable.after(_record(RESUMED, flow, name, by, reason))
        _row(flow, name).update(paused_at=None, paused_by_name="", next_due=next_due, trouble="", failed_at=None)


def _record(kind: str, flow: str, name: str, by: Actor, reason: str) -> datetime:
    with installation_chain() as chain:
        return chain.append(kind, by, {"flow": flow, "schedule": name, "reason_ref": chain.put_blob(reason)}).at


def _locked(flow: str, name: str) -> StoredSchedule:
    if (row := _row(flow, name).select_for_update().first()) is None:
        raise Refused(f"{flow} has no schedule called {name!r}. A new one appears once the sweeper has loaded it.")
    return row


def _row(flow: str, name: str) -> QuerySet[StoredSchedule]:
    return StoredSchedule.objects.filter(flow=flow, name=name)
