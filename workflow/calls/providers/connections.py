"""One event loop and one pool of connections for all the model calls of a process."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx2

T = TypeVar("T")

CONNECT_SECONDS = 10
LONGEST_SECONDS = 3600  # each model has a shorter timeout of its own
IDLE_CONNECTIONS = 100

# The body of the newest JSON response in this task, for what an SDK's own parsing would round.
received: ContextVar[list[bytes]] = ContextVar("received")


async def _keep_body(response: httpx2.Response) -> None:
    if response.is_success and "json" in response.headers.get("content-type", ""):
        received.get([])[:] = [await response.aread()]


class Connections:
    def __init__(self) -> None:
        # Workers bound the calls in flight, so the pool need not.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=IDLE_CONNECTIONS)
        timeout = httpx2.Timeout(LONGEST_SECONDS, connect=CONNECT_SECONDS)
        self.http = httpx2.AsyncClient(limits=limits, timeout=timeout, event_hooks={"response": [_keep_body]})
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vidima-models", daemon=True).start()

    def wait_for(self, request: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(request, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # a node that timed out hangs up


_by_process: dict[int, Connections] = {}  # neither a thread nor a socket may cross a fork
_making = threading.Lock()


def connections() -> Connections:
    with _making:
        if os.getpid() not in _by_process:
            _by_process[os.getpid()] = Connections()
        return _by_process[os.getpid()]
