"""The node that calls another flow, and the two pieces of its code: one makes the inputs, and one takes the result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from workflow.coroutines import awaited
from workflow.definition.attachments import with_files
from workflow.definition.graph import Graph
from workflow.definition.nodes import Node, refuse_generator, source_digest
from workflow.definition.state import Field, Patch, State, encode_inputs
from workflow.definition.values import Budget
from workflow.errors import Fatal, FlowError, InvalidInput
from workflow.machine.patches import facts_in, pack
from workflow.machine.steps import ChildInput
from workflow.runtime.context import Context
from workflow.signing.canonical import digest_of


class Callee(Protocol):
    """What a call needs of a `Flow`, whose module imports this one."""

    name: str
    budget: Budget
    facts: tuple[str, ...]
    fields: dict[str, Field[Any]]
    nodes: dict[str, Node]

    @property
    def graph(self) -> Graph: ...


F = TypeVar("F", bound=Callee)


class FlowCall(Node, Generic[F]):
    def __init__(self, name: str, flow: F, inputs: Callable[..., Any] | None, into: Callable[..., Any] | None) -> None:
        super().__init__(name)
        self.flow = flow
        self._inputs = _with_context(inputs or (lambda state: {}), f"`inputs` of {name}", "state")
        self._into = _with_context(into or (lambda child: Patch()), f"`into` of {name}", "child")
        self.source_digest = digest_of([source_digest(each) for each in (inputs, into) if each])

    def child_input(self, state: State, ctx: Context) -> ChildInput:
        values, flow = awaited(self._inputs(state, ctx)), self.flow
        if not isinstance(values, Mapping):
            raise Fatal(f"`inputs` returned {type(values).__name__}, not a dict of the inputs of {flow.name}")
        try:
            changes = encode_inputs(flow.fields, values)
        except InvalidInput as error:
            raise Fatal(f"its inputs do not fit {flow.name}: {error}") from None
        return ChildInput(flow.graph, with_files(pack(changes), load=True), flow.budget, facts_in(changes, flow.facts))

    def patch_from(self, child: State, ctx: Context) -> Any:
        return awaited(self._into(child, ctx))


def _with_context(function: Callable[..., Any], what: str, first: str) -> Callable[[State, Context], Any]:
    """The function may leave out its second parameter."""
    if not callable(function):
        raise FlowError(f"{what} must be a function.")
    refuse_generator(function, what)
    parameters = inspect.signature(function).parameters.values()
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = sum(each.default is each.empty and each.kind not in variable for each in parameters)
    if required > 2 or not parameters:
        raise FlowError(f"{what} must take ({first}) or ({first}, ctx).")
    return function if required == 2 else lambda state, ctx: function(state)


def with_called(flows: list[F]) -> list[F]:
    """These flows, and those that they call, directly or not."""
    found = list(flows)
    for flow in found:
        called = (node.flow for node in flow.nodes.values() if isinstance(node, FlowCall))
        found += [each for each in dict.fromkeys(called) if each not in found]
    return found


def nodes_under(flow: F) -> set[tuple[str, str]]:
    """The flow and name of each node of this flow, and of those that it calls."""
    return {(each.graph.name, node) for each in with_called([flow]) for node in each.nodes}
