"""The embedded broker: a kombu transport with one folder a queue and one file a message.

kombu's own file transport shows readers half-written files, and lists every queue's backlog for each message.
"""

import logging
import os
import socket
import time
import uuid
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps, loads
from kombu.utils.scheduling import FairCycle

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # at 0.05, an idle installation uses 2% of a core


class Channel(virtual.Channel):
    def __init__(self, connection: Any, **options: Any) -> None:
        super().__init__(connection, **options)
        self._folder = Path(connection.client.transport_options["folder"])
        self._listed: defaultdict[str, deque[str]] = defaultdict(deque)

    def has_messages(self) -> bool:
        return any(self._listed[queue] or self._names(queue) for queue in self._active_queues)

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        folder = self._folder / queue
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{time.time_ns():020}-{uuid.uuid4().hex}"
        draft = folder / f"{name}.draft"
        draft.write_text(dumps(message))
        draft.rename(folder / f"{name}.json")

    def _get(self, queue: str, timeout: float | None = None) -> dict[str, Any]:
        # One listing serves until it is used up, so a long backlog is not sorted again for each message.
        names = self._listed[queue]
        if not names:
            names.extend(sorted(self._names(queue)))
        while names:
            path = self._folder / queue / names.popleft()
            try:
                return self._take(path)
            except FileNotFoundError:
                continue  # another worker was first
            except (OSError, ValueError, LookupError, TypeError):
                logger.warning("Skipped the unreadable broker message %s", path.name)
                with suppress(OSError):
                    path.rename(path.with_suffix(".unreadable"))
        raise Empty

    def _take(self, path: Path) -> dict[str, Any]:
        message: dict[str, Any] = loads(path.read_bytes())
        self.Message(message, channel=self)  # raises here, rather than in the worker's loop, if it is malformed
        path.unlink()  # succeeds for only one reader
        return message

    def _names(self, queue: str) -> list[str]:
        try:
            return [name for name in os.listdir(f"{self._folder}/{queue}") if name.endswith(".json")]  # noqa: PTH208
        except FileNotFoundError:
            return []

    def _size(self, queue: str) -> int:
        return len(self._names(queue))

    def _purge(self, queue: str) -> int:
        names = self._names(queue)
        for name in names:
            (self._folder / queue / name).unlink(missing_ok=True)
        return len(names)


class Transport(virtual.Transport):
    """Runs on Celery's event loop, as the Redis transport does.

    The blocking loop would not do. It acknowledges finished tasks only every two seconds when its prefetch is full,
    and its pool's processes share one lock, so that killing the one that holds it blocks the others forever.
    """

    Channel = Channel
    driver_type = driver_name = "filesystem"
    implements = virtual.Transport.implements.extend(asynchronous=True)
    polling_interval = POLL_SECONDS
    cycle: FairCycle
    channels: list[Any]

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        # Each turn of the loop looks for messages, and a task that finishes makes it turn. The timer is for when idle.
        loop.on_tick.add(self._deliver_waiting)
        loop.call_repeatedly(POLL_SECONDS, lambda: None)
        self._wake_reader, self._wake_writer = socket.socketpair()
        loop.add_reader(self._wake_reader, self._wake_reader.recv, 4096)

    def _deliver_waiting(self) -> None:
        # An idle worker comes here ten times a second, and listing the folders is cheaper than kombu's cycle.
        if not any(channel.has_messages() for channel in self.channels):
            return
        delivered = False
        with suppress(Empty):  # also raised when the prefetch is full
            while True:
                self.cycle.get(self._deliver)
                delivered = True
        if delivered:
            self._wake_writer.send(
                b"."
            )  # the pool hands tasks to its processes on the next turn, which must come at once
