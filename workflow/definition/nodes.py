"""The handles that a flow is wired with. Each holds its node's code; the graph holds the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from workflow.asynchrony import synchronous
from workflow.definition import graph
from workflow.definition.codec import Codec
from workflow.definition.fields import Field, Patch
from workflow.definition.values import Choice, Risk
from workflow.errors import FlowError
from workflow.signing.canonical import sha256

T = TypeVar("T")


@cache
def source_digest(function: Callable[..., Any]) -> str:
    """Empty where Python keeps no source, as for code typed at a prompt."""
    try:
        return sha256(inspect.getsource(function).encode())[:32]
    except (OSError, TypeError):
        return ""


class Node:
    def __init__(
        self, name: str, body: Callable[..., Any] | None = None, probe: Callable[..., Patch | None] | None = None
    ) -> None:
        self.name = name
        self.body = synchronous(body) if body else None
        self.probe: Callable[..., Patch | None] | None = synchronous(probe) if probe else None
        # Taken now: by the time the node runs, a deploy may have replaced the file.
        self.source_digest = source_digest(body) if body else ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Approval(Generic[T]):
    """Gates over one subject combine: `(manager | deputy) & security`. `&` takes different people."""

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
        self.quorum = quorum
        self.risk = risk
        self.edited_part = EditedPart((), subject.codec)


class Wait(Node):
    def __init__(self, name: str, until: Callable[[Any], datetime] | None) -> None:
        super().__init__(name)
        self.until = until


Route = Callable[[Any, Any], Choice]

START = Node(graph.START)
END = Node(graph.END)
FAIL = Node(graph.FAIL)
