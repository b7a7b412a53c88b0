"""The nodes and routes of an `Agent` that runs a pydantic-ai agent. The state holds the journal of its run."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import AgentRunError, FallbackExceptionGroup, ModelAPIError, UserError
from pydantic_ai.messages import BinaryContent
from pydantic_ai.tools import DeferredToolRequests
from pydantic_ai.tools import Tool as FunctionTool
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import UsageLimits
from pydantic_core import from_json, to_json

from workflow.agents.pydantic_ai.arguments import Arguments
from workflow.agents.pydantic_ai.durability import Interception, ToolUnit, VidimaDurability
from workflow.agents.pydantic_ai.requests import (
    AgentRequest,
    ModelUnit,
    OwnModel,
    failed_entry,
    message_in,
    placeholder,
    used_native_tools,
)
from workflow.agents.pydantic_ai.run import Ended, Entry, Run, Unit, call_later
from workflow.agents.state import AgentState, Output
from workflow.agents.tools import (
    NO_RESULT,
    ApprovalOptions,
    ToolNode,
    WatchedUse,
    declare_node,
    edit_note,
    result_patch,
    until_started,
    why_no_result,
)
from workflow.calls.errors import ModelRefused, ModelUnavailable
from workflow.calls.messages import Message, ToolCall
from workflow.calls.model_call import Prompt
from workflow.calls.models import Models
from workflow.calls.prices import Price, Usage
from workflow.calls.tools import Tool
from workflow.coroutines import awaited
from workflow.definition.attachments import Attachment
from workflow.definition.graph import UNCLASSED
from workflow.definition.nodes import description_of, source_digest
from workflow.definition.state import Append, Input, Patch, fields_of
from workflow.definition.stored_json import Json, json_or_none, plain, split_unset
from workflow.definition.values import Approved, Choice
from workflow.errors import Fatal, FlowError, StateError
from workflow.machine.patches import visit_key
from workflow.machine.reasons import Code
from workflow.machine.steps import CodedChoice
from workflow.money import to_nanos
from workflow.runtime.context import Context
from workflow.runtime.flow import Flow
from workflow.runtime.store import Store

JOURNAL = "agent_journal"
ANY_OTHER = "*"  # how the engineer names the tools that run at `UNCLASSED`
KEPT_SECONDS = 5  # for which a run waits in memory for its next step, which then need not rebuild it

_START, _CALL, _END = "start", "call", "end"  # entries that are not units
_MARK = "pydantic_ai"  # in `tool_result`, it marks a whole `CallToolResult`


@dataclass
class PydanticLoop:
    flow: Flow[Any]
    name: str
    prompt: Prompt
    values: Callable[[Any], Mapping[str, object]]
    files: Callable[[Any], tuple[Attachment, ...]]
    answer: Output
    model: Models | Callable[[Any, Context], Models]
    agent: Agent[Any, Any]
    deps: Callable[[Any], object] | None
    price: Price | None
    tools: dict[str, ToolNode] = field(default_factory=dict, init=False)  # by the label of their edge
    _labels: dict[str, str] = field(default_factory=dict, init=False)  # by the name of a classed tool
    _kept: dict[str, tuple[ref[Store], Run]] = field(default_factory=dict, init=False)  # by the run's id

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            raise self._error(f"`pydantic_agent` of {self.name} must be a `pydantic_ai.Agent`.")
        if self.deps is not None and not callable(self.deps):
            raise self._error(f"`deps` of {self.name} must be a function of the state.")
        if self.price and self.model:
            raise self._error(f"{self.name} has `model=`, so give `price=` to that model.")
        self._has_own_model = not self.model and bool(self.agent.model or self.agent.root_capability.get_model())
        self.journal = _journal_of(self.flow)
        self._call_tool = Tool[..., Any](_call_unit, version=str(self.flow.version))

    # Declaring tools.

    def add(self, kind: str, name: object, approval: bool | ApprovalOptions, given: Mapping[str, Any]) -> ToolNode:
        if not (isinstance(name, str) and name):
            raise self._error(f"{self.name} runs a pydantic-ai agent, so name its tool with a string.")
        if name == ANY_OTHER and (kind != "non_idempotent" or approval is False):
            raise self._error(f"the tools of {self.name} that nobody classed are non-idempotent, and need `approval`.")
        label = UNCLASSED if name == ANY_OTHER else re.sub(r"[^\w-]", "_", name)
        if name == UNCLASSED:
            raise self._error(f"an agent's tool cannot be called {name}.")
        options = dict(given)
        if approval is not False:  # `deps` may read any field, and an approval covers the inputs already
            others = (each for name, each in self.flow.fields.items() if name not in fields_of(AgentState))
            options["reads"] = [each for each in others if not isinstance(each, Input)]

        def body(state: AgentState, ctx: Context, approved: Approved[ToolCall] | None = None) -> Patch:
            return self._run_tool(state, ctx, approved)

        function = self._function_tool(name)
        added = declare_node(self.flow, f"{self.name}.{label}", kind, body, Arguments(function), approval, options)
        if function:
            added.node.source_digest = source_digest(function.function)
            added.node.description = description_of(function.function)
        self.tools[label], self._labels[name] = added, label
        return added

    def complete(self) -> None:
        """Called once every classed tool has been added."""
        if UNCLASSED not in self.tools:
            self.add("non_idempotent", ANY_OTHER, True, {})
        self._safe = [name for name, label in self._labels.items() if self.tools[label].gate is None]

    def _function_tool(self, name: str) -> FunctionTool[Any] | None:
        """The tool, if its types are known and can be checked outside a run."""
        plain_sets = (each for each in self.agent.toolsets if isinstance(each, FunctionToolset))
        found = next((each.tools[name] for each in plain_sets if name in each.tools), None)
        return found if self.agent.validation_context is None else None

    def _error(self, message: str) -> FlowError:
        return FlowError(f"Flow {self.flow.name}: {message}")

    # Nodes and routes.

    def begin(self, state: AgentState, ctx: Context) -> Patch:
        prompt, _ = ctx._choices(self.prompt, ())[0]
        values = awaited(self.values(state))
        task, system = prompt.render(values), [message.text for message in prompt.instructions(values)]
        start = Entry(unit=_START, result={"place": ctx._job.place, "task": task, "instructions": [*system]})
        message = Message(role="user", text=task, attachments=self.files(state))
        return AgentState.transcript.add(message) | self.journal.add(start)

    def take_turn(self, state: AgentState, ctx: Context) -> Patch:
        with self._resumed(state, ctx) as run:
            return self._advance(run, len(run.entries), [], state, ctx, may_ask=True)

    def report(self, state: AgentState, ctx: Context) -> Patch:
        """Give the run the call's outcome. The tool's node cannot, as an admin may settle it with no patch."""
        with self._resumed(state, ctx) as run:
            known, tool = len(run.entries), self.tools[str(run.entries[-1].result)]
            unit = self._pending_call(run, state.tool_call, ctx)
            note = edit_note(plain(state.tool_call.arguments)) if ctx._was_edited(AgentState.tool_call) else ""
            if failure := why_no_result(tool, state, ctx):
                entry, text = Entry(unit=unit.name, failure=failure, note=note), failure
            else:
                result = _result_in(state.tool_result)
                entry, text = Entry(unit=unit.name, result=result, note=note), _text_of(result)
            run.answer(unit, entry)
            return self._advance(run, known, [Message(role="tool", text=note + text)], state, ctx, may_ask=False)

    def choose(self, state: AgentState, ctx: Context) -> Choice:
        [last] = self.journal.decode(ctx._values[JOURNAL][-1:])
        if last.unit == _END:
            return CodedChoice("done", because=Code.MODEL_ANSWERED())
        if last.unit == _CALL:
            label = str(last.result)  # not the name of an unclassed tool, which is content
            return CodedChoice(
                label, because=Code.MODEL_ASKED_UNCLASSED() if label == UNCLASSED else Code.MODEL_ASKED(label)
            )
        return CodedChoice("next_turn", because=Code.TOOLS_ANSWERED())

    def _run_tool(self, state: AgentState, ctx: Context, approved: Approved[ToolCall] | None) -> Patch:
        with until_started() as uses, self._resumed(state, ctx) as run:
            call = approved.value if approved else state.tool_call
            unit = self._pending_call(run, call, ctx)
            if self._label_of(unit) != ctx._job.node.name.rpartition(".")[2]:
                raise Fatal(f"the call names the tool {call.tool}, and this is {ctx._job.node.name}")
            uses.append(_UnitUse(self._call_tool, call.tool, unit, ctx, plain(call.arguments)))
            result = ctx._record(uses)
        return result_patch(result)

    # The run.

    def _advance(
        self, run: Run, known: int, messages: list[Message], state: AgentState, ctx: Context, *, may_ask: bool
    ) -> Patch:
        """Execute units up to the next tool call, the end, or a model request that belongs to the next turn."""
        refusal: Exception | None = None
        outcome = Patch()
        while True:
            unit = run.pending()
            if isinstance(unit, Ended):
                outcome = self.answer.patch(_output_of(unit, refusal))
                run.entries.append(Entry(unit=_END))
                break
            if isinstance(unit, ToolUnit):
                if plain(unit.call.arguments) != unit.call.arguments:  # a reviewer would be shown something else
                    run.answer(unit, Entry(unit=unit.name, failure="The arguments hold a reserved key."))
                    continue
                outcome = AgentState.tool_call.set(unit.call) | AgentState.tool_result.set("")
                run.entries.append(Entry(unit=_CALL, result=self._label_of(unit)))
                break
            if not isinstance(unit, ModelUnit):
                self._run_other(run, unit, ctx)
                continue
            if not may_ask:
                break
            try:
                entry = self._ask(unit, state, ctx)
            except (ModelUnavailable, ModelRefused) as error:
                refusal, entry = error, failed_entry(unit, error)  # the agent may have a fallback of its own
            else:
                refusal, may_ask = None, False
                messages.append(message_in(entry))
            run.answer(unit, entry)
        return AgentState.transcript.add(*messages) | self.journal.add(*run.entries[known:]) | outcome

    def _ask(self, unit: ModelUnit, state: AgentState, ctx: Context) -> Entry:
        if self._has_own_model:
            models: Models = OwnModel(unit.model, unit, self.price)
        else:
            models = awaited(self.model(state, ctx)) if callable(self.model) else self.model
        files = self.files(state)
        requests = [AgentRequest(prompt, model, unit, files) for prompt, model in ctx._choices(self.prompt, models)]
        entry = Entry(unit=unit.name, result=ctx._record(requests))
        if used_native_tools(entry):  # providers bill these apart from tokens
            ctx._charge("native tools", None, None)
        return entry

    def _run_other(self, run: Run, unit: Unit, ctx: Context) -> None:
        result = ctx._record([_UnitUse(self._call_tool, unit.name, unit, ctx, None)])
        run.answer(unit, Entry(unit=unit.name, result=result))

    def _pending_call(self, run: Run, call: ToolCall, ctx: Context) -> ToolUnit:
        while type(unit := run.pending()) is Unit:  # such as listing a toolset that was added since
            self._run_other(run, unit, ctx)
        if isinstance(unit, Ended) and unit.error:
            raise unit.error
        if not (isinstance(unit, ToolUnit) and (unit.call.tool, unit.call.id) == (call.tool, call.id)):
            raise Fatal(f"the agent no longer makes this call of {call.tool}")
        return unit

    def _label_of(self, unit: ToolUnit) -> str:
        label = self._labels.get(unit.call.tool, UNCLASSED)
        return UNCLASSED if unit.asks_for_approval and not self.tools[label].needs_approval else label

    @contextmanager
    def _resumed(self, state: AgentState, ctx: Context) -> Iterator[Run]:
        """The run at the end of its journal: the one that the last step left here, or else a new one."""
        entries = self._entries(ctx)
        start: Json = entries[0].result
        id = visit_key(ctx._job.thread_id, start["place"])
        store, run = self._kept.pop(id, (None, None))
        if run and not (store and store() is ctx._store and run.entries == entries):
            run.close()
            run = None
        if run is None:
            left = ctx.remaining
            has_budget = left.usd is not None or left.tokens is not None
            deps = awaited(self.deps(state)) if self.deps else None
            # The journal holds no file, so they are taken from the state again, as `deps` is.
            files = [BinaryContent(file.data, media_type=file.media_type) for file in self.files(state)]
            run = Run(partial(self._run_agent, id, start, files, deps), entries, has_budget=has_budget)
        try:
            yield run
        except BaseException:
            run.close()
            raise
        last = run.entries[-1]
        if last.unit == _END or (last.unit == _CALL and self._waits_next(str(last.result), ctx)):
            run.close()
        else:
            kept = self._kept[id] = ref(ctx._store), run
            call_later(KEPT_SECONDS, partial(self._drop, id, kept))

    def _waits_next(self, label: str, ctx: Context) -> bool:
        return self.tools[label].needs_approval and not ctx._job.node.is_effect

    def _drop(self, id: str, kept: tuple[ref[Store], Run]) -> None:
        if self._kept.get(id) is kept and (taken := self._kept.pop(id, None)):
            taken[1].cancel()

    def _entries(self, ctx: Context) -> list[Entry]:
        """Those of the newest run. Earlier ones belong to another agent or task."""
        stored = ctx._values[JOURNAL]
        for index in reversed(range(len(stored))):
            if split_unset(stored[index])[0]["unit"] == _START:
                entries: list[Entry] = self.journal.decode(stored[index:])
                return entries
        raise StateError(f"the field `{JOURNAL}` has lost the agent's task")

    async def _run_agent(self, id: str, start: Json, files: list[BinaryContent], deps: object) -> Any:
        agent, model = self.agent, None
        if not self._has_own_model:
            agent = copy(agent)
            agent.model = model = placeholder()
        capabilities: list[AbstractCapability[Any]] = [Interception(agent, self._safe)]
        if VidimaDurability.from_agent(agent) is None:
            capabilities.append(VidimaDurability(name=self.name))
        result = await agent.run(
            [start["task"], *files] if files else start["task"],
            run_id=id,
            conversation_id=id,
            instructions=start["instructions"] or None,
            deps=deps,
            model=model,
            capabilities=capabilities,
            usage_limits=UsageLimits(request_limit=None),  # `max_turns` and the budget apply
            infer_name=False,
        )
        return result.output


def _journal_of(flow: Flow[Any]) -> Append[Entry]:
    """Add the field to this flow alone. In `AgentState`, it would change the fingerprint of every agent."""
    if JOURNAL not in flow.fields:
        members = {"__annotations__": {JOURNAL: Append[Entry]}, "__module__": flow.state.__module__}
        flow.state = type(flow.state.__name__, (flow.state,), members)
        flow.fields = flow._builder.fields = fields_of(flow.state)
    journal = flow.fields[JOURNAL]
    if not isinstance(journal, Append) or journal.annotation is not Entry:
        raise FlowError(f"Flow {flow.name}: its pydantic-ai agent needs the name `{JOURNAL}`; rename that field.")
    return journal


def _output_of(ended: Ended, refusal: Exception | None) -> Any:
    error = ended.error
    if refusal and isinstance(error, ModelAPIError | FallbackExceptionGroup):
        raise refusal
    if isinstance(error, AgentRunError | UserError):
        raise Fatal(f"{type(error).__name__}: {error}") from error
    if error:
        raise error
    if isinstance(ended.output, DeferredToolRequests):
        raise Fatal(
            "the agent deferred a call to be run elsewhere; give it a handler for that, or a tool that runs here"
        )
    return ended.output


def _call_unit(**arguments: Any) -> Any:
    """The signature under which a unit is recorded."""


class _UnitUse(WatchedUse):
    """A unit as a recorded call of a tool. Without `arguments` it is other work, such as listing a server's tools."""

    def __init__(
        self, template: Tool[..., Any], name: str, unit: Unit, ctx: Context, arguments: dict[str, Json] | None
    ) -> None:
        def execute(**_: Any) -> Json:
            try:
                return unit.execute() if arguments is None else _as_stored(unit.execute(arguments, ctx))
            finally:
                _charge_inner_agents(unit, ctx)

        template.check()
        tool = copy(template)
        tool.name, tool.function = name, execute
        self.needs_script = arguments is not None
        super().__init__(tool, (), arguments or {})

    def _body(self, arguments: dict[str, Any]) -> bytes:
        return super()._body(arguments.get("_", {}))


def _charge_inner_agents(unit: Unit, ctx: Context) -> None:
    """An agent that a tool runs with `usage=ctx.usage` adds its requests to the run's total."""
    spent = unit.spent_inside
    if spent.requests or spent.total_tokens:
        usage = Usage(spent.input_tokens, spent.output_tokens)
        ctx._charge("inner agent", usage, to_nanos(spent.cost) if spent.cost else None)


# `tool_result` is text, which a probe, an admin or a test's script may also give.


def _as_stored(result: Json) -> Json:
    text = result.get("result")
    is_text = text and isinstance(text, str) and _result_in(text) == result and _marked(text) is None
    return text if is_text else {**result, _MARK: 1}


def _marked(text: str) -> Json:
    value = json_or_none(text) if _MARK in text else None
    return value if isinstance(value, dict) and _MARK in value and "kind" in value else None


def _result_in(text: str) -> Json:
    if _marked(text):
        return {name: value for name, value in from_json(text).items() if name != _MARK}
    return {"result": text or NO_RESULT, "kind": "tool_return"}


def _text_of(result: Json) -> str:
    shown = result["result"] if "result" in result else result.get("message", result)
    return shown if isinstance(shown, str) else to_json(shown).decode()
