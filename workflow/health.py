"""Process heartbeats, and the health checks that read them.

Each worker and sweeper regularly records in the database that it is alive and whether it can reach the broker.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from django.db import Error, connection
from django.template.defaultfilters import pluralize

from workflow.broker import BULK_QUEUE, QUEUE, celery_app, queue_name
from workflow.errors import cause_of
from workflow.models import LostEffect, ProcessHeartbeat
from workflow.models.operations import SILENT_AFTER
from workflow.scheduler import queues_in_use
from workflow.store import clock, restores

WORKER, SWEEPER = "worker", "sweeper"
EVERY_SECONDS = 10
DELETED_AFTER = timedelta(days=1)
GRACE_SECONDS = 2

logger = logging.getLogger("vidima.health")


def start_heartbeat(
    role: str, *, queues: Sequence[str] = (), is_stalled: Callable[[], bool] = lambda: False
) -> Callable[[], None]:
    """Write heartbeats in the background. The returned function stops that, and deletes the process's row."""
    stop = threading.Event()
    thread = threading.Thread(
        target=_beat_until, args=(stop, role, queues, is_stalled), name="vidima-process-heartbeat", daemon=True
    )
    thread.start()

    def leave() -> None:
        stop.set()
        thread.join(GRACE_SECONDS)

    return leave


def beat(role: str, *, queues: Sequence[str] = (), stalled: bool = False) -> None:
    heartbeat = ProcessHeartbeat(role=role, process=_process(), queues=list(queues), reaches_broker=broker_answers())
    heartbeat.stalled, heartbeat.seen_at = stalled, clock.now()
    heartbeat.save()


def broker_answers() -> bool:
    try:
        with celery_app().connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
    except Exception:  # each transport has errors of its own
        return False
    return True


def _beat_until(stop: threading.Event, role: str, queues: Sequence[str], is_stalled: Callable[[], bool]) -> None:
    _run_and_log_errors(lambda: ProcessHeartbeat.objects.filter(seen_at__lt=clock.now() - DELETED_AFTER).delete())
    while not stop.is_set():
        _run_and_log_errors(restores.detect)
        _run_and_log_errors(lambda: beat(role, queues=queues, stalled=is_stalled()))
        stop.wait(EVERY_SECONDS)
    _run_and_log_errors(ProcessHeartbeat.objects.filter(role=role, process=_process()).delete)


def _run_and_log_errors(write: Callable[[], object]) -> None:
    try:
        write()
    except (Error, OSError) as error:
        logger.warning("This process could not check its marks, or write its heartbeat (%s).", cause_of(error))
    finally:
        connection.close()  # a worker's parent forks, and a connection must not cross the fork


def _process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class State(StrEnum):
    UP = "up"
    DOWN = "down"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    finding: str
    advice: str = ""  # the effect of a fault, and how to fix it; commands are in `backticks`
    alive: int = 0  # processes
    seen_at: datetime | None = None

    @property
    def is_up(self) -> bool:
        return self.state is State.UP

    @property
    def advice_parts(self) -> list[tuple[str, bool]]:
        """The advice in parts, each with whether it is code."""
        return [(words, bool(index % 2)) for index, words in enumerate(self.advice.split("`"))]


def check_health() -> list[Check]:
    """Workers, sweeper and broker, and the database if it is an earlier copy. It never waits for the broker."""
    heartbeats = list(ProcessHeartbeat.objects.order_by("-seen_at"))
    since = clock.now() - SILENT_AFTER
    alive = [heartbeat for heartbeat in heartbeats if heartbeat.seen_at >= since]
    seen = {heartbeat.role: heartbeat.seen_at for heartbeat in reversed(heartbeats)}
    return [
        _workers([heartbeat for heartbeat in alive if heartbeat.role == WORKER], seen.get(WORKER)),
        _sweeper(sum(heartbeat.role == SWEEPER for heartbeat in alive), seen.get(SWEEPER)),
        _broker(alive),
        *check_restore(),
    ]


def check_restore() -> list[Check]:
    """Empty unless effects are held."""
    if not restores.unacknowledged():
        return []
    lost = LostEffect.objects.filter(restore__acknowledged=False).count()
    forgotten = f"It has no record of {lost:,} effect{pluralize(lost)} that started later. " if lost else ""
    advice = (
        f"{forgotten}Every effect waits for an admin at Reconcile, so that none is repeated. Find out what ran after "
        "the copy was made, and then run `vidima restored` to let new threads run."
    )
    return [Check("database", State.DOWN, "The database is an earlier copy", advice)]


def _workers(alive: list[ProcessHeartbeat], seen_at: datetime | None) -> Check:
    if not alive:
        advice = "No step runs, and nothing is lost. Start one with `vidima worker`, or everything with `vidima up`."
        return Check("workers", State.DOWN, "No worker is running", advice, seen_at=seen_at)
    if stalled := [heartbeat.process for heartbeat in alive if heartbeat.stalled]:
        finding = f"A worker has stopped taking work: {', '.join(stalled)}"
        advice = "It has room and messages wait, but connecting again has not helped. Read its log, and restart it."
        return Check("workers", State.DOWN, finding, advice, len(alive), seen_at)
    needed = [(QUEUE, "single threads", QUEUE), (BULK_QUEUE, "batches", BULK_QUEUE)]
    needed += [(queue_name(queue), f"the queue {queue}", queue) for queue in queues_in_use()]
    for name, work, option in needed:
        if not any(name in heartbeat.queues for heartbeat in alive):
            advice = f"That work waits until one does. Start it with `vidima worker --queues {option}`."
            return Check("workers", State.DOWN, f"No worker takes {work}", advice, len(alive), seen_at)
    return Check("workers", State.UP, f"{len(alive)} worker{pluralize(len(alive))}", "", len(alive), seen_at)


def _sweeper(alive: int, seen_at: datetime | None) -> Check:
    if not alive:
        advice = "Retries, deadlines, uploaded batches and crash recovery all wait. Start one with `vidima sweeper`."
        return Check("sweeper", State.DOWN, "No sweeper is running", advice, seen_at=seen_at)
    return Check("sweeper", State.UP, f"{alive} sweeper{pluralize(alive)}", "", alive, seen_at)


def _broker(alive: list[ProcessHeartbeat]) -> Check:
    if not alive:
        return Check("broker", State.UNKNOWN, "Broker not known", "Workers and sweepers report on it, once one runs.")
    if cut_off := [heartbeat.process for heartbeat in alive if not heartbeat.reaches_broker]:
        finding = "The broker does not answer" + ("" if len(cut_off) == len(alive) else f" {', '.join(cut_off)}")
        advice = "Threads wait, and go on by themselves when it is back. Start it, or check `CELERY_BROKER_URL`."
        return Check("broker", State.DOWN, finding, advice, seen_at=alive[0].seen_at)
    return Check("broker", State.UP, "Broker answers", seen_at=alive[0].seen_at)
