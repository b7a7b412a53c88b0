"""The node objects that a flow is wired with. Each holds its node's code; the graph holds its settings."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from datetime import datetime
from functools import partial, wraps
from typing import Any, Generic, NamedTuple, TypeVar

from workflow.coroutines import awaited
from workflow.definition import graph
from workflow.definition.codec import Codec
from workflow.definition.state import Field, Patch, ReadTracker, State
from workflow.definition.values import Choice, Risk
from workflow.errors import FlowError
from workflow.signing import canonical

T = TypeVar("T")


def _code_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind a partial or a callable object."""
    while isinstance(function, partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def function_name(function: Callable[..., Any]) -> str:
    """A partial has its function's name, and a callable object its class's, unless it was given a `__name__`."""
    unnamed = function_name(function.func) if isinstance(function, partial) else type(function).__name__
    return getattr(function, "__name__", unnamed)


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """The types of the parameters that a caller can pass, and of the result."""
    hints = typing.get_type_hints(_code_of(inspect.unwrap(function)), include_extras=True)
    names = {*inspect.signature(function).parameters, "return"}
    return {name: hint for name, hint in hints.items() if name in names}


def refuse_generator(function: Callable[..., Any], what: str) -> None:
    code = _code_of(function)
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise FlowError(f"Use `return` in place of `yield` in {what}: calling a generator runs none of its code.")


def source_digest(function: Callable[..., Any]) -> str:
    return canonical.source_digest(_code_of(inspect.unwrap(function)))


def description_of(function: Callable[..., Any]) -> str:
    """The first paragraph of its docstring."""
    code = function if inspect.isroutine(function) else _code_of(function)
    return inspect.cleandoc(code.__doc__ or "").partition("\n\n")[0]


def read_only(function: Callable[[Any], Any], what: str) -> Callable[[State], Any]:
    """Wrap a function that only reads the state. It returns no patch, so a change in place is an error."""
    refuse_generator(function, what)

    @wraps(function, updated=())
    def read(state: State) -> Any:
        tracker = ReadTracker()
        result = awaited(function(state._tracked_by(tracker)))
        tracker.check()
        return result

    return read


class Node:
    def __init__(
        self, name: str, body: Callable[..., Any] | None = None, probe: Callable[..., Patch | None] | None = None
    ) -> None:
        for function, what in ((body, name), (probe, f"the probe of {name}")):
            if function:
                refuse_generator(function, what)
        self.name, self.body, self.probe = name, body, probe
        # Computed now: by the time the node runs, a deploy may have replaced the file.
        self.source_digest = source_digest(body) if body else ""
        self.description = description_of(body) if body else ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Approval(Generic[T]):
    """Gates over one subject combine: `(manager | deputy) & security`. `&` requires different people."""

    def __init__(self, subject_name: str, alternatives: frozenset[frozenset[Gate[T]]]) -> None:
        self.subject_name = subject_name
        self.alternatives = alternatives

    def __and__(self, other: Approval[T]) -> Approval[T]:
        return self._with(
            other, frozenset(ours | theirs for ours in self.alternatives for theirs in other.alternatives)
        )

    def __or__(self, other: Approval[T]) -> Approval[T]:
        return self._with(other, self.alternatives | other.alternatives)

    def _with(self, other: Approval[T], alternatives: frozenset[frozenset[Gate[T]]]) -> Approval[T]:
        if self.subject_name != other.subject_name:
            names = sorted({gate.name for gates in alternatives for gate in gates})
            raise FlowError(f"The gates {', '.join(names)} cannot be combined: their subjects differ.")
        return Approval(self.subject_name, alternatives)


class EditedPart(NamedTuple):
    """The part of a gate's subject that reviewers edit, and the type that checks an edit."""

    path: tuple[str, ...]  # keys in the stored subject; empty for all of it
    codec: Codec


class Gate(Node, Approval[T]):
    def __init__(
        self, name: str, subject: Field[T], quorum: int | Callable[[Any], int], risk: Callable[[Any], Risk] | None
    ) -> None:
        Node.__init__(self, name)
        Approval.__init__(self, subject.name, frozenset([frozenset([self])]))
        self.quorum = read_only(quorum, f"the quorum of {name}") if callable(quorum) else quorum
        self.risk = read_only(risk, f"the risk of {name}") if risk else None
        self.edited_part = EditedPart((), subject.codec)
        self.role: Callable[[State], Any] | None = None  # where it is computed
        self.title: Callable[[State], Any] | None = None
        self.item_codec: Codec | None = None  # where it is decided item by item


class Wait(Node):
    def __init__(self, name: str, until: Callable[[Any], datetime] | None) -> None:
        super().__init__(name)
        self.until = read_only(until, f"`until` of {name}") if until else None


Route = Callable[[Any, Any], Choice]

START = Node(graph.START)
END = Node(graph.END)
FAIL = Node(graph.FAIL)
CANCEL = Node(graph.CANCEL)
ENDINGS = (END, FAIL, CANCEL)
