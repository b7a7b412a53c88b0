"""One thread in each worker process, which extends the leases of the jobs that the process is running."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import Error, connection

from workflow.config import config
from workflow.engine import clock
from workflow.models import Branch
from workflow.rules.jobs import Job
from workflow.rules.words import Phase

BEATS_PER_LEASE = 4
LONGEST_NAP_SECONDS = 1

logger = logging.getLogger("vidima.engine")
_held: dict[int, tuple[Job, float]] = {}  # each job with the monotonic time at which it began
_beating_in: int | None = None
_starting = threading.Lock()


@contextmanager
def beating(job: Job) -> Iterator[None]:
    global _beating_in
    if _beating_in != os.getpid():  # a thread does not survive a fork
        with _starting:
            if _beating_in != os.getpid():
                threading.Thread(target=_beat_for_ever, name="vidima-heartbeat", daemon=True).start()
                _beating_in = os.getpid()
    _held[id(job)] = job, time.monotonic()
    try:
        yield
    finally:
        del _held[id(job)]


def _beat_for_ever() -> None:
    beaten_at = time.monotonic()
    while True:
        interval = config().lease_seconds / BEATS_PER_LEASE
        time.sleep(min(interval / 2, LONGEST_NAP_SECONDS))
        if time.monotonic() - beaten_at < interval:
            continue
        beaten_at = time.monotonic()
        try:
            for job, began in list(_held.values()):
                _extend(job, running_for=time.monotonic() - began, interval=interval)
        except Error as error:
            logger.warning("A lease could not be extended (%s).", type(error).__name__)
        finally:
            connection.close()


def _extend(job: Job, *, running_for: float, interval: float) -> None:
    time_left = job.node.limits.timeout_seconds - running_for
    if running_for < interval or time_left <= 0:
        return
    due_at = clock.now() + timedelta(seconds=min(config().lease_seconds, time_left))
    # Conditional, since the sweeper may have just taken the job away. It needs no other lock.
    held = Branch.objects.filter(thread_id=job.thread_id, path=job.path, phase=Phase.RUNNING)
    held.filter(worker=job.worker, step=job.step).update(due_at=due_at)
