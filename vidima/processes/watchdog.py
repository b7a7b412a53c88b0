"""Notices a worker that has stopped taking messages, and makes it connect to the broker again.

A Celery worker can stop for good, with no error. On Redis, for one, Kombu frees a message's prefetch slot only after
Redis has answered the acknowledgement. If Redis is down then, the slot is lost, and a worker with no slot left never
reads from its connection again. Vidima's own app turns those acknowledgements off, but a host site's app may not.
So this looks for the symptom, whatever the cause: messages wait, the worker has room, and none arrives.
"""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from celery import signals
from celery.worker import state

from workflow.errors import cause_of

EVERY_SECONDS = 2
CHECKS_TO_RECONNECT = 2  # in a row
CHECKS_TO_REPORT = 4  # by then, connecting again has not helped

logger = logging.getLogger("vidima.health")


class Watchdog:
    """It has a thread of its own, so it also reports an event loop that is blocked."""

    def __init__(self, consumer: Any, queues: Sequence[str]) -> None:
        self._consumer, self._queues = consumer, queues
        self._stop = threading.Event()
        self._has_received = False  # since the last check
        self._failed_checks = 0
        self._broker: Any = None

    def start(self) -> None:
        signals.task_received.connect(self._note_message, weak=False)
        signals.worker_shutting_down.connect(lambda **_: self._stop.set(), weak=False)
        threading.Thread(target=self._watch, name="vidima-watchdog", daemon=True).start()

    def is_stalled(self) -> bool:
        return self._failed_checks >= CHECKS_TO_REPORT and not self._stop.is_set()

    def _note_message(self, **_: object) -> None:
        self._has_received = True

    def _watch(self) -> None:
        while not self._stop.wait(EVERY_SECONDS):
            has_received, self._has_received = self._has_received, False
            has_room = len(state.reserved_requests) < self._consumer.pool.num_processes
            is_failed = has_room and not has_received and self._messages_wait()
            self._failed_checks = self._failed_checks + 1 if is_failed else 0
            if is_failed and self._failed_checks % CHECKS_TO_RECONNECT == 0:
                self._reconnect()

    def _messages_wait(self) -> bool:
        app = self._consumer.app
        self._broker = self._broker or app.connection_for_read()
        try:
            self._broker.ensure_connection(max_retries=0)
            queues = (app.amqp.queues[name].bind(self._broker.default_channel) for name in self._queues)
            return any(queue.queue_declare().message_count for queue in queues)
        except Exception as error:  # each transport has errors of its own; the heartbeat reports a broker that is down
            logger.debug("The broker's queues could not be counted (%s).", cause_of(error))
            self._broker.collect()
            self._broker = None
            return False

    def _reconnect(self) -> None:
        """Celery connects again when its event loop raises a connection error. Running steps are not affected."""
        consumer, stalled = self._consumer, self._consumer.connection
        if stalled is None or consumer.hub is None:  # it is connecting already, or its pool has no event loop
            return

        def fail() -> None:
            if consumer.connection is stalled and not self._has_received and not self._stop.is_set():
                raise stalled.connection_errors[0]("Messages wait, and this worker has room but receives none.")

        logger.warning("This worker has stopped receiving messages, and connects to the broker again.")
        consumer.hub.call_soon(fail)
