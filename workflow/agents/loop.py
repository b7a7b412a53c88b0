"""What an agent's own nodes and routes do. All that they know is in the state, so any worker can go on from there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from workflow.agents.state import AgentState
from workflow.agents.tool_nodes import ToolNode
from workflow.agents.transcript import current_run, last_turn
from workflow.agents.turns import Turn
from workflow.asynchrony import awaited
from workflow.calls.messages import Message, ToolCall
from workflow.calls.models import Models
from workflow.calls.prompts import Prompt
from workflow.definition.codec import problems_in
from workflow.definition.converters import Unstorable
from workflow.definition.fields import Patch, Replace
from workflow.definition.values import Choice
from workflow.rules.words import Outcome
from workflow.running.context import Context

MAX_CALLS_IN_A_TURN = 10
OWN_LABELS = ("done", "next_turn")


class _Unusable(Exception):
    """A tool call that cannot run. The message goes back to the model."""


@dataclass
class Loop:
    prompt: Prompt
    values: Callable[[Any], Mapping[str, object]]
    answer: Replace[Any]
    model: Models | Callable[[Any, Context], Models]
    tools: dict[str, ToolNode] = field(default_factory=dict)

    def begin(self, state: AgentState, ctx: Context) -> Patch:
        prompt, _ = ctx._choices(self.prompt, ())[0]
        return AgentState.transcript.add(Message(role="user", text=prompt.render(awaited(self.values(state)))))

    def take_turn(self, state: AgentState, ctx: Context) -> Patch:
        values = awaited(self.values(state))
        so_far = current_run(state.transcript)
        offers = [tool.parameters.offer for tool in self.tools.values()]
        models = awaited(self.model(state, ctx)) if callable(self.model) else self.model
        turns = [
            Turn(prompt, [*prompt.instructions(values), *so_far], model, self.answer.annotation, offers)
            for prompt, model in ctx._choices(self.prompt, models)
        ]
        said: Message = ctx._record(turns)
        if said.tool_calls:
            return AgentState.transcript.add(said) | self._take_up(said.tool_calls, 0)
        return AgentState.transcript.add(said) | self.answer.set(turns[0].value_of(said.text.encode()))

    def report(self, state: AgentState, ctx: Context) -> Patch:
        """Answer the call, however it ended. The tool's own node cannot: an admin may settle it with no patch."""
        calls, answered = last_turn(state.transcript)
        tool = self.tools[calls[answered].tool]
        outcome = Message(role="tool", text=self._edit(tool, state, ctx) + self._outcome(tool, state, ctx))
        return AgentState.transcript.add(outcome) | self._take_up(calls, answered + 1)

    def choose(self, state: AgentState, ctx: Context) -> Choice:
        calls, answered = last_turn(state.transcript)
        if not calls:
            return Choice("done", because="The model gave its answer.")
        if answered < len(calls):
            return Choice(state.tool_call.tool, because=f"The model asked for {state.tool_call.tool}.")
        return Choice("next_turn", because="Each of the model's tool calls has its answer.")

    def _edit(self, tool: ToolNode, state: AgentState, ctx: Context) -> str:
        """The model's own message keeps the arguments that it asked for, so the answer says what they became."""
        if not ctx._was_edited(AgentState.tool_call):
            return ""
        arguments = tool.parameters.for_the_model(state.tool_call)
        return f"A reviewer changed the arguments of this call to {to_json(arguments).decode()}.\n"

    def _outcome(self, tool: ToolNode, state: AgentState, ctx: Context) -> str:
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
        if ctx.failure:
            return f"The call failed: {ctx.failure.reason}"
        return state.tool_result or "The tool ran, and gave no result."

    def _take_up(self, calls: Sequence[ToolCall], first: int) -> Patch:
        """Make ready the next call that can run, and answer those before it that cannot."""
        refusals = []
        ready = Patch()
        for index in range(first, len(calls)):
            try:
                ready = AgentState.tool_call.set(self._checked(calls[index], index)) | AgentState.tool_result.set("")
                break
            except _Unusable as why:
                refusals.append(Message(role="tool", text=f"The call did not run: {why}"))
        return AgentState.transcript.add(*refusals) | ready if refusals else ready

    def _checked(self, call: ToolCall, index: int) -> ToolCall:
        if index >= MAX_CALLS_IN_A_TURN:
            raise _Unusable(f"one turn may make at most {MAX_CALLS_IN_A_TURN} calls.")
        if call.tool not in self.tools:
            raise _Unusable(f"there is no such tool. There are: {', '.join(self.tools)}.")
        try:
            return self.tools[call.tool].parameters.checked(call)
        except ValidationError as error:
            raise _Unusable(f"its arguments do not fit. {problems_in(error)}") from None
        except Unstorable as error:
            raise _Unusable(f"its arguments cannot be stored: {error}") from None
