"""`vidima.start` and its siblings, for async programs. Their database work runs on a few shared threads.

None joins a transaction. A call that is cancelled may still take effect, so give `start` and `send` a key.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from vidima import threads
from workflow.definition.values import Budget
from workflow.machine.enums import PriorityName
from workflow.machine.feed import ThreadEvent
from workflow.runtime.flow import Flow

__all__ = ["cancel", "events", "result", "send", "start", "status"]

T = TypeVar("T")


async def start(
    flow: Flow[Any] | str,
    values: Mapping[str, object],
    *,
    key: str | None = None,
    by: str | None = None,
    budget: Budget | None = None,
    priority: PriorityName = "normal",
) -> str:
    return await _change(partial(threads.start, flow, values, key=key, by=by, budget=budget, priority=priority))


async def send(thread_id: str, wait: str, value: object, *, key: str | None = None) -> None:
    await _change(partial(threads.send, thread_id, wait, value, key=key))


async def status(thread_id: str) -> dict[str, Any]:
    return await _run(partial(threads.status, thread_id))


async def cancel(thread_id: str, *, reason: str = threads.CANCEL_REASON, by: str | None = None) -> None:
    await _change(partial(threads.cancel, thread_id, reason=reason, by=by))


async def result(thread_id: str, timeout: float | None = 30) -> Any:
    """It holds no thread while it waits."""
    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    while (state := await _run(partial(threads.state_if_ended, thread_id))) is None:
        follower = await _run(partial(threads.follower_from_now, thread_id))
        try:
            async with asyncio.timeout_at(deadline), aclosing(follower.__aiter__()) as batches:
                async for _ in batches:
                    continue
        except TimeoutError:
            raise threads.timed_out(thread_id, timeout) from None
    return state


async def events(thread_id: str, after: str | None = None) -> AsyncGenerator[ThreadEvent, None]:
    """It holds no thread while it waits."""
    follower = await _run(partial(threads.follower, thread_id, after))
    async with aclosing(follower.__aiter__()) as batches:
        async for batch in batches:
            for event in batch:
                yield event


async def _change(work: Callable[[], T]) -> T:
    return work() if threads.stand_in else await _run(work)


async def _run(work: Callable[[], T]) -> T:
    if not threads.django_is_set_up.is_set():
        await asyncio.to_thread(_set_up)
    from workflow.store.offload import offload

    return await offload(work)


def _set_up() -> None:
    from django.db import connections

    threads.set_up_django()
    connections.close_all()  # of this thread, which belongs to the caller's event loop
