"""The leases of the jobs that this process runs: renewing them, enforcing their time limits, and ending them."""

import ctypes
import faulthandler
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, Error, connection, connections
from django.db.models import QuerySet

from workflow.config import config
from workflow.errors import Refused, TimedOut, cause_of
from workflow.machine.attempts import lose_process, time_out
from workflow.machine.enums import Phase
from workflow.machine.steps import Job
from workflow.models import Branch
from workflow.store import clock, lending, limits
from workflow.store.pool import LOCK_SECONDS, pool
from workflow.store.transaction import bounded_transaction, change, change_state

RENEWALS_PER_LEASE = 4
BEAT_SECONDS = 0.2
REPEAT_SECONDS = 0.25  # between interruptions by signal
INTERRUPT_GRACE_SECONDS = 1  # for interrupted code to unwind and report by itself
STDERR = 2  # Celery replaces sys.stderr with an object that has no descriptor

logger = logging.getLogger("vidima.engine")


class Heartbeat(ctypes.Structure):
    """A pool keeps this in shared memory, so it can be read while C code holds the process's interpreter lock."""

    _fields_ = (("beats", ctypes.c_uint64), ("overdue_at", ctypes.c_double))
    beats: int
    overdue_at: float  # the earliest among the running jobs, on the monotonic clock


@dataclass(eq=False)
class _Lease:
    job: Job
    busy: threading.Lock
    on_stuck: Callable[[], None] | None
    began: float  # on the monotonic clock, like the times below
    overdue_at: float  # infinite once the time-out is being recorded
    renew_until: float  # the lease outlasts the timeout, so that the time-out is on record before it ends
    interrupt_at: float = math.inf
    thread: int = field(default_factory=threading.get_ident)


class Keeper:
    """Keeps the leases of one process, so that a lease expires only if its worker is lost."""

    def __init__(self) -> None:
        self._empty()
        os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._leases: set[_Lease] = set()
        self._workers: dict[str, tuple[UUID, float]] = {}  # by name: its thread, and when it began
        self._heartbeat: Heartbeat | None = None
        self._is_supervised = False

    def start(self, heartbeat: Heartbeat | None = None) -> Heartbeat:
        """A pool passes the heartbeat that it watches."""
        with self._lock:
            if self._heartbeat is None:
                self._is_supervised = heartbeat is not None
                self._heartbeat = heartbeat or Heartbeat(0, math.inf)
                # Two threads, since time limits must hold while the database does not answer.
                threading.Thread(target=self._watch, args=(self._heartbeat,), name="vidima-watch", daemon=True).start()
                threading.Thread(target=self._renew_forever, name="vidima-leases", daemon=True).start()
            return self._heartbeat

    @contextmanager
    def driving(self, thread_id: UUID, worker: str) -> Iterator[None]:
        """Renew this worker's lease in the block, also while a result waits for its turn to be committed."""
        if self._heartbeat is None:
            self.start()
        with self._lock:
            self._workers[worker] = thread_id, time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                del self._workers[worker]

    @contextmanager
    def keeping(self, job: Job, *, busy: threading.Lock, on_stuck: Callable[[], None] | None) -> Iterator[_Lease]:
        """Watch a job's code. `on_stuck` is called if the block is still running once its time-out is on record."""
        heartbeat, now = self._heartbeat or self.start(), time.monotonic()
        grace = INTERRUPT_GRACE_SECONDS if on_stuck or _is_main_thread() else 0
        overdue_at = now + job.node.limits.timeout_seconds + grace
        lease = _Lease(job, busy, on_stuck, now, overdue_at, overdue_at + config().lease_seconds)
        with self._lock:
            self._leases.add(lease)
            heartbeat.overdue_at = min(heartbeat.overdue_at, overdue_at)
        # With no pool to watch this process, a thread in C ends it if it is too blocked to record the time-out.
        has_watchdog = on_stuck is not None and not self._is_supervised
        if has_watchdog:
            faulthandler.dump_traceback_later(overdue_at - now + INTERRUPT_GRACE_SECONDS, file=STDERR, exit=True)
        try:
            yield lease
        finally:
            if has_watchdog:
                faulthandler.cancel_dump_traceback_later()
            with self._lock:
                self._leases.remove(lease)
                if not self._leases:
                    heartbeat.overdue_at = math.inf

    @contextmanager
    def time_limit(self, lease: _Lease) -> Iterator[None]:
        """Raise `TimedOut` in the block at the job's timeout, but not while the job is `busy` with the database.

        In the main thread a signal does that, and also ends a system call. Another thread gets the exception when it
        next runs Python code, and only in a process that can be replaced if it does not.
        """
        seconds = lease.job.node.limits.timeout_seconds
        if _is_main_thread():
            with _alarm(seconds, unless=lease.busy.locked):
                yield
            return
        if lease.on_stuck:
            lease.interrupt_at = lease.began + seconds
        try:
            yield
        finally:
            with self._lock:
                lease.interrupt_at = math.inf

    def _watch(self, heartbeat: Heartbeat) -> None:
        while True:
            heartbeat.beats += 1
            time.sleep(BEAT_SECONDS)
            now = time.monotonic()
            with self._lock:
                for lease in self._leases:
                    if lease.interrupt_at <= now:
                        _interrupt(lease)
                overdue = [lease for lease in self._leases if lease.overdue_at <= now]
                for lease in overdue:
                    lease.overdue_at = math.inf
                heartbeat.overdue_at = min((lease.overdue_at for lease in self._leases), default=math.inf)
            for lease in overdue:
                # In a thread of its own: it waits for a row's lock, and the other leases must not wait with it.
                threading.Thread(target=self._time_out, args=(lease,), name="vidima-time-out", daemon=True).start()

    def _time_out(self, lease: _Lease) -> None:
        if lease.on_stuck and not self._is_supervised:
            faulthandler.cancel_dump_traceback_later()
        with pool.borrowed():
            try:
                change(lease.job.thread_id, partial(time_out, job=lease.job), lock_seconds=LOCK_SECONDS)
            except (Error, Refused) as error:
                logger.warning("A time-out could not be recorded (%s); trying again.", cause_of(error))
                lease.overdue_at = time.monotonic() + INTERRUPT_GRACE_SECONDS
                connection.close()
                return
        with lease.busy:  # a reply that was paid for may be on its way to the database
            if lease.on_stuck and lease in self._leases:
                lease.on_stuck()

    def _renew_forever(self) -> None:
        connections[DEFAULT_DB_ALIAS] = lending.usual_connection()
        renewed_at = time.monotonic()
        while True:
            interval = config().lease_seconds / RENEWALS_PER_LEASE
            time.sleep(min(interval / 2, 1))
            for expire in _caches:
                expire()
            now = time.monotonic()
            workers, holders = self.held_since(now - interval)
            if not (workers or holders):
                connection.close()  # only now, since a new connection costs the server more than many renewals
            elif now - renewed_at >= interval:
                renewed_at = now
                held = Branch.objects.filter(thread_id__in=workers.values(), worker__in=workers, phase=Phase.RUNNING)
                _renew(held, holder__in=holders)

    def held_since(self, moment: float) -> tuple[dict[str, UUID], list[str]]:
        """The workers that began by then, each with its thread, and the holders of their permits."""
        with self._lock:
            workers = {name: thread for name, (thread, began) in self._workers.items() if began <= moment}
            # Permits last past a job's timeout, since its code may still be using what the limit protects.
            holders = [each.job.holder for each in self._leases if each.job.worker in workers or each.began <= moment]
            for lease in self._leases:
                if time.monotonic() >= lease.renew_until:
                    workers.pop(lease.job.worker, None)
        return workers, holders


keeper = Keeper()
_caches: list[Callable[[], None]] = [pool.close_idle, lending.close_idle]


def expire_regularly(expire: Callable[[], None]) -> None:
    """Have a cache expired about once a second, in each process that has run a job."""
    _caches.append(expire)


def renew_for(process: str) -> None:
    """Renew the leases of a process that is alive and cannot do so itself."""
    _renew(_held_by(process), holder__startswith=process)
    connection.close()


def end_for(process: str, *, ran_one_job: bool) -> None:
    """End the jobs of a process that has died, so that they need not wait for their leases to expire."""
    rule = partial(lose_process, process=process, ran_one_job=ran_one_job)
    try:
        for thread_id in set(_held_by(process).values_list("thread_id", flat=True)):
            try:
                change_state(thread_id, rule, lock_seconds=LOCK_SECONDS)
            except (Error, Refused) as error:
                if connection.connection is None or not connection.is_usable():
                    raise
                logger.warning("Thread %s waits for its lease to expire (%s).", thread_id, cause_of(error))
    except Error as error:
        logger.warning("The jobs of a lost process wait for their leases to expire (%s).", cause_of(error))
    finally:
        connection.close()


def _held_by(process: str) -> QuerySet[Branch]:
    return Branch.objects.filter(phase=Phase.RUNNING, due_at__isnull=False, worker__startswith=process)


def _renew(held: QuerySet[Branch], **permits: object) -> None:
    """One transaction for any number of leases. It skips a branch that is locked, and one that was just revoked."""
    try:
        due_at = clock.now() + timedelta(seconds=config().lease_seconds)
        with bounded_transaction():
            workers = list(held.select_for_update(skip_locked=True).values_list("worker", flat=True))
            held.filter(worker__in=workers).update(due_at=due_at)
            limits.renew(**permits)
    except Exception as error:  # the thread that renews must outlive any error
        logger.warning("A lease could not be extended (%s).", cause_of(error))
        connection.close()


def _interrupt(lease: _Lease) -> None:
    if lease.busy.acquire(blocking=False):
        lease.interrupt_at = math.inf  # only once, so that it cannot also interrupt the engine's cleaning up
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(lease.thread), ctypes.py_object(TimedOut))
        lease.busy.release()


@contextmanager
def _alarm(seconds: float, *, unless: Callable[[], bool]) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        if armed and not unless():
            raise TimedOut

    armed = True
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, REPEAT_SECONDS)
    try:
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
