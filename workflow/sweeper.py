"""Work that apps ask the sweeper to do from time to time, such as sealing the log or sending mail.

Finds whatever is due in the database: leases and deadlines that ran out, and ready work that no message reached.
"""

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

logger = logging.getLogger("vidima.engine")


class PeriodicTask(NamedTuple):
    work: Callable[[], object]
    every_seconds: float


_periodic_tasks: list[PeriodicTask] = []


def add_periodic_task(work: Callable[[], object], *, every_seconds: float) -> None:
    """Call from an app's `ready`. Several sweepers may run the same chore at the same moment."""
    _periodic_tasks.append(PeriodicTask(work, every_seconds))


def start_periodic_tasks(stop: threading.Event) -> list[threading.Thread]:
    """A thread for each, so that a slow mail server holds up neither the sweeper nor another chore."""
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


TICK_SECONDS = 0.25
LAPSES_PER_TICK = 200
NUDGES_PER_LANE = 100
STALLED_SECONDS = 0.5
CHORE_GRACE_SECONDS = 2
LANES = (False, True)  # a query names both, so that the index, which starts with phase and lane, serves it

Due = tuple[UUID, str, datetime | None]


class Nudge(NamedTuple):
    at: float
    then_after: float


class Sweeper:
    def __init__(self) -> None:
        self._nudges: dict[Due, Nudge] = {}
        self._heads: dict[bool, tuple[Due, float]] = {}  # the oldest of each lane, and since when
        self._broken: dict[UUID, float] = {}  # threads that could not be changed, and when to try again

    def run(self, stop: threading.Event) -> None:
        tasks = start_periodic_tasks(stop)
        reachable_since = None
        while not stop.is_set():
            try:
                # After an outage, which is what a start may follow, workers get one lease to renew theirs.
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
            task.join(CHORE_GRACE_SECONDS)

    def sweep(self, *, leases: bool = True) -> None:
        lapsing = [Phase.REVIEW, Phase.WAITING, *([Phase.RUNNING] if leases else [])]
        if not _is_any_due([*lapsing, Phase.READY]):
            self._nudges.clear()
            return
        due = Branch.objects.filter(bulk__in=LANES, due_at__lte=clock.now())
        self._lapse(due.filter(phase__in=lapsing), leases)
        self._nudge(due.filter(phase=Phase.READY))

    def _lapse(self, due: QuerySet[Branch], leases: bool) -> None:
        self._broken = {thread_id: at for thread_id, at in self._broken.items() if at > time.monotonic()}
        for thread_id in set(
            due.exclude(thread_id__in=self._broken).values_list("thread_id", flat=True)[:LAPSES_PER_TICK]
        ):
            try:
                change(thread_id, partial(expire_due, leases=leases))
            except Exception as error:
                if connection.connection is None or not connection.is_usable():
                    raise
                # One damaged thread must not stop the sweeping of the rest.
                self._broken[thread_id] = time.monotonic() + config().lease_seconds
                logger.error("Thread %s could not be swept (%s).", thread_id, cause_of(error))

    def _nudge(self, ready: QuerySet[Branch]) -> None:
        """Send again for the oldest of each lane, ever more rarely, so that a long queue is not sent twice over."""
        if paused := list(Pause.objects.values_list("flow", flat=True)):
            ready = ready.exclude(thread__flow__in=paused)
        now, nudges = time.monotonic(), {}
        for bulk in LANES:
            oldest = ready.filter(bulk=bulk).order_by("due_at").values_list("thread_id", "path", "due_at", "step")
            stalled = None
            for thread_id, path, due_at, step in oldest[:NUDGES_PER_LANE]:
                nudge = self._nudges.get((thread_id, path, due_at), Nudge(now, then_after=1))
                if stalled is None:
                    stalled = self._is_stalled(bulk, (thread_id, path, due_at), now)
                # A first attempt has a message on its way, unless its lane has stopped moving. A back-off has none.
                if (step or stalled) and nudge.at <= now and broker.wake(thread_id, bulk=bulk):
                    nudge = Nudge(now + nudge.then_after, min(nudge.then_after * 2, config().lease_seconds))
                nudges[thread_id, path, due_at] = nudge
        self._nudges = nudges

    def _is_stalled(self, bulk: bool, oldest: Due, now: float) -> bool:
        known, since = self._heads.get(bulk, (None, now))
        self._heads[bulk] = oldest, since if known == oldest else now
        return now - self._heads[bulk][1] >= STALLED_SECONDS


def _is_any_due(phases: list[Phase]) -> bool:
    """In plain SQL, since it is all that an idle sweeper does."""
    where = f"phase IN ({', '.join(['%s'] * len(phases))}) AND bulk IN (%s, %s) AND due_at <= %s"
    now = connection.ops.adapt_datetimefield_value(clock.now())
    return bool(query(f"SELECT 1 FROM {table(Branch).name} WHERE {where} LIMIT 1", *map(str, phases), *LANES, now))
