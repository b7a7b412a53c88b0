"""`Agent`, and the nodes and routes of its loop. They keep everything in the state, so any worker can continue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack
from weakref import WeakKeyDictionary

from pydantic import ValidationError
from pydantic_core import to_json

from workflow.agents.state import AgentState, Output, TranscriptReader, Turn, checked_files
from workflow.agents.tools import (
    NO_RESULT,
    ApprovalOptions,
    Parameters,
    ToolNode,
    declare,
    edit_note,
    named,
    why_no_result,
)
from workflow.calls.messages import Message, ToolCall
from workflow.calls.model_call import Prompt
from workflow.calls.models import Models
from workflow.calls.prices import Price
from workflow.calls.tools import Tool
from workflow.coroutines import awaited
from workflow.definition.attachments import Attachment
from workflow.definition.codec import problems_in
from workflow.definition.converters import Unstorable
from workflow.definition.limits import Limit
from workflow.definition.nodes import Node
from workflow.definition.state import Field, Patch, Replace
from workflow.definition.values import Choice
from workflow.errors import FlowError
from workflow.machine.reasons import Code
from workflow.machine.steps import CodedChoice
from workflow.runtime.context import Context
from workflow.runtime.flow import Flow
from workflow.runtime.store import Store

if TYPE_CHECKING:
    import pydantic_ai

    from workflow.agents.pydantic_ai.loop import PydanticLoop

MAX_CALLS_IN_A_TURN = 10
_RESERVED_LABELS = ("done", "next_turn")

S = TypeVar("S", bound=AgentState)


class ToolOptions(TypedDict, total=False):
    """As for a node of the same class."""

    attempts: int
    timeout: timedelta
    key_ttl: timedelta
    queue: str
    isolated: bool
    limits: Sequence[Limit]
    probe: Callable[[Any, Context], object]  # gives the tool's result, or None if the service has not seen ctx.key


class Agent(Generic[S]):
    """A model that picks tools until it has an answer. Add tools, wire an edge to `start`, and call `then`.

    `answer` is the field for it, or a function from it to a patch of the fields in `writes`. `attachments` gives the
    files that are sent with the prompt.

    With `pydantic_agent`, that agent brings the tools, and each is classed by its name. `deps` gives its dependencies,
    and `price` that of its own model.
    """

    def __init__(
        self,
        flow: Flow[S],
        name: str,
        prompt: Prompt,
        *,
        values: Callable[[S], Mapping[str, object]] = lambda state: {},
        answer: Replace[Any] | Callable[[Any], Patch],
        writes: Sequence[Field[Any]] = (),
        attachments: Callable[[S], Sequence[Attachment]] | None = None,
        model: Models | Callable[[S, Context], Models] = (),
        max_turns: int = 10,
        attempts: int = 3,
        pydantic_agent: "pydantic_ai.Agent[Any, Any] | None" = None,
        deps: Callable[[S], object] | None = None,
        price: Price | None = None,
    ) -> None:
        if not issubclass(flow.state, AgentState):
            raise FlowError(f"Flow {flow.name}: it has the agent {name}, so its state must subclass vidima.AgentState.")
        if not (attachments is None or callable(attachments)):
            raise FlowError(f"Flow {flow.name}: `attachments` of {name} must be a function of the state.")
        self.flow, self.name = flow, name
        output = Output.of(f"Flow {flow.name}: {name}", answer, writes, needs_type=pydantic_agent is None)

        def files(state: S) -> tuple[Attachment, ...]:
            return checked_files(awaited(attachments(state))) if attachments else ()

        loop: _Loop | PydanticLoop
        fields: list[Field[Any]] = [AgentState.transcript, AgentState.tool_call, AgentState.tool_result]
        # The cap on turns is nearly always reached first. This one satisfies the check that every loop has a cap.
        max_reports = (max_turns + 1) * MAX_CALLS_IN_A_TURN
        if pydantic_agent is None:
            if deps or price:
                raise FlowError(f"Flow {flow.name}: `deps` and `price` of {name} need `pydantic_agent`.")
            loop, journal = _Loop(flow, name, prompt, values, files, output, model), []
            declare_report = flow.pure(writes=fields, max_visits=max_reports)
        else:
            from workflow.agents.pydantic_ai import loop as adapter  # slow to import

            loop = adapter.PydanticLoop(flow, name, prompt, values, files, output, model, pydantic_agent, deps, price)
            journal = [loop.journal]
            # The run goes on from a tool's result, so it may list tools, or end.
            reported = [*fields, *journal, *output.writes]
            declare_report = flow.recorded(writes=reported, max_visits=max_reports, attempts=attempts)
        self._loop = loop
        self._is_wired = False

        def begin(state: S, ctx: Context) -> Patch:
            return loop.begin(state, ctx)

        def turn(state: S, ctx: Context) -> Patch:
            return loop.take_turn(state, ctx)

        def report(state: S, ctx: Context) -> Patch:
            return loop.report(state, ctx)

        self.start = flow.pure(writes=[AgentState.transcript, *journal])(named(name, begin))
        declare_turn = flow.recorded(
            writes=[*fields, *journal, *output.writes], max_visits=max_turns, attempts=attempts
        )
        self._turn = declare_turn(named(f"{name}.turn", turn))
        self._declare_report = partial(declare_report, named(f"{name}.report", report))

    def recorded(self, tool: Tool[..., Any] | str, **options: Unpack[ToolOptions]) -> Node:
        """A tool that is safe to repeat."""
        return self._add("recorded", tool, False, options)

    def idempotent(
        self, tool: Tool[..., Any] | str, *, approval: bool | ApprovalOptions = False, **options: Unpack[ToolOptions]
    ) -> Node:
        """An effect that its service performs once for each `ctx.key`."""
        return self._add("idempotent", tool, approval, options)

    def non_idempotent(
        self, tool: Tool[..., Any] | str, *, approval: bool | ApprovalOptions = False, **options: Unpack[ToolOptions]
    ) -> Node:
        """An effect that the engine never repeats. Where its outcome is unknown, an admin settles it."""
        return self._add("non_idempotent", tool, approval, options)

    def then(
        self, done: Node, *, visits: Node | None = None, budget: Node | None = None, error: Node | None = None
    ) -> None:
        """Where to go with an answer, or out of turns, budget or attempts. Without a fallback the thread fails."""
        flow, tools = self.flow, self._loop.tools
        self._loop.complete()
        self._is_wired = True
        report = self._declare_report()
        gates = {name: tool.gate for name, tool in tools.items() if tool.gate and tool.needs_approval}
        targets = {"next_turn": self._turn, **{name: gates.get(name, tool.node) for name, tool in tools.items()}}
        flow.chain(self.start, self._turn)
        flow.route(self._turn, done=done, **targets)(self._loop.choose)
        flow.fallback(self._turn, visits=visits, budget=budget, error=error)
        if isinstance(self._loop, _Loop):
            flow.route(report, **targets)(self._loop.choose)
            flow.fallback(report, visits=visits)
        else:
            flow.route(report, done=done, **targets)(self._loop.choose)
            flow.fallback(report, visits=visits, budget=budget, error=error)
        for name, tool in tools.items():
            flow.chain(tool.node, report)
            flow.fallback(tool.node, error=report, budget=budget)
            if name in gates:
                expired = report if tool.may_expire else None
                flow.outcomes(gates[name], approved=tool.node, rejected=report, expired=expired)

    def _add(
        self, kind: str, tool: Tool[..., Any] | str, approval: bool | ApprovalOptions, options: ToolOptions
    ) -> Node:
        if self._is_wired:
            raise FlowError(f"Flow {self.flow.name}: give {self.name} all its tools before `then`.")
        if (name := getattr(tool, "name", tool)) in (*_RESERVED_LABELS, "turn", "report"):
            raise FlowError(f"Flow {self.flow.name}: an agent's tool cannot be called {name}.")
        return self._loop.add(kind, tool, approval, options).node


class _InvalidCall(Exception):
    """A tool call that cannot run. The message goes back to the model."""


@dataclass
class _Loop:
    flow: Flow[Any]
    name: str
    prompt: Prompt
    values: Callable[[Any], Mapping[str, object]]
    files: Callable[[Any], tuple[Attachment, ...]]
    answer: Output
    model: Models | Callable[[Any, Context], Models]
    tools: dict[str, ToolNode] = field(default_factory=dict)
    parameters: dict[str, Parameters] = field(default_factory=dict)
    # A store lasts for one drive of one thread, so no content outlives the drive.
    _readers: WeakKeyDictionary[Store, TranscriptReader] = field(default_factory=WeakKeyDictionary, init=False)

    def add(self, kind: str, tool: Any, approval: bool | ApprovalOptions, options: Mapping[str, Any]) -> ToolNode:
        added, parameters = declare(self.flow, self.name, kind, tool, approval, options)
        self.tools[tool.name], self.parameters[tool.name] = added, parameters
        return added

    def complete(self) -> None:
        if not self.tools:
            raise FlowError(f"Flow {self.flow.name}: give {self.name} a tool before `then`.")

    def begin(self, state: AgentState, ctx: Context) -> Patch:
        prompt, _ = ctx._choices(self.prompt, ())[0]
        task = prompt.render(awaited(self.values(state)))
        return AgentState.transcript.add(Message(role="user", text=task, attachments=self.files(state)))

    def take_turn(self, state: AgentState, ctx: Context) -> Patch:
        values = awaited(self.values(state))
        so_far, as_json = self._reader(ctx).current_run(ctx._values[AgentState.transcript.name])
        schemas = [each.schema for each in self.parameters.values()]
        models = awaited(self.model(state, ctx)) if callable(self.model) else self.model
        turns = []
        for prompt, model in ctx._choices(self.prompt, models):
            system = prompt.instructions(values)
            messages, encoded = [*system, *so_far], [*map(to_json, system), *as_json]
            turns.append(Turn(prompt, messages, model, self.answer.annotation, schemas, as_json=encoded))
        reply: Message = ctx._record(turns)
        if reply.tool_calls:
            return AgentState.transcript.add(reply) | self._next_call(reply.tool_calls, 0)
        return AgentState.transcript.add(reply) | self.answer.patch(turns[0].value_of(reply.text.encode()))

    def report(self, state: AgentState, ctx: Context) -> Patch:
        """Add the call's outcome to the transcript. The tool's node cannot, as an admin may settle it with no patch."""
        calls, answered = self._last_turn(ctx)
        name, note = calls[answered].tool, ""
        if ctx._was_edited(AgentState.tool_call):
            note = edit_note(self.parameters[name].for_the_model(state.tool_call))
        result = why_no_result(self.tools[name], state, ctx) or state.tool_result or NO_RESULT
        outcome = Message(role="tool", text=note + result)
        return AgentState.transcript.add(outcome) | self._next_call(calls, answered + 1)

    def choose(self, state: AgentState, ctx: Context) -> Choice:
        calls, answered = self._last_turn(ctx)
        if not calls:
            return CodedChoice("done", because=Code.MODEL_ANSWERED())
        if answered < len(calls):
            return CodedChoice(state.tool_call.tool, because=Code.MODEL_ASKED(state.tool_call.tool))
        return CodedChoice("next_turn", because=Code.TOOLS_ANSWERED())

    def _reader(self, ctx: Context) -> TranscriptReader:
        return self._readers.setdefault(ctx._store, TranscriptReader())

    def _last_turn(self, ctx: Context) -> tuple[Sequence[ToolCall], int]:
        return self._reader(ctx).last_turn(ctx._values[AgentState.transcript.name])

    def _next_call(self, calls: Sequence[ToolCall], first: int) -> Patch:
        """Prepare the next valid call, and add an error message for each invalid call before it."""
        refusals = []
        ready = Patch()
        for index in range(first, len(calls)):
            try:
                ready = AgentState.tool_call.set(self._checked(calls[index], index)) | AgentState.tool_result.set("")
                break
            except _InvalidCall as why:
                refusals.append(Message(role="tool", text=f"The call did not run: {why}"))
        return AgentState.transcript.add(*refusals) | ready if refusals else ready

    def _checked(self, call: ToolCall, index: int) -> ToolCall:
        if index >= MAX_CALLS_IN_A_TURN:
            raise _InvalidCall(f"one turn may make at most {MAX_CALLS_IN_A_TURN} calls.")
        if call.tool not in self.tools:
            raise _InvalidCall(f"there is no such tool. There are: {', '.join(self.tools)}.")
        try:
            return self.parameters[call.tool].checked(call)
        except ValidationError as error:
            raise _InvalidCall(f"its arguments do not fit. {problems_in(error)}") from None
        except Unstorable as error:
            raise _InvalidCall(f"its arguments cannot be stored: {error}") from None
