"""Each worker and sweeper says in the database, now and then, that it is alive and whether it reaches the broker."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

from django.db import Error, connection

from workflow.disk import cause_of
from workflow.engine import clock, restores
from workflow.engine.waking import celery_app
from workflow.models.pulse import Pulse

WORKER, SWEEPER = "worker", "sweeper"
EVERY_SECONDS = 10
FORGOTTEN_AFTER = timedelta(days=1)
GRACE_SECONDS = 2

logger = logging.getLogger("vidima.health")


def start_pulse(role: str, *, queues: Sequence[str] = ()) -> Callable[[], None]:
    """Beat in the background. The function returned stops that, and says that the process has gone."""
    stop = threading.Event()
    thread = threading.Thread(target=_beat_until, args=(stop, role, queues), name="vidima-pulse", daemon=True)
    thread.start()

    def leave() -> None:
        stop.set()
        thread.join(GRACE_SECONDS)

    return leave


def beat(role: str, *, queues: Sequence[str] = ()) -> None:
    pulse = Pulse(role=role, process=_process(), queues=list(queues), reaches_broker=broker_answers())
    pulse.seen_at = clock.now()
    pulse.save()


def broker_answers() -> bool:
    try:
        with celery_app().connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
    except Exception:  # each transport has errors of its own
        return False
    return True


def _beat_until(stop: threading.Event, role: str, queues: Sequence[str]) -> None:
    _attempt(lambda: Pulse.objects.filter(seen_at__lt=clock.now() - FORGOTTEN_AFTER).delete())
    while not stop.is_set():
        _attempt(restores.detect)
        _attempt(lambda: beat(role, queues=queues))
        stop.wait(EVERY_SECONDS)
    _attempt(Pulse.objects.filter(role=role, process=_process()).delete)


def _attempt(write: Callable[[], object]) -> None:
    try:
        write()
    except (Error, OSError) as error:
        logger.warning("This process could not check its marks, or say that it is alive (%s).", cause_of(error))
    finally:
        connection.close()  # a worker's parent forks, and a connection must not cross the fork


def _process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
