"""What a worker does with a message: it drives one thread, renews its leases, and enforces its time limits."""

import logging
import math
import mmap
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypeVar
from uuid import UUID

from django.db import Error, InterfaceError, OperationalError, connection

from workflow import tracing
from workflow.config import config
from workflow.errors import KeyRetired, LeaseRevoked, Refused, TimedOut, cause_of
from workflow.machine import effects
from workflow.machine.attempts import claim, owner, postpone, time_out
from workflow.machine.chain import EventRecord
from workflow.machine.enums import WORKER, JobKind, Phase
from workflow.machine.patches import PatchRef
from workflow.machine.state import CallRecord, ThreadState
from workflow.machine.steps import Job, Worker
from workflow.models import Branch, Call, Event, Step
from workflow.runtime.cache import StateCache
from workflow.runtime.executor import Executor, drive, worker_for
from workflow.scheduler import scheduler
from workflow.signing.keys import Keyring, keyed_hash, keyring
from workflow.store import blobs, clock, limits, queries, restores, snapshots
from workflow.store.keys import checked_secret
from workflow.store.outages import DatabaseOutages
from workflow.store.pool import pool
from workflow.store.queries import NoSuchThread, code_for, is_current, load_state, records
from workflow.store.transaction import apply, change, change_state, commit

logger = logging.getLogger("vidima.engine")

REPEAT_SECONDS = 0.25
MAX_RECONNECT_SECONDS = 2
IDLE_IN_TRANSACTION = "25P03"  # SQLSTATE: PostgreSQL ended the session of a frozen worker
LIMIT_EXCEEDED = "54"  # SQLSTATE class: not retryable
T = TypeVar("T")

RENEWALS_PER_LEASE = 4
MAX_SLEEP_SECONDS = 0.25
INTERRUPT_GRACE_SECONDS = 2  # for code that a signal interrupts to unwind and report by itself


class Flag:
    """A byte shared across a fork. It has no lock that a killed process could leave held."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._byte[0] = 1

    def is_set(self) -> bool:
        return self._byte[0] == 1


stopping = Flag()  # tells every process of a worker's pool to claim no more jobs


def drive_thread(thread_id: UUID) -> None:
    """Run what is due in a thread, for one time slice. Where nothing is due, nothing happens."""
    if stopping.is_set():
        return
    store, name = DatabaseStore(thread_id), f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
    slice_ends = time.monotonic() + config().slice_seconds

    def begin(state: ThreadState) -> tuple[Executor, Worker, Job | None] | None:
        if (flow := code_for(state.thread.definition_id)) is None:
            postpone(state)
            return None
        executor = Executor(flow, store)
        worker = worker_for(executor, name, scheduler.queues)
        return executor, worker, claim(state, worker)

    try:
        if begun := store.change(begin):
            drive(*begun, may_go_on=lambda: not stopping.is_set() and time.monotonic() < slice_ends)
    except NoSuchThread:
        logger.info("Dropped a message for thread %s, which has expired or is in another database.", thread_id)


class DatabaseStore:
    """A worker's access to one thread. It caches the state between commits, and reconnects after an outage.

    It borrows a connection for each operation, and holds none while a node's code runs.
    """

    cache = StateCache()  # one for the process

    def __init__(self, thread_id: UUID) -> None:
        self.thread_id = thread_id
        self.outages = DatabaseOutages(self._retry_on_disconnect)
        self._input_ref = ""
        self._state: ThreadState | None = None
        self._busy = threading.Lock()  # a node may make calls from several threads

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        try:
            return self._retry_on_disconnect(lambda: self._change(rule))
        except KeyRetired:  # between signing and committing, so sign again with the new key
            return self._retry_on_disconnect(lambda: self._change(rule))

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        with _keep_leased(job):
            if job.node.is_effect and job.task == JobKind.ATTEMPT:
                self._admit(job)
            with time_limit(job.node.limits.timeout_seconds, unless=self._busy.locked), tracing.within_attempt(job):
                yield

    def patches_by(self, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_by(self.thread_id, nodes, up_to=up_to, limit=limit))

    def patches_at(self, places: Collection[str]) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_at(self.thread_id, places))

    def patches_under(self, place: str) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_under(self.thread_id, place))

    def blobs(self, digests: Collection[str]) -> dict[str, bytes]:
        return self._retry_on_disconnect(lambda: blobs.read_all(self.thread_id, digests))

    def blob(self, digest: str) -> bytes:
        return self._retry_on_disconnect(lambda: blobs.read(self.thread_id, digest))

    def snapshot(self, field: str) -> bytes | None:
        return self._retry_on_disconnect(lambda: snapshots.read(self.thread_id, field))

    def save_snapshot(self, field: str, body: bytes) -> None:
        self._retry_on_disconnect(lambda: snapshots.write(self.thread_id, field, body))

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]:
        calls = Call.objects.filter(thread_id=self.thread_id, step__in=steps).order_by("number")
        return self._retry_on_disconnect(lambda: records(CallRecord, calls))

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]:
        found = Step.objects.filter(thread_id=self.thread_id, number__in=steps)
        return self._retry_on_disconnect(lambda: dict(found.values_list("number", "node")))

    def calls_at(self, place: str) -> list[CallRecord]:
        attempts = Step.objects.filter(thread_id=self.thread_id, place=place)
        return self.calls_of(self._retry_on_disconnect(lambda: list(attempts.values_list("number", flat=True))))

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        events = Event.objects.filter(chain=self.thread_id, kind__in=kinds).order_by("seq")
        return self._retry_on_disconnect(lambda: records(EventRecord, events))

    def events_at(self, seqs: Collection[int]) -> list[EventRecord]:
        return self._retry_on_disconnect(lambda: queries.events_at(self.thread_id, seqs))

    def starts_with_approval(self, opened: int) -> list[EventRecord]:
        return self._retry_on_disconnect(lambda: queries.starts_with_approval(self.thread_id, opened))

    def keys(self) -> Keyring:
        return keyring()

    def keyed_hash(self, text: str) -> str:
        return keyed_hash(self._retry_on_disconnect(checked_secret), text)

    def _admit(self, job: Job) -> None:
        """Write the effect's mark, or give the effect to an admin if a restored database could repeat it."""
        if not (reason := self._retry_on_disconnect(lambda: restores.admit(job))):
            return

        def hold(state: ThreadState) -> None:
            if branch := owner(state, job):
                effects.hold(state, branch, reason, by=WORKER)

        self._state = None  # it may hold commits that the database has lost
        self.change(hold)
        raise LeaseRevoked

    def _change(self, rule: Callable[[ThreadState], T]) -> T:
        # It is cached again only after a commit, because a rule that raises leaves the state half changed.
        state, self._state = self._state, None
        if not self._input_ref:
            state = load_state(self.thread_id, lock=False)
            self._input_ref = state.thread.input_ref
        # The cached state is nearly always current, unless other workers run branches of the same thread.
        if state is not None and len(state.in_phase(Phase.RUNNING)) <= 1:
            try:
                outcome = apply(state, rule)
            except (Exception, LeaseRevoked):
                # An error that came from a stale state is not real, so the rule runs again below.
                if is_current(self.thread_id, state.thread.revision):
                    raise
            else:
                if not state.changeset.is_empty and commit(state):
                    self._state = state
                    return outcome
        self._state, outcome = change_state(self.thread_id, rule)
        return outcome

    def _retry_on_disconnect(self, work: Callable[[], T]) -> T:
        """Retry until the database is reachable, so the result is not lost."""
        pause = 0.05
        with self._busy:
            while True:
                with pool.borrowed():
                    try:
                        return work()
                    except Error as error:
                        if connection.in_atomic_block or not _is_lost_connection(error):
                            raise
                        logger.warning("The database cannot be used (%s); trying again.", cause_of(error))
                        connection.close()
                time.sleep(pause)
                pause = min(pause * 2, MAX_RECONNECT_SECONDS)


def _is_lost_connection(error: Error) -> bool:
    state = getattr(error.__cause__, "sqlstate", None) or ""
    if state.startswith(LIMIT_EXCEEDED):
        return False
    return isinstance(error, OperationalError | InterfaceError) or state == IDLE_IN_TRANSACTION


@dataclass
class _Lease:
    job: Job
    began: float  # on the monotonic clock
    overdue_at: float  # infinite once the time-out is being recorded
    renew_until: float  # the lease outlasts the timeout, so that the time-out is on record before it ends


_leases: dict[int, _Lease] = {}
_heartbeat_pid: int | None = None
_starting = threading.Lock()


@contextmanager
def _keep_leased(job: Job) -> Iterator[None]:
    global _heartbeat_pid
    if _heartbeat_pid != os.getpid():  # a thread does not survive a fork
        with _starting:
            if _heartbeat_pid != os.getpid():
                threading.Thread(target=_run_heartbeat, name="vidima-heartbeat", daemon=True).start()
                _heartbeat_pid = os.getpid()
    grace = INTERRUPT_GRACE_SECONDS if threading.current_thread() is threading.main_thread() else 0
    now = time.monotonic()
    overdue_at = now + job.node.limits.timeout_seconds + grace
    _leases[id(job)] = _Lease(job, now, overdue_at, overdue_at + config().lease_seconds)
    try:
        yield
    finally:
        del _leases[id(job)]


def _run_heartbeat() -> None:
    """Renew this process's leases, and record the time-outs of jobs whose code cannot be interrupted.

    A lease therefore expires only if its worker is lost.
    """
    renewed_at = time.monotonic()
    while True:
        interval = config().lease_seconds / RENEWALS_PER_LEASE
        time.sleep(min(interval / 2, MAX_SLEEP_SECONDS))
        pool.close_idle()
        for lease in list(_leases.values()):
            if lease.overdue_at <= time.monotonic():
                lease.overdue_at = math.inf
                # In a thread of its own: it waits for a row's lock, and the other leases must not wait with it.
                threading.Thread(target=_record_time_out, args=(lease,), name="vidima-time-out", daemon=True).start()
        if time.monotonic() - renewed_at < interval:
            continue
        renewed_at = time.monotonic()
        DatabaseStore.cache.expire()
        try:
            for lease in list(_leases.values()):
                if lease.began + interval <= time.monotonic() < lease.renew_until:
                    _renew(lease.job)
            # Also past a job's timeout, since its code may still be using what the limit protects.
            limits.renew(holder__in=[lease.job.holder for lease in list(_leases.values())])
        except Error as error:
            logger.warning("A lease could not be extended (%s).", cause_of(error))
        finally:
            connection.close()


def _record_time_out(lease: _Lease) -> None:
    try:
        change(lease.job.thread_id, partial(time_out, job=lease.job))
    except (Error, Refused) as error:
        logger.warning("A time-out could not be recorded (%s); trying again.", cause_of(error))
        lease.overdue_at = time.monotonic() + config().lease_seconds / RENEWALS_PER_LEASE
    finally:
        connection.close()


def _renew(job: Job) -> None:
    due_at = clock.now() + timedelta(seconds=config().lease_seconds)
    # Conditional, since the sweeper may have just revoked the lease. It needs no other lock.
    lease = Branch.objects.filter(thread_id=job.thread_id, path=job.path, phase=Phase.RUNNING)
    lease.filter(worker=job.worker, step=job.step).update(due_at=due_at)


@contextmanager
def time_limit(seconds: float, *, unless: Callable[[], bool]) -> Iterator[None]:
    """Raise `TimedOut` in the block after `seconds`, and again until it ends, but never while `unless()` holds.

    Signals reach only the main thread. In other threads the code keeps running, and the heartbeat records the time-out.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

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
