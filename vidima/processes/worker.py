"""The worker process: Celery, with a pool of processes or of threads."""

import os
import socket
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning
from django.db import close_old_connections, connection, connections

from vidima.processes.watchdog import Watchdog
from workflow import worker
from workflow.broker import celery_app, node_queues
from workflow.health import WORKER, start_heartbeat
from workflow.scheduler import scheduler
from workflow.signals import run_deferred


def join_celery() -> None:
    """Register the task and the Celery signals that every worker needs, also a host site's own."""
    import_module("workflow.tasks")
    signals.worker_init.connect(run_deferred)  # before the pool forks
    signals.worker_init.connect(_serve_queues)
    signals.worker_ready.connect(_report_alive)
    signals.worker_shutting_down.connect(_stop_claiming)


def work(*, pool: str, concurrency: int, queues: Sequence[str]) -> int:
    """Run until stopped, and return the exit status."""
    join_celery()
    signals.task_prerun.connect(_drop_stale_connections)
    signals.setup_logging.connect(_keep_django_logging)
    # Celery's warning against root is about pickled messages, and this app accepts only JSON.
    warnings.simplefilter("ignore", SecurityWarning)
    connections.close_all()  # a connection must not cross the fork

    worker = celery_app().Worker(
        hostname=f"vidima-{os.getpid()}@{socket.gethostname()}",
        pool_cls=pool,
        concurrency=concurrency,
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


def _drop_stale_connections(**_: object) -> None:
    close_old_connections()
    connection.health_check_done = True  # the worker's first read is the check, and reconnects if it fails


def _keep_django_logging(**_: object) -> None:
    """Celery sets up logging of its own unless this signal has a receiver."""
