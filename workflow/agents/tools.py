"""Declares an agent's tool as a node, behind a gate if it needs approval, and validates its arguments."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, TypedDict, TypeVar

import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from workflow.agents.state import AgentState
from workflow.calls.messages import ToolCall, ToolSchema
from workflow.calls.tools import Tool, ToolUse
from workflow.coroutines import synchronous
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.graph import Graph
from workflow.definition.nodes import EditedPart, Gate, Node, description_of, refuse_generator, type_hints
from workflow.definition.state import Field, Patch, State
from workflow.definition.stored_json import Json, plain
from workflow.definition.values import Approved, Risk
from workflow.errors import Fatal, FlowError, NotPerformed, OverBudget
from workflow.machine.budgets import CallResult
from workflow.machine.enums import Outcome
from workflow.runtime.context import Context
from workflow.runtime.flow import Flow

F = TypeVar("F", bound=Callable[..., Any])

NO_RESULT = "The tool ran, and gave no result."

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")  # what every provider accepts
_NOT_FOR_TOOLS = {
    "subject": "the subject is always the call",
    "feedback": "the comment on a rejection goes back to the model",
    "per_item": "a call is approved whole, and `editable` lets people change a list in its arguments",
    "recheck": "the tool's own types check an edit",
}


class ApprovalOptions(TypedDict, total=False):
    """As for `flow.gate`."""

    role: str | Callable[[Any], str]
    title: str | Callable[[Any], str]
    evidence: Sequence[Field[Any]]  # default: the transcript
    editable: bool | Sequence[str]  # all of the arguments, or those named
    quorum: int | Callable[[Any], int]
    independent: bool
    passkey: bool
    risk: Callable[[Any], Risk]
    auto_approve_low_risk: bool
    learn_risk: bool
    expires_after: timedelta
    allow_api: bool


class Parameters:
    """A tool's parameters. The engine supplies those annotated as the state or `Context`, and hides them.

    The model names the others by their aliases. They are stored, reviewed and edited under their own names.
    """

    def __init__(self, tool: Tool[..., Any]) -> None:
        try:
            hints = type_hints(tool.function)
        except NameError as error:
            raise FlowError(
                f"The tool {tool.name}: {error}. Define each of its types at the top of a module."
            ) from None
        self._supplied = {name: hint for name, hint in hints.items() if _is_supplied(hint) and name != "return"}
        asked = [
            each for name, each in inspect.signature(tool.function).parameters.items() if name not in self._supplied
        ]
        for parameter in asked:
            is_by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.name not in hints or not is_by_name:
                raise FlowError(f"The tool {tool.name}: give `{parameter.name}` a type, and let it be passed by name.")
        self._fields = field_names(each.name for each in asked)
        declared = {each.name: _declaration(hints[each.name], each.default) for each in asked}
        by_own_name = {name: (Annotated[hint, _named(name)], default) for name, (hint, default) in declared.items()}
        try:
            self._asked, self._stored = self._model(tool.name, declared), self._model(tool.name, by_own_name)
            self.schema = ToolSchema(tool.name, inspect.getdoc(tool.function) or "", self._asked.model_json_schema())
        except (PydanticUserError, TypeError) as error:
            raise FlowError(f"The tool {tool.name} has a parameter that a model cannot fill in: {error}") from None
        self._aliases = {name: _alias(self._asked.model_fields[field]) for name, field in self._fields.items()}
        for name, alias in self._aliases.items():
            if alias is None or list(self._aliases.values()).count(alias) > 1:
                raise FlowError(f"The tool {tool.name}: the alias of `{name}` must be one key that no other has.")
        try:
            self.codec = Codec(self._stored)
        except Unstorable as error:
            raise FlowError(f"The tool {tool.name} has a parameter that cannot be stored: {error}") from None

    def checked(self, call: ToolCall) -> ToolCall:
        """The call as it will run. Validators and default factories run here, and not when it is read back.

        Raises `ValidationError` or `Unstorable`.
        """
        given = self._asked.model_validate_json(to_json(call.arguments))
        values = {name: getattr(given, field) for name, field in self._fields.items()}
        return ToolCall(tool=call.tool, arguments=self.codec.store([self._stored.model_construct(**values)])[0])

    def values(self, call: ToolCall, *, validate: bool) -> dict[str, Any]:
        arguments = self.codec.parse(call.arguments) if validate else self.codec.decode([call.arguments])[0]
        return {name: getattr(arguments, field) for name, field in self._fields.items()}

    def for_the_model(self, call: ToolCall) -> dict[str | None, Json]:
        return {self._aliases.get(name, name): value for name, value in plain(call.arguments).items()}

    def member(self, path: str) -> str:
        """A path that starts with a parameter's name, as the codec knows it."""
        name, dot, rest = path.partition(".")
        return self._fields.get(name, name) + dot + rest

    def supplied(self, state: State, ctx: Context) -> dict[str, Any]:
        return {name: ctx if hint is Context else state for name, hint in self._supplied.items()}

    def _model(self, title: str, declared: dict[str, tuple[Any, Any]]) -> type[BaseModel]:
        names = {field: name for name, field in self._fields.items()}
        config = ConfigDict(extra="forbid", validate_default=True, alias_generator=names.__getitem__)
        fields: dict[str, Any] = {field: declared[name] for field, name in names.items()}
        return create_model(title, __config__=config, **fields)


def _is_supplied(hint: object) -> bool:
    return hint is Context or (typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, State))


def field_names(names: Iterable[str]) -> dict[str, str]:
    """A parameter may be called `json` or `_id`, and a pydantic field may not."""
    return {
        name: f"parameter {name}" if name.startswith(("_", "model_")) or hasattr(BaseModel, name) else name
        for name in names
    }


def _declaration(hint: Any, default: Any) -> tuple[Any, Any]:
    """A type and a default for `create_model`. A `Field` in the default's place joins the type."""
    if isinstance(default, FieldInfo):
        return Annotated[hint, default], pydantic.Field()
    return hint, pydantic.Field() if default is inspect.Parameter.empty else default


def _named(name: str) -> Any:
    return pydantic.Field(alias=name, validation_alias=name, serialization_alias=name, exclude=False, exclude_if=None)


def _alias(field: FieldInfo) -> str | None:
    """The field's key in the schema. None for a nested alias path, which a schema cannot express."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    paths = (each.path if isinstance(each, AliasPath) else [each] for each in choices)
    return next((str(path[0]) for path in paths if len(path) == 1), None)


class _ToolOverBudget(OverBudget, NotPerformed):
    """The budget stopped a tool before it began, so there is nothing to reconcile."""


class ToolNotStarted(Fatal, NotPerformed):
    """A call could not be read or recorded, so its tool never began."""


class WatchedUse(ToolUse[Any]):
    has_started = False

    def send(self) -> CallResult:
        self.has_started = True
        return super().send()


@contextmanager
def until_started() -> Iterator[list[WatchedUse]]:
    """An error that comes before the use in this list has started leaves nothing to reconcile."""
    uses: list[WatchedUse] = []
    try:
        yield uses
    except Exception as error:
        if any(use.has_started for use in uses):
            raise
        raise (_ToolOverBudget if isinstance(error, OverBudget) else ToolNotStarted)(str(error)) from None


@dataclass(frozen=True)
class ToolNode:
    node: Node
    gate: Gate[ToolCall] | None  # an effect has one, declared or implied
    needs_approval: bool
    may_expire: bool


def named(name: str, function: F) -> F:
    """Rename a function, since a node takes its function's name."""
    function.__name__ = name
    return function


def declare(
    flow: Flow[Any],
    agent: str,
    kind: str,
    tool: Tool[..., Any],
    approval: bool | ApprovalOptions,
    given: Mapping[str, Any],
) -> tuple[ToolNode, Parameters]:
    if not (isinstance(tool, Tool) and _TOOL_NAME.fullmatch(tool.name)):
        raise FlowError(f"{agent} needs a `vidima.tool` whose name is up to 64 ASCII letters, digits and `_`.")
    tool = _without_validation(tool)
    parameters = Parameters(tool)
    tool.check()

    def body(state: AgentState, ctx: Context, approved: Approved[ToolCall] | None = None) -> Patch:
        with until_started() as uses:
            call = approved.value if approved else state.tool_call
            if call.tool != tool.name:
                raise Fatal(f"the call names the tool {call.tool}, and this is {tool.name}")
            arguments = parameters.values(call, validate=ctx._has_unchecked_edit(AgentState.tool_call))
            uses.append(WatchedUse(tool, (), arguments, unrecorded=parameters.supplied(state, ctx)))
            result = ctx._record(uses)
        return result_patch(result if isinstance(result, str) else plain(tool.codec.store([result])[0]))

    name = f"{agent}.{tool.name}"
    added = declare_node(flow, name, kind, body, parameters.codec, approval, given, member=parameters.member)
    added.node.source_digest = tool.source_digest  # the code that matters is the tool's
    added.node.description = description_of(tool.function)
    return added, parameters


def declare_node(
    flow: Flow[Any],
    name: str,
    kind: str,
    body: Callable[..., Patch],
    arguments: Codec,
    approval: bool | ApprovalOptions,
    given: Mapping[str, Any],
    *,
    member: Callable[[str], str] = str,
) -> ToolNode:
    """`member` turns a path in `editable` into one that `arguments` knows."""
    options = dict(given)
    if probe := options.get("probe"):
        refuse_generator(probe, f"the probe of {name}")
        look = synchronous(probe)
        options["probe"] = lambda state, ctx: None if (found := look(state, ctx)) is None else result_patch(found)
    gate, gate_options = None, _gate_options(flow, name, approval, member)
    if approval is not False:
        gate = options["approval"] = flow.gate(Graph.tool_gate(name), subject=AgentState.tool_call, **gate_options)
    elif kind != "recorded":
        gate = _implied_gate(flow, Graph.tool_gate(name))
    if gate:
        gate.edited_part = EditedPart(("arguments",), arguments)
    node: Node = getattr(flow, kind)(writes=[AgentState.tool_result], **options)(named(name, body))
    return ToolNode(node, gate, approval is not False, gate_options.get("expires_after") is not None)


def _without_validation(tool: Tool[..., Any]) -> Tool[..., Any]:
    """`pydantic.validate_call` would run the validators a second time, on what was approved."""
    inner = getattr(tool.function, "__wrapped__", tool.function)
    if not hasattr(tool.function, "raw_function") or inner is not tool.function.raw_function:
        return tool
    bare = copy(tool)
    bare.function = inner
    return bare


def _gate_options(flow: Flow[Any], name: str, approval: object, member: Callable[[str], str]) -> dict[str, Any]:
    if not isinstance(approval, bool | Mapping):
        raise FlowError(f"Flow {flow.name}: `approval` of {name} must be True, False or a dict of its gate's options.")
    gate_options: dict[str, Any] = {
        "evidence": [AgentState.transcript],
        **({} if isinstance(approval, bool) else approval),
    }
    for option in gate_options:
        if option not in ApprovalOptions.__annotations__:
            why = _NOT_FOR_TOOLS.get(option, f"it takes {', '.join(ApprovalOptions.__annotations__)}")
            raise FlowError(f"Flow {flow.name}: `approval` of {name} has no option `{option}`; {why}.")
    if isinstance(members := gate_options.get("editable"), list | tuple):
        gate_options["editable"] = [member(each) if isinstance(each, str) else each for each in members]
    return gate_options


def _implied_gate(flow: Flow[Any], name: str) -> Gate[ToolCall]:
    """Register the gate's node object. `Graph` derives its `NodeSpec`."""
    if name in flow.nodes:
        raise FlowError(f"Flow {flow.name}: there is already a node called {name}.")
    gate = flow.nodes[name] = Gate(name, AgentState.tool_call, quorum=1, risk=None)
    return gate


def result_patch(value: object) -> Patch:
    return AgentState.tool_result.set(value if isinstance(value, str) else to_json(value).decode())


def edit_note(arguments: object) -> str:
    """The model's own message keeps the arguments that it asked for, so the result states the edited ones."""
    return f"A reviewer changed the arguments of this call to {to_json(arguments).decode()}.\n"


def why_no_result(tool: ToolNode, state: AgentState, ctx: Context) -> str:
    """What the model is told of a call that did not run, or failed. Empty if it has a result."""
    decision = ctx.decision(tool.gate) if tool.gate else None
    if decision and decision.outcome == Outcome.REJECTED:
        return f"A reviewer rejected this call, so it did not run. Their comment: {decision.comment}"
    if decision and decision.outcome == Outcome.EXPIRED:
        return "Nobody approved this call in time, so it did not run."
    if ctx.failure and ctx._follows_giving_up():
        return (
            f"The outcome of this call is unknown: it may have happened. {ctx.failure.reason}\n"
            f"Any further call of {state.tool_call.tool} will wait for a person's approval."
        )
    return f"The call failed: {ctx.failure.reason}" if ctx.failure else ""
