"""The order in which workers take threads, and the queues that they serve.

A broker delivers each queue's messages oldest first. Priority is decided here, from the database: a worker that gets a
message first runs some ready threads of higher priority, and then the message's own. So it is the same on every broker,
and a thread of any priority runs once its message arrives.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db import Error, connection

from workflow import broker
from workflow.definition.graph import DEFAULT_QUEUE
from workflow.errors import cause_of
from workflow.machine.enums import Phase, Priority, Status
from workflow.models import Branch, Pause, ProcessHeartbeat, Thread
from workflow.runtime.registry import flows
from workflow.store import clock
from workflow.store.pool import pool
from workflow.store.routines import sql_file
from workflow.store.sql import query, table
from workflow.store.transaction import lock_free_threads

MAX_AHEAD = 10  # threads that may run before a message's own
MAX_AHEAD_SECONDS = 30  # after which no more of them start
ROWS_PER_LANE = 100
FRESH_SECONDS = 0.05  # for which one reading of the ready threads is used
READING_SHARE = 0.1  # of a process's time, at most, where a reading is slow

_OLDEST_READY = f"SELECT * FROM ({sql_file('workflow', 'oldest_ready')}) AS lane"

logger = logging.getLogger("vidima.engine")


class Lane(NamedTuple):
    """The ready branches of one queue and priority."""

    queue: str
    priority: Priority


class Ready(NamedTuple):
    thread_id: UUID
    path: str
    due_at: datetime
    step: int | None
    priority: int


def oldest_ready(*lanes: Lane) -> list[Ready]:
    """The branches that are due, of flows that are not paused. One query serves any number of lanes."""
    now = connection.ops.adapt_datetimefield_value(clock.now())
    arguments = (each for lane in lanes for each in (lane.queue, int(lane.priority), now, ROWS_PER_LANE))
    rows = query(" UNION ALL ".join([_OLDEST_READY] * len(lanes)), *arguments) if lanes else ()
    return [Ready(UUID(str(thread_id)), *rest) for thread_id, *rest in rows]


def queues_in_use() -> Iterator[str]:
    """Those with a ready branch. One query for each, so the time does not grow with a backlog."""
    following, queue = f"SELECT MIN(queue) FROM {table(Branch).name} WHERE phase = 'ready' AND queue > %s", ""
    while queue := query(following, queue)[0][0]:
        yield queue


def known_queues() -> set[str]:
    """Also a queue that no loaded flow names any longer, while work waits in it."""
    named = {node.limits.queue for flow in flows() for node in flow.graph.nodes.values()}
    return {DEFAULT_QUEUE, *named, *queues_in_use()}


def missing_workers(threads: Collection[Thread]) -> dict[UUID, str]:
    """For each thread that is ready in a named queue which no worker takes, a sentence that says so."""
    if not (running := [thread.id for thread in threads if thread.status == Status.RUNNING]):
        return {}
    ready = Branch.objects.filter(thread__in=running, phase=Phase.READY).exclude(queue=DEFAULT_QUEUE)
    ready = ready.exclude(thread__flow__in=Pause.objects.values("flow"))
    if not (waiting := list(ready.values_list("thread_id", "node", "queue"))):
        return {}
    taken = {name for heartbeat in ProcessHeartbeat.alive(clock.now()) for name in heartbeat.queues}
    return {
        thread_id: f"{node} waits in the queue {queue}, which no worker takes. "
        f"Start one with: vidima worker --queues {queue}"
        for thread_id, node, queue in waiting
        if broker.queue_name(queue) not in taken
    }


class Scheduler:
    """Chooses the threads of one process."""

    def __init__(self) -> None:
        self.queues: frozenset[str] | None = None  # whose nodes it may run; None means all
        self._lanes = [Lane(DEFAULT_QUEUE, priority) for priority in Priority]
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[Priority, _Reading] = {}
        self._offered: set[Ready] = set()  # none is offered twice, so one that cannot be claimed delays no other

    def serve(self, broker_queues: Collection[str]) -> None:
        lanes = (Lane(queue, priority) for queue in broker.node_queues(broker_queues) for priority in Priority)
        self._lanes = [lane for lane in lanes if broker.queue_name(*lane) in broker_queues]
        self.queues = frozenset(lane.queue for lane in self._lanes)

    def run(self, thread_id: UUID, priority: Priority, drive: Callable[[UUID, int], None]) -> None:
        """Handle a message. A thread that ran ahead has a message too, which later finds nothing to do."""
        until = time.monotonic() + MAX_AHEAD_SECONDS
        for _ in range(MAX_AHEAD):
            if time.monotonic() > until or (ahead := self._take_above(priority)) is None:
                break
            try:
                drive(ahead.thread_id, ahead.priority)
            except Exception as error:  # one damaged thread must not stop the message's own
                logger.error("Thread %s could not be run (%s).", ahead.thread_id, cause_of(error))
        drive(thread_id, priority)

    def take_urgent(self) -> UUID | None:
        """A thread on which a person has just decided, for a worker that is too full to receive its message."""
        ready = self._take_above(Priority.HIGH)
        return ready.thread_id if ready else None

    def _take_above(self, priority: Priority) -> Ready | None:
        try:
            while ready := self._next_above(priority):
                with pool.borrowed():
                    if lock_free_threads([ready.thread_id]):
                        return ready
        except Error as error:  # the order is lost, and nothing else: each thread has its own message
            logger.warning("The ready threads could not be read (%s).", cause_of(error))
        return None

    def _next_above(self, priority: Priority) -> Ready | None:
        with self._lock:
            reading = self._readings.get(priority)
            if reading is None or reading.is_out_of_date:
                reading = self._readings[priority] = self._read_above(priority)
            while reading.left:
                if (ready := reading.left.popleft()) not in self._offered:
                    self._offered.add(ready)
                    return ready
            return None

    def _read_above(self, priority: Priority) -> "_Reading":
        with pool.borrowed():
            began = time.monotonic()
            try:
                found = oldest_ready(*(lane for lane in self._lanes if lane.priority > priority))
            except Error:
                connection.close_if_unusable_or_obsolete()
                raise
        self._offered = {ready for ready in self._offered if ready.priority <= priority} | (self._offered & set(found))
        new = sorted(set(found) - self._offered, key=lambda ready: (-ready.priority, ready.due_at))
        fresh_for = max(FRESH_SECONDS, (time.monotonic() - began) / READING_SHARE)
        return _Reading(deque(new), len(new), began + fresh_for)


class _Reading(NamedTuple):
    left: deque[Ready]
    size: int
    fresh_until: float

    @property
    def is_out_of_date(self) -> bool:
        is_used_up = self.size > 0 and not self.left
        return is_used_up or time.monotonic() >= self.fresh_until


scheduler = Scheduler()
