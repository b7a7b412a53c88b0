"""One thread in each worker process, which extends the leases of the jobs that the process is running.

It also records the time-out of a job whose code cannot be interrupted. So a lease runs out only if its worker is lost.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from django.db import Error, connection

from workflow.config import config
from workflow.disk import cause_of
from workflow.engine import clock
from workflow.engine.changing import change
from workflow.errors import Refused
from workflow.models import Branch
from workflow.rules.finishing import time_out
from workflow.rules.jobs import Job
from workflow.rules.words import Phase

BEATS_PER_LEASE = 4
LONGEST_NAP_SECONDS = 0.25
INTERRUPT_GRACE_SECONDS = 2  # for code that a signal interrupts to unwind and report by itself


@dataclass
class _Held:
    job: Job
    began: float  # on the monotonic clock
    overdue_at: float  # infinite once the time-out is being recorded
    renew_until: float  # the lease outlasts the timeout, so that the time-out is on record before it ends


logger = logging.getLogger("vidima.engine")
_held: dict[int, _Held] = {}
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
    grace = INTERRUPT_GRACE_SECONDS if threading.current_thread() is threading.main_thread() else 0
    now = time.monotonic()
    overdue_at = now + job.node.limits.timeout_seconds + grace
    _held[id(job)] = _Held(job, now, overdue_at, overdue_at + config().lease_seconds)
    try:
        yield
    finally:
        del _held[id(job)]


def _beat_for_ever() -> None:
    beaten_at = time.monotonic()
    while True:
        interval = config().lease_seconds / BEATS_PER_LEASE
        time.sleep(min(interval / 2, LONGEST_NAP_SECONDS))
        for held in list(_held.values()):
            if held.overdue_at <= time.monotonic():
                held.overdue_at = math.inf
                # In a thread of its own: it waits for a row's lock, and the other leases must not wait with it.
                threading.Thread(target=_record_time_out, args=(held,), name="vidima-time-out", daemon=True).start()
        if time.monotonic() - beaten_at < interval:
            continue
        beaten_at = time.monotonic()
        try:
            for held in list(_held.values()):
                if held.began + interval <= time.monotonic() < held.renew_until:
                    _extend(held.job)
        except Error as error:
            logger.warning("A lease could not be extended (%s).", cause_of(error))
        finally:
            connection.close()


def _record_time_out(held: _Held) -> None:
    try:
        change(held.job.thread_id, partial(time_out, job=held.job))
    except (Error, Refused) as error:
        logger.warning("A time-out could not be recorded (%s); trying again.", cause_of(error))
        held.overdue_at = time.monotonic() + config().lease_seconds / BEATS_PER_LEASE
    finally:
        connection.close()


def _extend(job: Job) -> None:
    due_at = clock.now() + timedelta(seconds=config().lease_seconds)
    # Conditional, since the sweeper may have just taken the job away. It needs no other lock.
    held = Branch.objects.filter(thread_id=job.thread_id, path=job.path, phase=Phase.RUNNING)
    held.filter(worker=job.worker, step=job.step).update(due_at=due_at)
