"""The sweeper expires leases and deadlines, re-enqueues ready work that has no message, and runs periodic tasks."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db import Error, connection
from django.db.models import QuerySet

from workflow import broker
from workflow.config import config
from workflow.errors import cause_of
from workflow.machine.attempts import expire_due
from workflow.machine.enums import Phase, Priority
from workflow.machine.limits import ask_again
from workflow.models import Branch, ProcessHeartbeat
from workflow.scheduler import Lane, Ready, oldest_ready, queues_in_use
from workflow.signals import run_deferred
from workflow.store import clock, limits
from workflow.store.pool import Pool
from workflow.store.sql import placeholders, query, table
from workflow.store.transaction import bounded_transaction, change, is_lock_timeout, lock_free_threads

TICK_SECONDS = 0.25
EXPIRIES_PER_TICK = 200
STALLED_SECONDS = 0.5
LOCKED_SECONDS = 1  # before a locked thread is tried again
TASK_GRACE_SECONDS = 2
MIN_PAUSE_SECONDS = 0.02
STRANDED_SECONDS = 2  # between searches for waiters that are stranded in a limit's line

logger = logging.getLogger("vidima.engine")


class Resend(NamedTuple):
    at: float
    then_after: float


class Sweeper:
    def __init__(self) -> None:
        self._resends: dict[Ready, Resend] = {}
        self._heads: dict[Lane, tuple[Ready, float]] = {}  # the oldest of each lane, and since when
        self._skipped: dict[UUID, float] = {}  # threads that were locked or damaged, and when to try again
        self._stranded_at = 0.0

    def run(self, stop: threading.Event) -> None:
        tasks = start_periodic_tasks(stop)
        reachable_since, sweep_at = None, 0.0
        while not stop.is_set():
            pause = TICK_SECONDS
            try:
                # After a start or an outage, workers get the length of one lease to renew their leases.
                waited = 0.0 if reachable_since is None else time.monotonic() - reachable_since
                leases = waited >= config().lease_seconds
                if sweep_at <= time.monotonic():
                    self.sweep(leases=leases)
                    sweep_at = time.monotonic() + TICK_SECONDS
                # A rate's permits come free between ticks too.
                pause = max(min(self.sweep_limits(leases=leases), sweep_at - time.monotonic()), MIN_PAUSE_SECONDS)
                reachable_since = reachable_since or time.monotonic()
            except Error as error:
                if reachable_since:
                    logger.warning("The sweeper cannot use the database (%s).", cause_of(error))
                reachable_since = None
                connection.close()
            stop.wait(pause)
        connection.close()
        for task in tasks:
            task.join(TASK_GRACE_SECONDS)

    def sweep(self, *, leases: bool = True) -> None:
        expiring = [Phase.REVIEW, Phase.WAITING, *([Phase.RUNNING] if leases else [])]
        if not _is_any_due([*expiring, Phase.READY]):
            self._resends.clear()
            return
        if _is_any_due(expiring):
            self._expire(Branch.objects.filter(phase__in=expiring, due_at__lte=clock.now()), leases)
        resends: dict[Ready, Resend] = {}
        for queue in queues_in_use():
            for priority in Priority:
                resends |= self._re_enqueue(Lane(queue, priority))
        self._resends = resends

    def sweep_limits(self, *, leases: bool = True) -> float:
        """Returns the seconds until the next permit comes free."""
        try:
            if self._stranded_at <= time.monotonic():
                began, has_stranded = time.monotonic(), limits.has_stranded()
                # With very many waiters, the search must not take more than a twentieth of the sweeper's time.
                self._stranded_at = began + max(STRANDED_SECONDS, 20 * (time.monotonic() - began))
                if has_stranded:
                    with bounded_transaction(lock_seconds=LOCKED_SECONDS):
                        limits.clear_stranded()
            if (seconds := limits.seconds_to_next_expiry(leases=leases)) > 0:
                return seconds
            with bounded_transaction(lock_seconds=LOCKED_SECONDS):
                limits.expire(leases=leases)
        except Error as error:
            if not is_lock_timeout(error):
                raise
            logger.warning("The limits are locked by another process; the sweeper will try again.")
        return 0

    def _expire(self, due: QuerySet[Branch], leases: bool) -> None:
        self._skipped = {thread_id: at for thread_id, at in self._skipped.items() if at > time.monotonic()}
        for thread_id in set(
            due.exclude(thread_id__in=self._skipped).values_list("thread_id", flat=True)[:EXPIRIES_PER_TICK]
        ):
            try:
                with bounded_transaction():
                    if lock_free_threads([thread_id]):
                        change(thread_id, partial(expire_due, leases=leases))
                    else:
                        self._skipped[thread_id] = time.monotonic() + LOCKED_SECONDS
            except Exception as error:
                if connection.connection is None or not connection.is_usable():
                    raise
                # One damaged thread must not stop the sweeping of the rest.
                self._skipped[thread_id] = time.monotonic() + config().lease_seconds
                logger.error("Thread %s could not be swept (%s).", thread_id, cause_of(error))

    def _re_enqueue(self, lane: Lane) -> dict[Ready, Resend]:
        """Resend messages for the lane's oldest branches, with back-off, so a long queue is not sent twice."""
        now, oldest = time.monotonic(), oldest_ready(lane)
        resends = {ready: self._resends.get(ready, Resend(now, then_after=1)) for ready in oldest}
        stalled = bool(oldest) and self._is_stalled(lane, oldest[0], now)
        # A first attempt has a message on its way, unless its lane has stopped moving. A back-off has none.
        due = [ready for ready in oldest if (ready.step or stalled) and resends[ready].at <= now]
        # Each message for a locked thread would keep one more of a worker's slots waiting.
        free = lock_free_threads(ready.thread_id for ready in due)
        for ready in due:
            if ready.thread_id in free and broker.wake(ready.thread_id, *lane):
                pause = resends[ready].then_after
                resends[ready] = Resend(now + pause, min(pause * 2, config().lease_seconds))
        return resends

    def _is_stalled(self, lane: Lane, oldest: Ready, now: float) -> bool:
        known, since = self._heads.get(lane, (None, now))
        self._heads[lane] = oldest, since if known == oldest else now
        return now - self._heads[lane][1] >= STALLED_SECONDS


def _is_any_due(phases: list[Phase]) -> bool:
    """In plain SQL, since it is all that an idle sweeper does."""
    where = f"phase IN ({placeholders(phases)}) AND due_at <= %s"
    now = connection.ops.adapt_datetimefield_value(clock.now())
    return bool(query(f"SELECT 1 FROM {table(Branch).name} WHERE {where} LIMIT 1", *map(str, phases), now))


class LineRenewal:
    """A periodic task. When a process has started or stopped, a deploy may have raised or removed a limit.

    Those who wait in a line hold the old definition, so each then asks once more.
    """

    def __init__(self) -> None:
        self._processes: set[str] | None = None
        self._after = self._up_to = 0  # the ids of the permits that are still to be asked for again

    def tick(self) -> None:
        processes = set(ProcessHeartbeat.alive(clock.now()).values_list("process", flat=True))
        if processes != self._processes:
            self._processes, self._after, self._up_to = processes, 0, limits.newest_waiter()
        while self._after < self._up_to:
            permits = limits.waiters(after=self._after, up_to=self._up_to, limit=EXPIRIES_PER_TICK)
            for each in permits:
                self._after = each.id  # first, so that a damaged thread does not stop the others
                change(each.thread_id, partial(ask_again, path=each.path))
            self._after = self._after if permits else self._up_to


class PeriodicTask(NamedTuple):
    work: Callable[[], object]
    every_seconds: float


_periodic_tasks: list[PeriodicTask] = []
_task_pool = Pool()  # most tasks take milliseconds, so they need no connection each


def add_periodic_task(work: Callable[[], object], *, every_seconds: float) -> None:
    """Call from an app's `ready`. Several sweepers may run the same task at the same moment."""
    _periodic_tasks.append(PeriodicTask(work, every_seconds))


def start_periodic_tasks(stop: threading.Event) -> list[threading.Thread]:
    """A thread for each, so that a slow mail server delays neither the sweeper nor another task."""
    run_deferred()
    threads = [threading.Thread(target=_repeat, args=(task, stop), daemon=True) for task in _periodic_tasks]
    for thread in threads:
        thread.start()
    return threads


def _repeat(task: PeriodicTask, stop: threading.Event) -> None:
    while not stop.wait(task.every_seconds):
        with _task_pool.borrowed():
            try:
                task.work()
            except Exception as error:
                logger.error("%s failed (%s), and will run again.", task.work.__qualname__, cause_of(error))
                connection.close()
        _task_pool.close_idle()
    _task_pool.close_idle(0)
