"""One of an agent's tools as a node of its class, behind a gate if it needs approval."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypedDict, TypeVar

from pydantic_core import to_json

from workflow.agents.parameters import Parameters
from workflow.agents.state import AgentState
from workflow.asynchrony import synchronous
from workflow.calls.messages import ToolCall
from workflow.calls.tools import Tool, ToolUse
from workflow.definition.fields import Field, Patch
from workflow.definition.flow import Flow
from workflow.definition.graph import Graph
from workflow.definition.nodes import EditedPart, Gate, Node, refuse_generator
from workflow.definition.stored_json import plain
from workflow.definition.values import Approved, Risk
from workflow.errors import Fatal, FlowError, NotPerformed, OverBudget
from workflow.rules.spending import Reply
from workflow.running.context import Context

F = TypeVar("F", bound=Callable[..., Any])

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")  # what every provider accepts
_NOT_FOR_TOOLS = {
    "subject": "the subject is always the call",
    "feedback": "the comment on a rejection goes back to the model",
    "recheck": "the tool's own types check an edit",
}


class ApprovalOptions(TypedDict, total=False):
    """As for `flow.gate`."""

    role: str
    evidence: Sequence[Field[Any]]  # default: the transcript
    editable: bool | Sequence[str]  # all of the arguments, or those named
    quorum: int | Callable[[Any], int]
    independent: bool
    passkey: bool
    risk: Callable[[Any], Risk]
    auto_approve_low_risk: bool
    expires_after: timedelta
    allow_api: bool


class _NotAfforded(OverBudget, NotPerformed):
    """The budget stopped a tool before it began, so there is nothing to reconcile."""


class _NotBegun(Fatal, NotPerformed):
    """A call could not be read or recorded, so its tool never began."""


class _WatchedUse(ToolUse[Any]):
    has_begun = False

    def send(self) -> Reply:
        self.has_begun = True
        return super().send()


@dataclass(frozen=True)
class ToolNode:
    parameters: Parameters
    node: Node
    gate: Gate[ToolCall] | None  # an effect has one, declared or implied
    needs_approval: bool
    may_expire: bool


def named(name: str, function: F) -> F:
    """A node takes its function's name."""
    function.__name__ = name
    return function


def declare(
    flow: Flow[Any],
    agent: str,
    kind: str,
    tool: Tool[..., Any],
    approval: bool | ApprovalOptions,
    given: Mapping[str, Any],
) -> ToolNode:
    if not (isinstance(tool, Tool) and _TOOL_NAME.fullmatch(tool.name)):
        raise FlowError(f"{agent} needs a `vidima.tool` whose name is up to 64 ASCII letters, digits and `_`.")
    name = f"{agent}.{tool.name}"
    tool = _without_validation(tool)
    parameters = Parameters(tool)
    tool.check()
    options = dict(given)

    def body(state: AgentState, ctx: Context, approved: Approved[ToolCall] | None = None) -> Patch:
        use = None
        try:
            call = approved.value if approved else state.tool_call
            if call.tool != tool.name:
                raise Fatal(f"the call names the tool {call.tool}, and this is {tool.name}")
            arguments = parameters.values(call, validate=ctx._has_unchecked_edit(AgentState.tool_call))
            use = _WatchedUse(tool, (), arguments, unrecorded=parameters.supplied(state, ctx))
            result = ctx._record([use])
        except Exception as error:
            if use and use.has_begun:
                raise
            raise (_NotAfforded if isinstance(error, OverBudget) else _NotBegun)(str(error)) from None
        return _result(result if isinstance(result, str) else plain(tool.codec.store([result])[0]))

    if probe := options.get("probe"):
        refuse_generator(probe, f"the probe of {name}")
        look = synchronous(probe)
        options["probe"] = lambda state, ctx: None if (found := look(state, ctx)) is None else _result(found)
    gate, terms = None, _terms(flow, name, approval, parameters)
    if approval is not False:
        gate = options["approval"] = flow.gate(Graph.tool_gate(name), subject=AgentState.tool_call, **terms)
    elif kind != "recorded":
        gate = _implied_gate(flow, Graph.tool_gate(name))
    if gate:
        gate.edited_part = EditedPart(("arguments",), parameters.codec)
    node: Node = getattr(flow, kind)(writes=[AgentState.tool_result], **options)(named(name, body))
    node.source_digest = tool.source_digest  # the code that matters is the tool's
    return ToolNode(parameters, node, gate, approval is not False, terms.get("expires_after") is not None)


def _without_validation(tool: Tool[..., Any]) -> Tool[..., Any]:
    """`pydantic.validate_call` would run the validators a second time, on what was approved."""
    inner = getattr(tool.function, "__wrapped__", tool.function)
    if not hasattr(tool.function, "raw_function") or inner is not tool.function.raw_function:
        return tool
    bare = copy(tool)
    bare.function = inner
    return bare


def _terms(flow: Flow[Any], name: str, approval: object, parameters: Parameters) -> dict[str, Any]:
    if not isinstance(approval, bool | Mapping):
        raise FlowError(f"Flow {flow.name}: `approval` of {name} must be True, False or a dict of its gate's options.")
    terms: dict[str, Any] = {"evidence": [AgentState.transcript], **({} if isinstance(approval, bool) else approval)}
    for option in terms:
        if option not in ApprovalOptions.__annotations__:
            why = _NOT_FOR_TOOLS.get(option, f"it takes {', '.join(ApprovalOptions.__annotations__)}")
            raise FlowError(f"Flow {flow.name}: `approval` of {name} has no option `{option}`; {why}.")
    if isinstance(members := terms.get("editable"), list | tuple):
        terms["editable"] = [parameters.member(each) if isinstance(each, str) else each for each in members]
    return terms


def _implied_gate(flow: Flow[Any], name: str) -> Gate[ToolCall]:
    """Its code alone. The graph works out the node for itself."""
    if name in flow.nodes:
        raise FlowError(f"Flow {flow.name}: there is already a node called {name}.")
    gate = flow.nodes[name] = Gate(name, AgentState.tool_call, quorum=1, risk=None)
    return gate


def _result(value: object) -> Patch:
    return AgentState.tool_result.set(value if isinstance(value, str) else to_json(value).decode())
