"""The message that tells a worker that a thread has work due. If one is lost, the sweeper sends it again."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

from django.conf import settings
from django.utils.module_loading import import_string

from workflow.definition.graph import DEFAULT_QUEUE
from workflow.errors import cause_of
from workflow.machine.enums import Priority

if TYPE_CHECKING:
    from celery import Celery

TASK = "vidima.drive"
QUEUE, BULK_QUEUE = "vidima", "vidima.bulk"
AMQP_SECONDS = 2  # for RabbitMQ to take a message
QUIET_SECONDS = 2  # after a failure, so that a dead broker does not slow every request

logger = logging.getLogger("vidima.engine")
_quiet_until = 0.0


def celery_app() -> "Celery":
    from celery import current_app  # slow to import, and most commands send no message

    path = getattr(settings, "VIDIMA_CELERY_APP", None)
    return import_string(path) if path else current_app


def queue_name(queue: str, priority: int = Priority.NORMAL) -> str:
    """The broker's queue for a node's queue."""
    if queue == DEFAULT_QUEUE:
        return BULK_QUEUE if priority == Priority.LOW else QUEUE
    return f"{QUEUE}.{queue}"


def node_queues(names: Iterable[str]) -> set[str]:
    """The reverse of `queue_name`. It leaves out a host site's own queues."""
    ours = (name for name in names if name.partition(".")[0] == QUEUE)
    return {DEFAULT_QUEUE if name in (QUEUE, BULK_QUEUE) else name.partition(".")[2] for name in ours}


def wake(thread_id: UUID, queue: str = DEFAULT_QUEUE, priority: int = Priority.NORMAL) -> bool:
    global _quiet_until
    if time.monotonic() < _quiet_until:
        return False
    try:
        _publish(thread_id, queue_name(queue, priority), priority)
    except Exception as error:
        _quiet_until = time.monotonic() + QUIET_SECONDS
        logger.warning("The broker did not accept a message (%s); the sweeper will send it later.", cause_of(error))
        return False
    return True


def _publish(thread_id: UUID, queue: str, priority: int) -> None:
    """The least that Celery's message protocol, version 2, requires. `send_task` takes half as much CPU again."""
    app = celery_app()
    with app.producer_pool.acquire(block=True) as producer, _time_limit(producer):
        producer.publish(
            ([str(thread_id), int(priority)], {}, None),
            headers={"lang": "py", "task": TASK, "id": str(uuid4())},
            exchange="",
            routing_key=queue,
            declare=[app.amqp.queues[queue]],
            serializer=app.conf.task_serializer,
        )


@contextmanager
def _time_limit(producer: Any) -> Iterator[None]:
    """The AMQP client would wait for ever on a broker that is frozen, or has blocked publishers for lack of memory."""
    if producer.connection.transport.driver_type != "amqp":
        yield
        return
    socket = producer.channel.connection.sock
    usual = socket.gettimeout()  # a host site's tasks share the connection
    socket.settimeout(AMQP_SECONDS)
    try:
        yield
    except OSError:
        producer.connection.collect()  # closing it in the usual way would wait for an answer
        raise
    socket.settimeout(usual)
