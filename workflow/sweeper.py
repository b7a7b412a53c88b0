"""The sweeper expires leases and deadlines, re-enqueues ready work that has no message, and runs periodic tasks."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db import Error, connection
from django.db.models import QuerySet

from workflow import broker
from workflow.config import config
from workflow.errors import cause_of
from workflow.machine.attempts import expire_due
from workflow.machine.enums import Phase
from workflow.models import Branch, Pause
from workflow.signals import run_deferred
from workflow.store import clock
from workflow.store.sql import query, table
from workflow.store.transaction import change

TICK_SECONDS = 0.25
EXPIRIES_PER_TICK = 200
RESENDS_PER_QUEUE = 100
STALLED_SECONDS = 0.5
TASK_GRACE_SECONDS = 2
QUEUES = (False, True)  # values of `bulk`; a query lists both so that it can use the index on (phase, bulk)

logger = logging.getLogger("vidima.engine")


Due = tuple[UUID, str, datetime | None]


class Resend(NamedTuple):
    at: float
    then_after: float


class Sweeper:
    def __init__(self) -> None:
        self._resends: dict[Due, Resend] = {}
        self._heads: dict[bool, tuple[Due, float]] = {}  # the oldest of each queue, and since when
        self._broken: dict[UUID, float] = {}  # threads that could not be changed, and when to try again

    def run(self, stop: threading.Event) -> None:
        tasks = start_periodic_tasks(stop)
        reachable_since = None
        while not stop.is_set():
            try:
                # After a start or an outage, workers get the length of one lease to renew their leases.
                waited = 0.0 if reachable_since is None else time.monotonic() - reachable_since
                self.sweep(leases=waited >= config().lease_seconds)
                reachable_since = reachable_since or time.monotonic()
            except Error as error:
                if reachable_since:
                    logger.warning("The sweeper cannot use the database (%s).", cause_of(error))
                reachable_since = None
                connection.close()
            stop.wait(TICK_SECONDS)
        connection.close()
        for task in tasks:
            task.join(TASK_GRACE_SECONDS)

    def sweep(self, *, leases: bool = True) -> None:
        expiring = [Phase.REVIEW, Phase.WAITING, *([Phase.RUNNING] if leases else [])]
        if not _is_any_due([*expiring, Phase.READY]):
            self._resends.clear()
            return
        due = Branch.objects.filter(bulk__in=QUEUES, due_at__lte=clock.now())
        self._expire(due.filter(phase__in=expiring), leases)
        self._re_enqueue(due.filter(phase=Phase.READY))

    def _expire(self, due: QuerySet[Branch], leases: bool) -> None:
        self._broken = {thread_id: at for thread_id, at in self._broken.items() if at > time.monotonic()}
        for thread_id in set(
            due.exclude(thread_id__in=self._broken).values_list("thread_id", flat=True)[:EXPIRIES_PER_TICK]
        ):
            try:
                change(thread_id, partial(expire_due, leases=leases))
            except Exception as error:
                if connection.connection is None or not connection.is_usable():
                    raise
                # One damaged thread must not stop the sweeping of the rest.
                self._broken[thread_id] = time.monotonic() + config().lease_seconds
                logger.error("Thread %s could not be swept (%s).", thread_id, cause_of(error))

    def _re_enqueue(self, ready: QuerySet[Branch]) -> None:
        """Resend messages for the oldest branches of each queue, with back-off, so a long queue is not sent twice."""
        if paused := list(Pause.objects.values_list("flow", flat=True)):
            ready = ready.exclude(thread__flow__in=paused)
        now, resends = time.monotonic(), {}
        for bulk in QUEUES:
            oldest = ready.filter(bulk=bulk).order_by("due_at").values_list("thread_id", "path", "due_at", "step")
            stalled = None
            for thread_id, path, due_at, step in oldest[:RESENDS_PER_QUEUE]:
                resend = self._resends.get((thread_id, path, due_at), Resend(now, then_after=1))
                if stalled is None:
                    stalled = self._is_stalled(bulk, (thread_id, path, due_at), now)
                # A first attempt has a message on its way, unless its queue has stopped moving. A back-off has none.
                if (step or stalled) and resend.at <= now and broker.wake(thread_id, bulk=bulk):
                    resend = Resend(now + resend.then_after, min(resend.then_after * 2, config().lease_seconds))
                resends[thread_id, path, due_at] = resend
        self._resends = resends

    def _is_stalled(self, bulk: bool, oldest: Due, now: float) -> bool:
        known, since = self._heads.get(bulk, (None, now))
        self._heads[bulk] = oldest, since if known == oldest else now
        return now - self._heads[bulk][1] >= STALLED_SECONDS


def _is_any_due(phases: list[Phase]) -> bool:
    """In plain SQL, since it is all that an idle sweeper does."""
    where = f"phase IN ({', '.join(['%s'] * len(phases))}) AND bulk IN (%s, %s) AND due_at <= %s"
    now = connection.ops.adapt_datetimefield_value(clock.now())
    return bool(query(f"SELECT 1 FROM {table(Branch).name} WHERE {where} LIMIT 1", *map(str, phases), *QUEUES, now))


class PeriodicTask(NamedTuple):
    work: Callable[[], object]
    every_seconds: float


_periodic_tasks: list[PeriodicTask] = []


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
        try:
            task.work()
        except Exception as error:
            logger.error("%s failed (%s), and will run again.", task.work.__qualname__, cause_of(error))
            connection.close()
    connection.close()
