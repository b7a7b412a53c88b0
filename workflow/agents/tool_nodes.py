"""One of an agent's tools as a node of its class, behind a gate if it needs approval."""

import re
from collections.abc import Callable, Mapping, Sequence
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
from workflow.definition.nodes import Gate, Node
from workflow.definition.values import Approved, Risk
from workflow.errors import FlowError, NotPerformed, OverBudget
from workflow.rules.spending import Reply
from workflow.running.context import Context

F = TypeVar("F", bound=Callable[..., Any])

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")  # what every provider accepts


class ApprovalOptions(TypedDict, total=False):
    """As for `flow.gate`."""

    role: str
    evidence: Sequence[Field[Any]]  # default: the transcript
    quorum: int | Callable[[Any], int]
    independent: bool
    passkey: bool
    risk: Callable[[Any], Risk]
    auto_approve_low_risk: bool
    expires_after: timedelta


class _NotAfforded(OverBudget, NotPerformed):
    """The budget stopped a tool before it began, so there is nothing to reconcile."""


class _WatchedUse(ToolUse[Any]):
    has_begun = False

    def send(self) -> Reply:
        self.has_begun = True
        return super().send()


@dataclass(frozen=True)
class ToolNode:
    parameters: Parameters
    node: Node
    gate: Gate[ToolCall] | None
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
    parameters = Parameters(tool)
    options = dict(given)

    def body(state: AgentState, ctx: Context, approved: Approved[ToolCall] | None = None) -> Patch:
        arguments = parameters.values(approved.value if approved else state.tool_call)
        use = _WatchedUse(tool, (), arguments, unrecorded=parameters.supplied(state, ctx))
        try:
            return _result(ctx._record([use]))
        except OverBudget as refusal:
            if use.has_begun:
                raise
            raise _NotAfforded(str(refusal)) from None

    if probe := options.get("probe"):
        look = synchronous(probe)
        options["probe"] = lambda state, ctx: None if (found := look(state, ctx)) is None else _result(found)
    terms: ApprovalOptions = {"evidence": [AgentState.transcript]}
    terms.update({} if isinstance(approval, bool) else approval)
    if approval is not False:
        options["approval"] = flow.gate(f"{name}.approval", subject=AgentState.tool_call, **terms)
    node: Node = getattr(flow, kind)(writes=[AgentState.tool_result], **options)(named(name, body))
    node.source_digest = tool.source_digest  # the code that matters is the tool's
    return ToolNode(parameters, node, options.get("approval"), "expires_after" in terms)


def _result(value: object) -> Patch:
    return AgentState.tool_result.set(value if isinstance(value, str) else to_json(value).decode())
