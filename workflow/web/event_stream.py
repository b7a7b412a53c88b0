"""A thread's events as server-sent events, for the API and the thread's page."""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse

from workflow.following import Follower
from workflow.machine.feed import ThreadEvent
from workflow.store.offload import offload

MEDIA_TYPE = "text/event-stream"
RECHECK_SECONDS = 10

# Neither a proxy nor a host site's middleware may hold events back, to buffer or compress them.
_HEADERS = {"X-Accel-Buffering": "no", "Content-Encoding": "identity"}

Render = Callable[[ThreadEvent], dict[str, Any] | None]


def event_stream(
    follower: Follower, *, may_read: Callable[[], bool], render: Render = ThreadEvent.as_json
) -> HttpResponseBase:
    """`may_read` is asked again while the stream is open. `render` gives an event's data, or None to leave it out."""
    # 204 tells a browser to stop reconnecting.
    return HttpResponse(status=204) if follower.is_finished else EventStream(follower, may_read, render)


class EventStream(StreamingHttpResponse):
    """Under ASGI it holds no thread and no connection. A WSGI server iterates it on the request's thread."""

    def __init__(self, follower: Follower, may_read: Callable[[], bool], render: Render) -> None:
        self._follower, self._may_read, self._render = follower, may_read, render
        self._checked_at = time.monotonic()
        super().__init__(self._blocking(), content_type=MEDIA_TYPE, headers=_HEADERS)

    def _blocking(self) -> Iterator[bytes]:
        for batch in self._follower:
            if self._needs_check(batch) and not self._check():
                return
            yield self._encoded(batch)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async with aclosing(self._follower.__aiter__()) as batches:
            async for batch in batches:
                if self._needs_check(batch) and not await offload(self._check):
                    return
                yield self._encoded(batch)

    def _needs_check(self, batch: list[ThreadEvent]) -> bool:
        return bool(batch) and time.monotonic() - self._checked_at >= RECHECK_SECONDS

    def _check(self) -> bool:
        self._checked_at = time.monotonic()
        return self._may_read()

    def _encoded(self, batch: list[ThreadEvent]) -> bytes:
        """With no event, a comment, so that a proxy keeps the connection. JSON has no line break to end a field."""
        messages = (
            f"id: {event.cursor}\nevent: {event.kind}\ndata: {json.dumps(data)}\n\n"
            for event in batch
            if (data := self._render(event)) is not None
        )
        return "".join(messages).encode() or b":\n\n"
