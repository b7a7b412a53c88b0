"""Database work for coroutines. It runs on a few threads, so any number of callers share a few connections."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from django.db import close_old_connections

THREADS = 4

T = TypeVar("T")


async def offload(work: Callable[[], T]) -> T:
    """If the caller is cancelled, work that has begun still ends."""

    def as_a_request() -> T:
        close_old_connections()
        try:
            return work()
        finally:
            close_old_connections()

    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), context.run, as_a_request)


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "vidima-database")
