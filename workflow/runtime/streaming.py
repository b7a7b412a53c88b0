"""Stores a model's text in chunks while the model is still writing it, for `ctx.ask(stream=True)`."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from workflow.config import config

PAUSE_SECONDS = 0.1  # between chunks
LONGEST_PAUSE_SECONDS = 2
RESET = b""  # a chunk that voids the earlier ones of its call

WriteChunk = Callable[[int, int, bytes], None]  # the call's number, the chunk's number in that call, and its text


class TextStream:
    """The text of one `ask`, which may try several models, each in a call of its own."""

    def __init__(self, write: WriteChunk) -> None:
        self._write = write
        self._current: _CallText | None = None

    @contextmanager
    def of_call(self, call: int) -> Iterator[None]:
        """Text that is added in this block belongs to that call."""
        self._current = _CallText(partial(self._write, call))
        try:
            yield
        finally:
            self._current.is_over.set()

    def add(self, text: str) -> None:
        """It never blocks, since all model calls of a process share one event loop."""
        if self._current and text:
            self._current.add(text)

    def finish(self, call: int, reply: bytes) -> None:
        """Make the call's chunks add up to its reply. A reply that was not streamed, or is reused, is one chunk."""
        (self._current or _CallText(partial(self._write, call))).finish(reply)


class _CallText:
    def __init__(self, write: Callable[[int, bytes], None]) -> None:
        self._write = write
        self.is_over = threading.Event()
        self._arrived: deque[str] = deque()
        self._written, self._chunks = bytearray(), 0
        self._writer = threading.Thread(target=self._write_regularly, name="vidima-text", daemon=True)

    def add(self, text: str) -> None:
        self._arrived.append(text)
        if self._writer.ident is None:
            self._writer.start()

    def finish(self, reply: bytes) -> None:
        if self._writer.ident is not None:
            self._writer.join()
        if not reply.startswith(self._written):
            self._put(RESET)
            self._written.clear()
        if rest := reply[len(self._written) :]:
            self._put(rest)

    def _write_regularly(self) -> None:
        pause = 0.0
        while not self.is_over.wait(pause):
            began = time.monotonic()
            chunk = "".join(self._arrived.popleft() for _ in range(len(self._arrived))).encode(errors="replace")
            if len(self._written) + len(chunk) > config().max_value_bytes:
                return  # the reply will be refused for its size
            if chunk:
                self._put(chunk)
            # Chunks grow when the database is busy, so that they do not crowd out the commits of steps.
            pause = min(max(PAUSE_SECONDS, 10 * (time.monotonic() - began)), LONGEST_PAUSE_SECONDS)

    def _put(self, chunk: bytes) -> None:
        self._write(self._chunks + 1, chunk)
        self._chunks += 1
        self._written += chunk
