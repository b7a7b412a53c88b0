import inspect
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypeVar

from pydantic_core import from_json, to_json

from workflow.calls.outgoing import CallFailed
from workflow.calls.secrets import scrub
from workflow.definition.codec import Codec, Unstorable
from workflow.definition.nodes import source_digest
from workflow.errors import Fatal
from workflow.rules.spending import TOOL, Reply, Request
from workflow.rules.words import CallStatus

P = ParamSpec("P")
T = TypeVar("T")

REQUEST_FORMAT = 1


class Tool(Generic[P, T]):
    """A function whose calls, made with `ctx.call`, are recorded."""

    def __init__(self, function: Callable[P, T], *, version: str) -> None:
        self.function, self.name, self.version = function, function.__name__, str(version)
        self.source_digest = source_digest(function)

    @cached_property
    def codec(self) -> Codec:
        return Codec(typing.get_type_hints(self.function).get("return", Any))


def tool(*, version: str) -> Callable[[Callable[P, T]], Tool[P, T]]:
    return lambda function: Tool(function, version=version)


class ToolUse(Generic[T]):
    def __init__(self, tool: Tool[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tool, self.bound = tool, inspect.signature(tool.function).bind(*args, **kwargs)
        body = {"format": REQUEST_FORMAT, "tool": tool.name, "version": tool.version, "arguments": self.bound.arguments}
        self.request = Request(
            kind=TOOL,
            name=tool.name,
            version=tool.version,
            source_digest=tool.source_digest,
            body=to_json(body, serialize_unknown=True, bytes_mode="base64"),
        )

    def send(self) -> Reply:
        try:
            return Reply(body=self._stored(self.tool.function(*self.bound.args, **self.bound.kwargs)))
        except Exception as error:
            failed = Reply(status=CallStatus.FAILED, reason=f"raised {type(error).__name__}", error=scrub(str(error)))
            raise CallFailed(failed, error) from None

    def read(self, body: bytes) -> T:
        value: T = self.tool.codec.decode([from_json(body)])[0]
        return value

    def _stored(self, value: T) -> bytes:
        try:
            return to_json(self.tool.codec.encode([value])[0])
        except Unstorable as error:
            raise Fatal(f"the result of the tool {self.tool.name} was refused: {error}") from None
