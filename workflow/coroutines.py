"""Runs a flow's `async def` code from the engine, which is synchronous like Django's ORM."""

import asyncio
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

MAX_CALLS_AT_ONCE = 100  # from one node; asyncio's own default depends on the number of cores


def synchronous(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *arguments: awaited(function(*arguments)))


def awaited(result: Any) -> Any:
    """A function's result, awaited if needed. Only its result shows whether a decorated function is async."""
    return run_to_end(result) if inspect.isawaitable(result) else result


async def resolved(result: Any) -> Any:
    """Awaits more than once where an `async` decorator returns its function's coroutine."""
    while inspect.isawaitable(result):
        result = await result
    return result


def run_to_end(work: Awaitable[T]) -> T:
    """Returns only once the calls that `work` began have ended, so that a reply which was paid for is recorded."""

    async def main() -> T:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_CALLS_AT_ONCE))
        result: T = await resolved(work)
        return result

    return off_loop(lambda: asyncio.run(main()))


def off_loop(work: Callable[[], T]) -> T:
    """Do blocking work and wait for it, in another thread if an event loop runs in this one."""
    if not in_loop():
        return work()
    outcome: Future[T] = Future()

    def do() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(do,), daemon=True).start()
    return outcome.result()


def in_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
