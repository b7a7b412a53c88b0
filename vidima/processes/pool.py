"""The Celery pool of `vidima worker`: a few processes that hundreds of steps share, and others that run one each.

A message goes to a shared process. If the thread's next step must be isolated, that process does not claim it, and
hands the thread over to the pool. An isolated process hands it back in the same way. The message keeps its slot until
the last of these has finished. A thread of the pool's own supervises the children, also while the broker is down.
"""

import atexit
import heapq
import logging
import math
import os
import secrets
import select
import signal
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from uuid import UUID

from celery.concurrency.base import BasePool

from vidima.processes.children import MAX_CHILDREN, ForkServer, Order, Report, Status, drive
from workflow import leases, worker
from workflow.config import config
from workflow.machine.enums import Placement, Priority
from workflow.machine.state import Handover
from workflow.scheduler import scheduler
from workflow.store.pool import pool as connection_pool

SHARED, ISOLATED, ANY = Placement.SHARED, Placement.ISOLATED, Placement.ANY
MAX_SHARED_PROCESSES = 4
MAX_DRAINING = 4  # shared processes that have been replaced, and still finish their steps
TICK_SECONDS = 0.2
RETRY_SECONDS = 0.01  # when no shared process has read its earlier orders
SILENT_SECONDS = 1  # without a heartbeat, after which a child gets no new work
MIN_FROZEN_SECONDS = 10  # without a heartbeat, before a shared process is killed; a lease if that is longer
IDLE_SECONDS = 30  # after which an isolated process exits, unless it is the last
EXIT_SECONDS = 5
HEAD_START_SECONDS = 30  # for each level of priority
CROWD = 50  # tasks, from which an approved thread should not wait for its message
URGENT_PROCESSES = 4  # beyond the usual number of isolated ones

logger = logging.getLogger("vidima.pool")


@dataclass(eq=False)
class _Message:
    accept: Callable[[int, float], None]
    acknowledge: Callable[[], None]
    unfinished: int = 1  # its own task, and the handovers that came of it


@dataclass
class _Task:
    call: Callable[[], object]
    placement: Placement
    message: _Message | None
    since: float  # when its message arrived
    priority: int = Priority.NORMAL
    thread_id: UUID | None = None  # known unless it is the message's own task
    is_repeat: bool = False
    created_at: float = field(default_factory=time.monotonic)  # orders the threads that came of one message

    @property
    def is_urgent(self) -> bool:
        return self.priority == Priority.URGENT

    @property
    def turn(self) -> tuple[bool, float, float]:
        """Priority is a head start, so a task of low priority does not wait for ever."""
        return not self.is_urgent, self.since - self.priority * HEAD_START_SECONDS, self.created_at

    def __lt__(self, other: "_Task") -> bool:
        return self.turn < other.turn


@dataclass(eq=False)
class _Child:
    index: int
    token: str
    placement: Placement
    connection: Connection
    status: Status
    tasks: dict[int, _Task] = field(default_factory=dict)
    has_stuck_node: bool = False
    told_to_exit: bool = False
    idle_since: float = field(default_factory=time.monotonic)
    beats: int = 0
    silent_ticks: int = 0  # not a time, so that it does not grow while the whole machine is suspended
    renewed_at: float = 0

    @property
    def name(self) -> str:
        return worker.process_name(self.token, self.status.pid)

    @property
    def silent_seconds(self) -> float:
        return self.silent_ticks * TICK_SECONDS

    def can_take_order(self) -> bool:
        """Whether it is responsive, and sending to it would not block."""
        poll = select.poll()
        poll.register(self.connection, select.POLLOUT)
        return self.silent_seconds < SILENT_SECONDS and bool(poll.poll(0))

    def send(self, order: Order | None) -> None:
        with suppress(ConnectionError):  # it has died, which reading from it will show
            self.connection.send(order)


class Pool(BasePool):
    limit: int  # how many steps may run at once
    reserve = 0  # further slots, for threads on which a person has just decided
    signal_safe = False
    entry = SHARED  # where a message goes first

    def on_start(self) -> None:
        self._lock = threading.Condition()
        self._children: list[_Child] = []
        self._waiting: dict[Placement, list[_Task]] = {SHARED: [], ISOLATED: []}
        self._handed_over: Counter[UUID | None] = Counter()  # how often each thread waits for an isolated process
        self._orders = 0
        self._free_indexes = deque(range(MAX_CHILDREN))
        self._is_stopping = False
        self._to_supervisor, self._to_celery = _Bell(), _Bell()
        self._database = ThreadPoolExecutor(2, "vidima-pool-database")
        self._search: Future[None] | None = None
        self._forks = ForkServer(*self.options["initargs"])
        self._forks.start()
        atexit.register(self._forks.stop)
        self._start_missing()
        threading.Thread(target=self._supervise, name="vidima-pool", daemon=True).start()

    def register_with_event_loop(self, loop: Any) -> None:
        loop.add_reader(self._to_celery.reader, self._to_celery.clear)

    def on_apply(self, target: Callable[..., object], args: Any, kwargs: Any, **options: Any) -> None:
        message = _Message(options["accept_callback"], partial(options["callback"], (False, None, 0)))
        call = partial(target, *args, **kwargs)
        with self._lock:
            self._enqueue(_Task(call, self.entry, message, time.monotonic()))
            self._dispatch()
            if self._waiting[SHARED]:
                self._to_supervisor.ring()

    def on_stop(self) -> None:
        """Wait for the running steps. Their time limits still hold."""
        with self._lock:
            self._is_stopping = True
            self._lock.wait_for(lambda: not self._running())
            self._lock.wait_for(lambda: not self._children, EXIT_SECONDS)
        self._forks.stop()
        self._database.shutdown()

    def on_terminate(self) -> None:
        with self._lock:
            self._is_stopping = True
            for child in list(self._children):
                self._kill(child)
        self._forks.stop()

    # Giving tasks to children. These methods, and those that `_supervise_forever` calls, run under the lock.

    def _enqueue(self, task: _Task) -> None:
        heapq.heappush(self._waiting[SHARED if task.placement == SHARED else ISOLATED], task)
        if task.placement == ISOLATED:
            self._handed_over[task.thread_id] += 1

    def _dispatch(self) -> None:
        while not self._is_stopping:
            heads = sorted(queue[0] for queue in self._waiting.values() if queue)
            if not (child := next(filter(None, map(self._child_for, heads)), None)):
                return
            task = heapq.heappop(self._waiting[child.placement])
            if task.placement == ISOLATED:
                self._handed_over[task.thread_id] -= 1
                if not self._handed_over[task.thread_id]:
                    del self._handed_over[task.thread_id]
            if task.message and task.thread_id is None and not task.is_repeat:
                task.message.accept(child.status.pid, time.monotonic())
            self._orders += 1
            child.tasks[self._orders] = task
            child.send(Order(self._orders, task.call, task.placement))

    def _child_for(self, task: _Task) -> _Child | None:
        if self._running() >= self.limit + self.reserve * task.is_urgent:
            return None
        if task.placement == SHARED:
            least_busy = sorted(self._serving(SHARED), key=lambda child: len(child.tasks))
            return next(filter(_Child.can_take_order, least_busy), None)
        busy = sum(bool(child.tasks) for child in self._serving(ISOLATED))
        return self._idle_child() if busy < self._max_isolated() + URGENT_PROCESSES * task.is_urgent else None

    def _idle_child(self) -> _Child:
        idle = [child for child in self._serving(ISOLATED) if not child.tasks]
        return min(idle, key=lambda child: child.status.pid or math.inf) if idle else self._start(ISOLATED)

    def _hand_over(self, task: _Task, handover: Handover) -> None:
        thread_id, to, priority = handover.thread_id, handover.to, handover.priority
        if to == ISOLATED and self._handed_over[thread_id] >= handover.branches:
            return  # the sweeper has sent the thread again while it waits here
        if task.message:
            task.message.unfinished += 1
        self._enqueue(_Task(partial(drive, thread_id), to, task.message, task.since, priority, thread_id))

    def _finish(self, task: _Task) -> None:
        if message := task.message:
            message.unfinished -= 1
            if not message.unfinished:
                message.acknowledge()
                self._to_celery.ring()

    def _running(self) -> int:
        return sum(len(child.tasks) for child in self._children)

    def _serving(self, placement: Placement) -> list[_Child]:
        return [child for child in self._children if child.placement == placement and not child.status.is_draining]

    def _max_isolated(self) -> int:
        return config().isolated_processes

    # Supervising the children.

    def _supervise(self) -> None:
        try:
            self._supervise_forever()
        except BaseException:
            logger.critical("The pool has failed, so the worker ends.", exc_info=True)
            os._exit(1)

    def _supervise_forever(self) -> None:
        next_tick = 0.0
        while True:
            with self._lock:
                by_descriptor = {child.connection.fileno(): child for child in self._children}
                is_blocked = self._waiting[SHARED] and self._running() < self.limit and not self._is_stopping
            poll = select.poll()
            for descriptor in (*by_descriptor, self._to_supervisor.reader.fileno()):
                poll.register(descriptor, select.POLLIN)
            events = poll.poll(1000 * (RETRY_SECONDS if is_blocked else max(next_tick - time.monotonic(), 0)))
            with self._lock:
                for descriptor, _ in events:
                    if (child := by_descriptor.get(descriptor)) is None:
                        self._to_supervisor.clear()
                    elif child in self._children:
                        self._read_from(child)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    self._tick()
                self._dispatch()
                self._lock.notify_all()

    def _read_from(self, child: _Child) -> None:
        try:
            report: Report = child.connection.recv()
        except (EOFError, OSError):
            if child.tasks:
                logger.warning("Process %d of the pool died while it ran a step.", child.status.pid)
            self._remove(child)
            return
        if (task := child.tasks.get(report.number)) is None:
            return  # a stuck node has come to its end, and its slot is long free
        if report.handover:
            self._hand_over(task, report.handover)
            return
        if report.is_stuck:
            logger.warning("A node did not stop at its timeout, so process %d will be replaced.", child.status.pid)
            child.has_stuck_node = True
        self._finish(child.tasks.pop(report.number))
        child.idle_since = time.monotonic()
        self._retire_if_due(child)

    def _tick(self) -> None:
        for child in list(self._children):
            self._check_heartbeat(child)
        for child in list(self._children):
            self._retire_if_due(child)
        if not self._is_stopping:
            self._start_missing()
            self._look_for_urgent()

    def _look_for_urgent(self) -> None:
        """A full worker receives no message, and a crowded shared process is slow to read one."""
        if self._search and not self._search.done():
            return
        if self.reserve and self._running() + len(self._waiting[ISOLATED]) >= CROWD:
            self._search = self._database.submit(self._take_urgent)
        elif self._search:
            self._search = None
            self._database.submit(connection_pool.close_idle, 0)

    def _take_urgent(self) -> None:
        """The first few run in isolation, whatever their nodes. Runs in a thread of `_database`, without the lock."""
        while thread_id := scheduler.take_urgent():
            with self._lock:
                tasks = [task for child in self._serving(ISOLATED) for task in child.tasks.values()]
                has_room = sum(task.placement == ANY for task in tasks) < URGENT_PROCESSES / 2
                call, placement = partial(drive, thread_id), ANY if has_room else ISOLATED
                self._enqueue(_Task(call, placement, None, time.monotonic(), Priority.URGENT, thread_id))
                self._dispatch()

    def _check_heartbeat(self, child: _Child) -> None:
        """A child is silent while C code holds its interpreter lock, so it can neither time out nor renew leases."""
        heartbeat, now, lease = child.status.heartbeat, time.monotonic(), config().lease_seconds
        child.silent_ticks = child.silent_ticks + 1 if 0 < heartbeat.beats == child.beats else 0
        child.beats = heartbeat.beats
        if child.silent_seconds < min(SILENT_SECONDS, lease / leases.RENEWALS_PER_LEASE):
            return
        is_overdue = heartbeat.overdue_at <= now and child.silent_seconds >= SILENT_SECONDS
        blocks_others = child.placement == SHARED and child.silent_seconds >= max(lease, MIN_FROZEN_SECONDS)
        if is_overdue or blocks_others:
            logger.warning("Process %d of the pool does not respond, so it is killed.", child.status.pid)
            self._kill(child)
        elif heartbeat.overdue_at < math.inf and now - child.renewed_at >= lease / leases.RENEWALS_PER_LEASE:
            child.renewed_at = now
            self._database.submit(leases.renew_for, child.name)

    def _retire_if_due(self, child: _Child) -> None:
        status = child.status
        if child.has_stuck_node and not status.is_draining:
            draining = sum(each.placement == SHARED and each.status.is_draining for each in self._children)
            status.is_draining = draining < MAX_DRAINING or not child.tasks
        if child.tasks or child.told_to_exit:
            return
        if child.has_stuck_node:
            self._kill(child)
        elif status.is_draining or self._is_stopping or self._is_surplus(child):
            status.is_draining = child.told_to_exit = True
            child.send(None)

    def _is_surplus(self, child: _Child) -> bool:
        if child.placement == SHARED or time.monotonic() - child.idle_since < IDLE_SECONDS:
            return False
        return child is not self._idle_child()

    def _start_missing(self) -> None:
        """A shared process for each core, and one isolated process that is ready for the next payment."""
        if not self._forks.is_alive():
            self._forks.start(closing=[child.connection for child in self._children])
        wanted = min(_cores(), MAX_SHARED_PROCESSES, self.limit) if self.entry == SHARED else 0
        for _ in range(wanted - len(self._serving(SHARED))):
            self._start(SHARED)
        if len(self._serving(ISOLATED)) < min(self._max_isolated() + URGENT_PROCESSES, self.limit):
            self._idle_child()

    def _start(self, placement: Placement) -> _Child:
        index, token = self._free_indexes.popleft(), secrets.token_hex(2)
        self._forks.statuses[index] = Status(0, False, leases.Heartbeat(0, math.inf))
        connection = self._forks.fork(index, token, placement)
        self._children.append(child := _Child(index, token, placement, connection, self._forks.statuses[index]))
        self._to_supervisor.ring()
        return child

    def _kill(self, child: _Child) -> None:
        if child.status.pid:
            with suppress(ProcessLookupError):
                os.kill(child.status.pid, signal.SIGKILL)
        self._remove(child)

    def _remove(self, child: _Child) -> None:
        self._children.remove(child)
        self._free_indexes.append(child.index)
        child.connection.close()
        if child.tasks and child.status.pid:
            self._database.submit(leases.end_for, child.name, ran_one_job=len(child.tasks) == 1)
        for task in child.tasks.values():
            if task.is_repeat:
                self._finish(task)
            else:  # once more, since the child may have died before it claimed anything
                task.is_repeat = True
                self._enqueue(task)


class UncappedPool(Pool):
    """For a worker that was given no number of slots."""

    reserve = 100


class PreforkPool(Pool):
    """Runs every step in a process of its own."""

    entry = ANY

    def _max_isolated(self) -> int:
        return self.limit


class _Bell:
    """Wakes a thread that waits for input on `reader`."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # it has been rung often enough
            self._writer.send(b".")

    def clear(self) -> None:
        self.reader.recv(4096)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
