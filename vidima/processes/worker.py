"""The worker process: Celery, with Vidima's own pool or Celery's pool of threads."""

import os
import signal
import socket
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning
from django.db import close_old_connections, connection, connections

from vidima.processes.watchdog import Watchdog
from workflow import worker
from workflow.broker import TASK, celery_app, node_queues
from workflow.health import WORKER, start_heartbeat
from workflow.scheduler import scheduler
from workflow.signals import run_deferred

POOLS = {
    "mixed": "vidima.processes.pool:Pool",
    "prefork": "vidima.processes.pool:PreforkPool",
    "threads": "threads",
}
UNCAPPED_POOL = "vidima.processes.pool:UncappedPool"
SLOTS = {"mixed": 1000, "prefork": 4, "threads": 4}
MACOS_SLOTS = 100  # a process there may open 256 files


def join_celery() -> None:
    """Register the task and the Celery signals that every worker needs, also a host site's own."""
    import_module("workflow.tasks")
    signals.worker_init.connect(run_deferred)  # before the pool forks
    signals.worker_init.connect(_serve_queues)
    signals.worker_process_init.connect(_prepare_prefork_child)
    signals.worker_ready.connect(_report_alive)
    signals.worker_shutting_down.connect(_stop_claiming)


def work(*, pool: str | None, concurrency: int | None, queues: Sequence[str]) -> int:
    """Run until stopped, and return the exit status."""
    if pool is None and sys.platform == "darwin":  # whose system libraries crash after a fork
        pool, concurrency = "threads", concurrency or MACOS_SLOTS
    pool = pool or "mixed"
    join_celery()
    signals.task_prerun.connect(drop_stale_connections)
    signals.worker_process_init.disconnect(_prepare_prefork_child)
    signals.setup_logging.connect(_keep_django_logging)
    # Celery's warning against root is about pickled messages, and this app accepts only JSON.
    warnings.simplefilter("ignore", SecurityWarning)
    # It says that a lost broker may have a task run twice. A repeated message finds nothing to do.
    warnings.filterwarnings("ignore", message=r"\s*In Celery 5.1 we introduced an optional breaking change")
    connections.close_all()  # a connection must not cross the fork

    celery_app().conf.update(
        # RabbitMQ closes the channel of a message that is held past its consumer_timeout, which would end the worker.
        broker_channel_error_retry=True,
        # Celery would raise the count again from the pool's thread, whose read takes the event loop's reply for good.
        worker_enable_prefetch_count_reduction=False,
    )
    worker = celery_app().Worker(
        hostname=f"vidima-{os.getpid()}@{socket.gethostname()}",
        pool_cls=UNCAPPED_POOL if pool == "mixed" and concurrency is None else POOLS[pool],
        concurrency=concurrency or SLOTS[pool],
        prefetch_multiplier=1,
        queues=list(queues),
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    return worker.exitcode or 0


def _serve_queues(sender: Any, **_: object) -> None:
    scheduler.serve(sender.app.amqp.queues.consume_from)


def _prepare_prefork_child(**_: object) -> None:
    """In a host site's prefork pool, Celery replaces a process that ends, and SIGTERM ends one at once."""
    deferral, kill = _SigtermDeferral(), partial(os.kill, os.getpid(), signal.SIGKILL)
    worker.current_slot.set(worker.Slot(is_draining=lambda: deferral.has_come, on_stuck=kill))
    signals.task_prerun.connect(deferral.begin, weak=False)
    signals.task_postrun.connect(deferral.end, weak=False)


class _SigtermDeferral:
    """Lets a step finish when SIGTERM is sent to the whole process group. The site's own tasks are left as they are."""

    has_come = False

    def begin(self, sender: Any, **_: object) -> None:
        if sender.name == TASK:
            self._usual = signal.signal(signal.SIGTERM, self._note)

    def end(self, sender: Any, **_: object) -> None:
        if sender.name == TASK:
            signal.signal(signal.SIGTERM, self._usual)
            if self.has_come:
                signal.raise_signal(signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.has_come = True


def _report_alive(sender: Any, **_: object) -> None:
    # A host site's worker may take none of Vidima's queues.
    if queues := [name for name in sender.app.amqp.queues.consume_from if node_queues([name])]:
        watchdog = Watchdog(sender, queues)
        watchdog.start()
        stop_heartbeat = start_heartbeat(WORKER, queues=queues, is_stalled=watchdog.is_stalled)
        signals.worker_shutdown.connect(lambda **_: stop_heartbeat(), weak=False)


def _stop_claiming(**_: object) -> None:
    worker.stopping.set()
    os.write(2, b"The worker finishes its steps and starts no other.\n")  # logging is not safe in a signal handler


def drop_stale_connections(**_: object) -> None:
    close_old_connections()
    connection.health_check_done = True  # the worker's first read is the check, and reconnects if it fails


def _keep_django_logging(**_: object) -> None:
    """Celery sets up logging of its own unless this signal has a receiver."""
