"""What runs at the failpoints of a pool's processes: the kills that must come at an exact point of a step."""

import os
import signal
import threading
from contextlib import suppress

from celery import signals

from workflow.config import config
from workflow.definition.graph import NodeKind
from workflow.machine.enums import JobKind
from workflow.runtime import failpoints
from workflow.runtime.failpoints import Point

DUE_KILLS = config().home / "due-kills"  # the saboteur adds a file for each, named PLACEMENT.POINT.NUMBER
SHARERS = 3  # the first commits alone, and the others together
GATHER_SECONDS = 0.5

_commits = {}  # by thread of this process, the time of its last
_gathering = threading.Barrier(SHARERS)


def claimed_at():
    """Only an isolated process commits in its main thread. An agent's tool runs there in another."""
    return _commits.get(threading.main_thread().ident) or _commits[threading.get_ident()]


@signals.worker_process_init.connect
def _install(**_):
    failpoints.hook = _reach


def _reach(point, subject):
    if point == Point.BEFORE_COMMIT:
        _commits[threading.get_ident()] = subject.now.timestamp()
    if threading.current_thread() is not threading.main_thread():
        _die_if_due("shared", point)
        if point == Point.AFTER_CODE and _due("shared", Point.IN_SHARED_COMMIT):
            _gather()
    elif point in (Point.BEFORE_CODE, Point.AFTER_CODE) and _calls_a_service(subject):
        _die_if_due("isolated", point)


def _calls_a_service(job):
    """An effect or its probe. The job for its limits' keys would take every due kill, and fail at the third."""
    return job.node.kind == NodeKind.NON_IDEMPOTENT and job.task in (JobKind.ATTEMPT, JobKind.PROBE)


def _due(placement, point):
    return [name for name in os.listdir(DUE_KILLS) if name.startswith(f"{placement}.{point}.")]  # noqa: PTH208


def _die_if_due(placement, point):
    for name in _due(placement, point):
        with suppress(FileNotFoundError):  # another process has taken it
            (DUE_KILLS / name).unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def _gather():
    """Have several threads finish their nodes at the same moment, so that they share a commit."""
    try:
        _gathering.wait(GATHER_SECONDS)
    except threading.BrokenBarrierError:
        if _gathering.broken:
            _gathering.reset()
