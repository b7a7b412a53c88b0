"""What a worker does with a message: it drives one thread, through a store that outlasts a database outage."""

import logging
import mmap
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

from django.db import Error, InterfaceError, OperationalError, connection

from workflow import tracing
from workflow.config import config
from workflow.definition.graph import Graph
from workflow.definition.state import State
from workflow.errors import FlowError, KeyRetired, LeaseRevoked, cause_of
from workflow.leases import expire_regularly, keeper
from workflow.machine import effects
from workflow.machine.attempts import claim, owner, postpone
from workflow.machine.blobs import BlobRecord
from workflow.machine.chain import EventRecord
from workflow.machine.enums import WORKER, JobKind, Phase, Placement, Priority
from workflow.machine.estimates import Estimate, Signals
from workflow.machine.patches import PatchRef
from workflow.machine.state import CallRecord, Handover, ThreadState
from workflow.machine.steps import SHARED_SUFFIX, Job, Worker
from workflow.models import Call, Event, Step, Thread
from workflow.runtime.cache import StateCache
from workflow.runtime.executor import Executor, drive, worker_for
from workflow.runtime.flow import Flow
from workflow.runtime.registry import flow_with
from workflow.scheduler import scheduler
from workflow.signing.keys import Keyring, keyed_hash, keyring
from workflow.store import blobs, chunks, families, files, fits, queries, restores, snapshots
from workflow.store.keys import checked_secret
from workflow.store.outages import DatabaseOutages
from workflow.store.pool import LOCK_SECONDS, pool
from workflow.store.queries import NoSuchThread, code_to_run, is_current, load_state, records
from workflow.store.transaction import apply, change_state, commit, is_lock_timeout

logger = logging.getLogger("vidima.engine")

MAX_RECONNECT_SECONDS = 2
IDLE_IN_TRANSACTION = "25P03"  # SQLSTATE: PostgreSQL ended the session of a frozen worker
LIMIT_EXCEEDED = "54"  # SQLSTATE class: not retryable
T = TypeVar("T")


class Flag:
    """A byte shared across a fork. It has no lock that a killed process could leave held."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._byte[0] = 1

    def is_set(self) -> bool:
        return self._byte[0] == 1


stopping = Flag()  # tells every process of a worker's pool to claim no more jobs


@dataclass(kw_only=True)
class Slot:
    """Where a thread is driven. Vidima's own pool fills this in; under any other, every job runs where it is."""

    process: str = ""
    placement: Placement = Placement.ANY
    is_draining: Callable[[], bool] = lambda: False
    hand_over: Callable[[Handover], None] = lambda _: None
    on_stuck: Callable[[], None] | None = None  # has the process replaced, once a node has ignored its time-out
    has_handed_over: bool = False


_UNSUPERVISED = Slot()
current_slot: ContextVar[Slot] = ContextVar("current_slot", default=_UNSUPERVISED)


def process_name(token: str, pid: int | None = None) -> str:
    """How the name of each worker in that process begins."""
    return f"{socket.gethostname()}:{pid or os.getpid()}:{token}"


def drive_thread(thread_id: UUID, priority: int = Priority.NORMAL) -> None:
    """Run what is due in a thread, for one time slice. Where nothing is due, nothing happens."""
    if stopping.is_set():
        return
    slot = current_slot.get()
    if slot.has_handed_over:  # that thread ran ahead of this one, so it gets the slot first
        slot.hand_over(Handover(thread_id, slot.placement, priority))
        return
    store = DatabaseStore(thread_id, on_stuck=slot.on_stuck)
    suffix = SHARED_SUFFIX if slot.placement == Placement.SHARED else ""
    name = f"{slot.process or process_name('')}{secrets.token_hex(4)}{suffix}"
    slice_ends = time.monotonic() + config().slice_seconds

    def may_go_on() -> bool:
        return not (stopping.is_set() or slot.is_draining()) and time.monotonic() < slice_ends

    def begin(state: ThreadState) -> tuple[Executor, Worker, Job | None] | None:
        if (flow := code_to_run(state)) is None:
            postpone(state)
            return None
        queries.pin_to(state, flow)
        executor = Executor(flow, store)
        worker = worker_for(executor, name, scheduler.queues, slot.placement)
        return executor, worker, claim(state, worker)

    try:
        with keeper.driving(thread_id, name):
            if begun := store.change(begin):
                drive(*begun, may_go_on=may_go_on)
        if handover := store.handover:
            slot.has_handed_over = True
            slot.hand_over(handover)
    except NoSuchThread:
        logger.info("Dropped a message for thread %s, which has expired or is in another database.", thread_id)


class DatabaseStore:
    """A worker's access to one thread. It caches the state between commits, and reconnects after an outage.

    It borrows a connection for each operation, and holds none while a node's code runs.
    """

    cache = StateCache()  # one for the process

    def __init__(self, thread_id: UUID, *, on_stuck: Callable[[], None] | None = None) -> None:
        self.thread_id, self._on_stuck = thread_id, on_stuck
        self.outages = DatabaseOutages(self._retry_on_disconnect)
        self._is_first_change = True
        self._input: BlobRecord | None = None  # read with the thread, which saves most drives a query
        self._state: ThreadState | None = None
        self._busy = threading.Lock()  # a node may make calls from several threads

    @property
    def handover(self) -> Handover | None:
        return self._state.handover if self._state else None

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        try:
            return self._retry_on_disconnect(lambda: self._change(rule))
        except KeyRetired:  # between signing and committing, so sign again with the new key
            return self._retry_on_disconnect(lambda: self._change(rule))

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        with keeper.keeping(job, busy=self._busy, on_stuck=self._on_stuck) as lease:
            if job.node.is_effect and job.task == JobKind.ATTEMPT:
                self._admit(job)
            before = files.retrying.set(retry_on_disconnect)
            try:
                with tracing.within_attempt(job), keeper.time_limit(lease):
                    yield
            finally:
                files.retrying.reset(before)

    def patches_by(self, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_by(self.thread_id, nodes, up_to=up_to, limit=limit))

    def patches_at(self, places: Collection[str]) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_at(self.thread_id, places))

    def patches_under(self, place: str) -> list[PatchRef]:
        return self._retry_on_disconnect(lambda: queries.patches_under(self.thread_id, place))

    def blobs(self, digests: Collection[str]) -> dict[str, bytes]:
        return self._retry_on_disconnect(lambda: blobs.read_all(self.thread_id, digests, fetched=self._input))

    def blob(self, digest: str) -> bytes:
        return self._retry_on_disconnect(lambda: blobs.read(self.thread_id, digest))

    def snapshot(self, field: str) -> bytes | None:
        return self._retry_on_disconnect(lambda: snapshots.read(self.thread_id, field))

    def save_snapshot(self, field: str, body: bytes) -> None:
        self._retry_on_disconnect(lambda: snapshots.write(self.thread_id, field, body))

    def write_chunk(self, call: int, piece: int, body: bytes) -> None:
        self._retry_on_disconnect(lambda: chunks.write(self.thread_id, call, piece, body, lock_seconds=LOCK_SECONDS))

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

    def starts_with_approval(self, opened: int, *, after: int) -> list[EventRecord]:
        return self._retry_on_disconnect(lambda: queries.starts_with_approval(self.thread_id, opened, after=after))

    def register(self, graph: Graph) -> None:
        if (flow := flow_with(graph.fingerprint)) is None:
            raise FlowError(f"{graph.name} version {graph.version} did not load; `vidima check` says why.")
        self._retry_on_disconnect(lambda: queries.ensure_registered(flow))

    def child_state(self, child: UUID, flow: Flow[Any]) -> State:
        return self._retry_on_disconnect(lambda: queries.typed_state(Thread.objects.get(pk=child), known_as=flow))

    def estimate(self, flow: str, gate: str, signals: Signals) -> Estimate:
        return self._retry_on_disconnect(lambda: fits.estimate(flow, gate, signals))

    def keys(self) -> Keyring:
        return keyring()

    def keyed_hash(self, text: str) -> str:
        return keyed_hash(self._retry_on_disconnect(checked_secret), text)

    def _admit(self, job: Job) -> None:
        """Write the effect's mark, or give the effect to an admin if a fork or a restore could repeat it."""

        def admit() -> str | None:
            claimed = self._state or load_state(self.thread_id, lock=False)
            return families.reason_to_hold(claimed.thread, claimed.graph, job) or restores.admit(job)

        if not (reason := self._retry_on_disconnect(admit)):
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
        if self._is_first_change:
            state = load_state(self.thread_id, lock=False, with_input=True)
            self._is_first_change, self._input = False, state.stored_input
        # The cached state is nearly always current, unless other workers run branches of the same thread.
        if state is not None and len(state.in_phase(Phase.RUNNING)) <= 1:
            try:
                outcome = apply(state, rule)
            except (Exception, LeaseRevoked):
                # An error that came from a stale state is not real, so the rule runs again below.
                if is_current(self.thread_id, state.thread.revision):
                    raise
            else:
                # The process that a thread is handed to reads it afresh, so that needs no lock.
                if state.handover if state.changeset.is_empty else commit(state):
                    self._state = state
                    return outcome
        if not pool.has_borrowed():
            self._state, outcome = change_state(self.thread_id, rule)
            return outcome
        with _turn_among_branches(self.thread_id):
            self._state, outcome = change_state(self.thread_id, rule, lock_seconds=LOCK_SECONDS)
        return outcome

    def _retry_on_disconnect(self, work: Callable[[], T]) -> T:
        with self._busy:
            return retry_on_disconnect(work)


def retry_on_disconnect(work: Callable[[], T]) -> T:
    """Retry until the database is reachable and the thread is not locked, so the result is not lost."""
    pause = 0.05
    while True:
        with pool.borrowed():
            try:
                return work()
            except Error as error:
                if connection.in_atomic_block or not _is_lost_connection(error):
                    raise
                if not is_lock_timeout(error):
                    logger.warning("The database cannot be used (%s); trying again.", cause_of(error))
                    connection.close()
        time.sleep(pause)
        pause = min(pause * 2, MAX_RECONNECT_SECONDS)


expire_regularly(DatabaseStore.cache.expire)
_turns: WeakValueDictionary[UUID, threading.Lock] = WeakValueDictionary()
_turns_lock = threading.Lock()


@contextmanager
def _turn_among_branches(thread_id: UUID) -> Iterator[None]:
    """The branches of one thread queue here, so that they do not each hold a connection while they wait for its row."""
    with _turns_lock:
        turn = _turns.setdefault(thread_id, threading.Lock())
    if not turn.acquire(blocking=False):
        pool.release()
        turn.acquire()
    try:
        yield
    finally:
        turn.release()


def _is_lost_connection(error: Error) -> bool:
    state = getattr(error.__cause__, "sqlstate", None) or ""
    if state.startswith(LIMIT_EXCEEDED):
        return False
    return isinstance(error, OperationalError | InterfaceError) or state == IDLE_IN_TRANSACTION
