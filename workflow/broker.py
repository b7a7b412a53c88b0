"""The message that tells a worker that a thread has work due. If one is lost, the sweeper sends it again."""

import logging
import time
from typing import TYPE_CHECKING
from uuid import UUID, uuid4

from django.conf import settings
from django.utils.module_loading import import_string

from workflow.errors import cause_of

if TYPE_CHECKING:
    from celery import Celery

TASK = "vidima.drive"
QUEUE, BULK_QUEUE = "vidima", "vidima.bulk"
QUIET_SECONDS = 2  # after a failure, so that a dead broker does not slow every request

logger = logging.getLogger("vidima.engine")
_quiet_until = 0.0


def celery_app() -> "Celery":
    from celery import current_app  # slow to import, and most commands send no message

    path = getattr(settings, "VIDIMA_CELERY_APP", None)
    return import_string(path) if path else current_app


def wake(thread_id: UUID, *, bulk: bool) -> bool:
    global _quiet_until
    if time.monotonic() < _quiet_until:
        return False
    try:
        _publish(thread_id, BULK_QUEUE if bulk else QUEUE)
    except Exception as error:
        _quiet_until = time.monotonic() + QUIET_SECONDS
        logger.warning("The broker did not accept a message (%s); the sweeper will send it later.", cause_of(error))
        return False
    return True


def _publish(thread_id: UUID, queue: str) -> None:
    """The least that Celery's message protocol, version 2, requires. `send_task` takes half as much CPU again."""
    app = celery_app()
    with app.producer_pool.acquire(block=True) as producer:
        producer.publish(
            ([str(thread_id)], {}, None),
            headers={"lang": "py", "task": TASK, "id": str(uuid4())},
            exchange="",
            routing_key=queue,
            declare=[app.amqp.queues[queue]],
            serializer=app.conf.task_serializer,
        )
