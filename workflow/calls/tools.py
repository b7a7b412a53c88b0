"""`Tool`, a function whose calls are recorded, and `ToolUse`, one call of it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from pydantic_core import PydanticSerializationError, from_json, to_json

from workflow.calls.errors import raised
from workflow.coroutines import resolved, run_to_end
from workflow.definition.attachments import request_json, with_files
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.nodes import function_name, refuse_generator, source_digest, type_hints
from workflow.errors import Fatal, FlowError, NotPerformed
from workflow.machine.budgets import TOOL, CallRequest, CallResult
from workflow.money import dollars, to_nanos

P = ParamSpec("P")
T = TypeVar("T")

REQUEST_FORMAT = 1


class Tool(Generic[P, T]):
    """A function whose calls, made with `ctx.call`, are recorded. `price` is dollars for one call."""

    def __init__(self, function: Callable[P, T | Awaitable[T]], *, version: str, price: Decimal | str = "0") -> None:
        self.function = function
        self.name = function_name(function)
        refuse_generator(function, f"the tool {self.name}")
        self.version = str(version)
        self.price = dollars(price)
        self.source_digest = source_digest(function)

    def __repr__(self) -> str:
        return f"<Tool {self.name} {self.version}>"

    @cached_property
    def codec(self) -> Codec:
        """The codec of its result. Built on first use, since the return type may be defined below the tool."""
        return Codec(type_hints(self.function).get("return", Any))

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def check(self) -> None:
        """Refuse a return type that cannot be stored, before the function has had any effect."""
        try:
            _ = self.codec
        except (Unstorable, NameError) as error:
            raise FlowError(f"The result of the tool {self.name} cannot be stored: {error}") from None


class _Declare(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Tool[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Tool[P, T]: ...


def tool(*, version: str, price: Decimal | str = "0") -> _Declare:
    def declare(function: Callable[..., Any], /) -> Tool[..., Any]:
        return Tool(function, version=version, price=price)

    return cast(_Declare, declare)


class ToolUse(Generic[T]):
    loop: asyncio.AbstractEventLoop | None = None  # where an `async def` tool runs; without one it gets its own
    needs_script = True  # in the test kit

    def __init__(
        self,
        tool: Tool[..., T],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        *,
        unrecorded: Mapping[str, Any] | None = None,
    ) -> None:
        """`unrecorded` are arguments that the engine itself supplies."""
        if not isinstance(tool, Tool):
            raise Fatal(f"{getattr(tool, '__name__', tool)} is not a tool; declare it with `vidima.tool`")
        try:
            tool.check()
        except FlowError as error:
            raise Fatal(str(error)) from None
        self.tool = tool
        supplied = unrecorded or {}
        self.bound = tool.signature.bind(*args, **kwargs, **supplied)
        arguments = {name: value for name, value in self.bound.arguments.items() if name not in supplied}
        self.request = CallRequest(
            kind=TOOL,
            name=tool.name,
            version=tool.version,
            source_digest=tool.source_digest,
            body=self._body(arguments),
            price={"call": f"{tool.price:f}"} if tool.price else None,
            worst_nanos=to_nanos(tool.price),
        )

    def turn(self) -> AbstractContextManager[None]:
        """The call is recorded, made and read within this."""
        return nullcontext()

    def send(self) -> CallResult:
        price = to_nanos(self.tool.price)
        try:
            result = self.tool.function(*self.bound.args, **self.bound.kwargs)
            value = self._awaited(result) if inspect.isawaitable(result) else result
            return CallResult(body=self._stored(value), cost_nanos=price)
        except Exception as error:
            raise raised(error, cost_nanos=0 if isinstance(error, NotPerformed) else price) from None

    def read(self, body: bytes) -> T:
        value: T = self.tool.codec.decode([from_json(body)])[0]
        return value

    def _awaited(self, result: Any) -> Any:
        if self.loop:
            return asyncio.run_coroutine_threadsafe(resolved(result), self.loop).result()
        return run_to_end(result)

    def _body(self, arguments: dict[str, Any]) -> bytes:
        if used_up := [name for name, value in arguments.items() if _holds_iterator(value)]:
            raise Fatal(
                f"the argument `{used_up[0]}` of the tool {self.tool.name} cannot be recorded: "
                "that would use up an iterator; pass a list"
            )
        # A set's order differs from one process to the next, and the same request must give the same bytes.
        ordered = {
            name: sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            for name, value in arguments.items()
        }
        body = {"format": REQUEST_FORMAT, "tool": self.tool.name, "version": self.tool.version, "arguments": ordered}
        try:
            return request_json(body)
        except PydanticSerializationError as error:
            raise Fatal(f"the arguments of the tool {self.tool.name} cannot be recorded: {error}") from None

    def _stored(self, value: object) -> bytes:
        try:
            return with_files(to_json(self.tool.codec.encode([value])[0]), load=True)
        except Unstorable as error:
            raise Fatal(f"the result of the tool {self.tool.name} was refused: {error}") from None


def _holds_iterator(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_iterator, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Iterator)
