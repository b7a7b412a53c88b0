"""One run of a pydantic-ai agent, which stops at each model request, tool call or other unit of work.

The run's code is on an event loop that the whole process shares, so MCP sessions and HTTP connections outlast a step.
It never touches the engine: it posts a `Unit` and waits. A node's thread then executes and records the unit, and
answers with an `Entry`. Given the entries so far, a new run in any process gets to the same unit without executing any.
"""

import asyncio
import os
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic_ai.durable_exec import record_durable_unit, replay_scope
from pydantic_ai.models import Model
from pydantic_ai.usage import RunUsage

from workflow.errors import Fatal

MODEL, TOOL = "model", "tool "  # a unit with any other name does not decide where the run goes
POLL_SECONDS = 0.2  # a thread cannot be timed out while it waits on a lock
CLOSE_SECONDS = 5
MAX_THREADS = 256  # for the synchronous tools of all runs

current: ContextVar["Run"] = ContextVar("current")

_loop_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a thread does not survive a fork


class Entry(BaseModel):
    """How a unit ended."""

    model_config = ConfigDict(frozen=True)

    unit: str
    result: JsonValue = Field(default=None, exclude_if=lambda value: value is None)
    failure: str = Field(default="", exclude_if=lambda text: not text)
    note: str = Field(default="", exclude_if=lambda text: not text)  # for the model, before a tool's result


@dataclass(eq=False)
class Unit:
    name: str
    body: Callable[..., Awaitable[Any]]
    usage: RunUsage  # the run's total, which an agent inside the body may add to
    spent_inside: RunUsage = field(default_factory=RunUsage, init=False)
    _orders: asyncio.Queue[Entry | tuple[tuple[Any, ...], Future[Any]]] = field(
        default_factory=asyncio.Queue, init=False
    )
    _is_over: bool = field(default=False, init=False)

    def execute(self, *arguments: Any) -> Any:
        """Run the body in the task that posted it, and wait."""
        outcome: Future[Any] = Future()
        _loop().call_soon_threadsafe(self._orders.put_nowait, (arguments, outcome))
        while not wait([outcome], POLL_SECONDS).done:
            if self._is_over and not outcome.done():
                raise TimeoutError("the agent stopped waiting for this call")
        return outcome.result()

    async def _serve(self) -> Entry:
        try:
            while not isinstance(order := await self._orders.get(), Entry):
                await self._run_body(*order)
            return order
        finally:
            self._is_over = True

    async def _run_body(self, arguments: tuple[Any, ...], outcome: Future[Any]) -> None:
        before = copy(self.usage)
        try:
            result = await self.body(*arguments)
        except BaseException as error:
            self.spent_inside = self.usage - before
            if isinstance(error, asyncio.CancelledError):
                raise
            outcome.set_exception(error)
        else:
            self.spent_inside = self.usage - before
            outcome.set_result(result)


@dataclass(frozen=True)
class Ended:
    output: Any = None
    error: BaseException | None = None


class Run:
    def __init__(self, start: Callable[[], Awaitable[Any]], entries: Sequence[Entry], *, has_budget: bool) -> None:
        self.entries, self.has_budget = list(entries), has_budget
        self.model: Model | None = None  # of the newest request
        self.need_approval: set[str] = set()  # ids of the tool calls for which the agent's own code asks for it
        self._recorded: defaultdict[str, deque[Entry]] = defaultdict(deque)
        for entry in entries:
            self._recorded[entry.unit].append(entry)
        self._posted: deque[Unit | Ended] = deque()
        self._changed = threading.Condition()
        self._has_ended = threading.Event()
        self._is_closed = False
        self._task = asyncio.run_coroutine_threadsafe(self._main(start), _loop())

    # On the event loop.

    @property
    def is_replaying(self) -> bool:
        return any(left for name, left in self._recorded.items() if _decides(name))

    async def post(self, unit: Unit) -> Entry:
        if self._is_closed:
            raise asyncio.CancelledError
        if recorded := self._recorded[unit.name]:
            record_durable_unit(executed=False)
            return recorded.popleft()
        self._post(unit)
        entry = await unit._serve()
        record_durable_unit(executed=True)
        return entry

    async def _main(self, start: Callable[[], Awaitable[Any]]) -> None:
        current.set(self)
        try:
            with replay_scope():
                self._post(Ended(output=await start()))
        except BaseException as error:
            self._post(Ended(error=error))
        finally:
            self._has_ended.set()

    def _post(self, item: Unit | Ended) -> None:
        with self._changed:
            self._posted.append(item)
            self._changed.notify()

    # In a node's thread.

    def pending(self) -> Unit | Ended:
        """Wait for the oldest unit that has no answer, or for the end."""
        with self._changed:
            while not self._posted or (isinstance(self._posted[0], Unit) and self._posted[0]._is_over):
                if self._posted:
                    self._posted.popleft()
                else:
                    self._changed.wait(POLL_SECONDS)
            item = self._posted[0]
        moves_on = _decides(item.name) if isinstance(item, Unit) else item.error is None
        if moves_on and self.is_replaying:
            raise Fatal(
                "the agent no longer takes the path that was recorded; "
                "its hooks, validators and tool filters must decide alike each time"
            )
        return item

    def answer(self, unit: Unit, entry: Entry) -> None:
        with self._changed:
            self._posted.remove(unit)
        self.entries.append(entry)
        _loop().call_soon_threadsafe(unit._orders.put_nowait, entry)

    def cancel(self) -> None:
        self._is_closed = True
        self._task.cancel()

    def close(self) -> None:
        """Cancel the run, and give it time to release what it holds."""
        self.cancel()
        self._has_ended.wait(CLOSE_SECONDS)


def call_later(seconds: float, callback: Callable[[], object]) -> None:
    _loop().call_soon_threadsafe(_loop().call_later, seconds, callback)


def _decides(name: str) -> bool:
    return name == MODEL or name.startswith(TOOL)


def _loop() -> asyncio.AbstractEventLoop:
    with _loop_lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
            threading.Thread(target=_run_for_ever, args=(loop,), name="vidima-agents", daemon=True).start()
        return _loops[os.getpid()]


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # asyncio stops the loop for these, and also fails their task
            loop.run_forever()
