from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from workflow.agents.loop import MAX_CALLS_IN_A_TURN, OWN_LABELS, Loop
from workflow.agents.state import AgentState
from workflow.agents.tool_nodes import ApprovalOptions, declare, named
from workflow.calls.models import Models
from workflow.calls.prompts import Prompt
from workflow.calls.tools import Tool
from workflow.definition.fields import Patch, Replace
from workflow.definition.flow import Flow
from workflow.definition.nodes import Node
from workflow.errors import FlowError
from workflow.running.context import Context

S = TypeVar("S", bound=AgentState)


class ToolOptions(TypedDict, total=False):
    """As for a node of the same class."""

    attempts: int
    timeout: timedelta
    key_ttl: timedelta
    probe: Callable[[Any, Context], object]  # gives the tool's result, or None for no trace of ctx.key


class Agent(Generic[S]):
    """A model that picks tools until it has an answer. Give it tools, lead an edge to `start`, and call `then`."""

    def __init__(
        self,
        flow: Flow[S],
        name: str,
        prompt: Prompt,
        *,
        values: Callable[[S], Mapping[str, object]],
        answer: Replace[Any],
        model: Models | Callable[[S, Context], Models] = (),
        max_turns: int = 10,
        attempts: int = 3,
    ) -> None:
        if not issubclass(flow.state, AgentState):
            raise FlowError(f"Flow {flow.name}: it has the agent {name}, so its state must subclass vidima.AgentState.")
        self.flow, self.name = flow, name
        self._loop = loop = Loop(prompt, values, answer, model)
        self._is_wired = False

        def begin(state: S, ctx: Context) -> Patch:
            return loop.begin(state, ctx)

        def turn(state: S, ctx: Context) -> Patch:
            return loop.take_turn(state, ctx)

        def report(state: S, ctx: Context) -> Patch:
            return loop.report(state, ctx)

        fields = [AgentState.transcript, AgentState.tool_call, AgentState.tool_result]
        self.start = flow.pure(writes=[AgentState.transcript])(named(name, begin))
        declare_turn = flow.recorded(writes=[*fields, answer], max_visits=max_turns, attempts=attempts)
        self._turn = declare_turn(named(f"{name}.turn", turn))
        # Never reached before the cap on turns. It tells the load check that a turn's tool calls end.
        declare_report = flow.pure(writes=fields, max_visits=(max_turns + 1) * MAX_CALLS_IN_A_TURN)
        self._declare_report = partial(declare_report, named(f"{name}.report", report))

    def recorded(self, tool: Tool[..., Any], **options: Unpack[ToolOptions]) -> Node:
        """A tool that is safe to repeat."""
        return self._add("recorded", tool, False, options)

    def idempotent(
        self, tool: Tool[..., Any], *, approval: bool | ApprovalOptions = False, **options: Unpack[ToolOptions]
    ) -> Node:
        """An effect that its service performs once for each `ctx.key`."""
        return self._add("idempotent", tool, approval, options)

    def non_idempotent(
        self, tool: Tool[..., Any], *, approval: bool | ApprovalOptions = False, **options: Unpack[ToolOptions]
    ) -> Node:
        """An effect that the engine never repeats. Where its outcome is unknown, an admin settles it."""
        return self._add("non_idempotent", tool, approval, options)

    def then(
        self, done: Node, *, visits: Node | None = None, budget: Node | None = None, error: Node | None = None
    ) -> None:
        """Where to go with an answer, or out of turns, budget or attempts. Without a fallback the thread fails."""
        flow, tools = self.flow, self._loop.tools
        if not tools:
            raise FlowError(f"Flow {flow.name}: give {self.name} a tool before `then`.")
        self._is_wired = True
        report = self._declare_report()
        gates = {name: tool.gate for name, tool in tools.items() if tool.gate and tool.needs_approval}
        onward = {"next_turn": self._turn, **{name: gates.get(name, tool.node) for name, tool in tools.items()}}
        flow.chain(self.start, self._turn)
        flow.route(self._turn, done=done, **onward)(self._loop.choose)
        flow.route(report, **onward)(self._loop.choose)
        flow.fallback(self._turn, visits=visits, budget=budget, error=error)
        flow.fallback(report, visits=visits)
        for name, tool in tools.items():
            flow.chain(tool.node, report)
            flow.fallback(tool.node, error=report, budget=budget)
            if name in gates:
                expired = report if tool.may_expire else None
                flow.outcomes(gates[name], approved=tool.node, rejected=report, expired=expired)

    def _add(self, kind: str, tool: Tool[..., Any], approval: bool | ApprovalOptions, options: ToolOptions) -> Node:
        if self._is_wired:
            raise FlowError(f"Flow {self.flow.name}: give {self.name} all its tools before `then`.")
        if getattr(tool, "name", None) in (*OWN_LABELS, "turn", "report"):
            raise FlowError(f"Flow {self.flow.name}: an agent's tool cannot be called {tool.name}.")
        added = declare(self.flow, self.name, kind, tool, approval, options)
        self._loop.tools[tool.name] = added
        return added.node
