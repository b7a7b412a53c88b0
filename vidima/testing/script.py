"""Scripted answers for models, tools and nodes. Each is validated, priced and recorded like a real one."""

from collections.abc import Callable, Mapping
from copy import copy
from enum import Enum
from typing import Any, Self

from pydantic_core import to_json

from vidima import threads
from vidima.testing.others import OtherThreads
from workflow.calls.messages import Message
from workflow.calls.model_call import ModelCall, PreparedCall, Prompt
from workflow.calls.models import Model, StandIn
from workflow.calls.prices import Price
from workflow.calls.tools import Tool, ToolUse
from workflow.definition.nodes import Node
from workflow.definition.state import Patch
from workflow.machine.budgets import MODEL, TOOL, CallResult
from workflow.machine.enums import CallStatus, JobKind, StepStatus
from workflow.machine.steps import Job
from workflow.runtime.children import FlowCall, with_called
from workflow.runtime.flow import Flow
from workflow.simulation.simulation import SimulatedExecutor, named
from workflow.simulation.store import MemoryStore

Script = Mapping[Any, object]  # from a Prompt, Tool or Node, or the name of a prompt or tool, to its answer

NODE = "node"
NOMINAL_PRICE = Price(input="1", output="1")
UNANSWERED = (CallStatus.LOST, CallStatus.REUSED)


class Real(Enum):
    REAL = "real"


REAL = Real.REAL
"""In a script: make this call for real."""


class InTurn:
    """In a script: one answer for each call, in order."""

    def __init__(self, *answers: object) -> None:
        self.answers = answers


class Unscripted(AssertionError):
    """A node made a call for which the script has no answer."""


class ScriptedExecutor(SimulatedExecutor):
    def __init__(self, flow: Flow[Any], store: MemoryStore, script: Script) -> None:
        super().__init__(flow, store)
        self._given, self._flows = script, with_called([flow])
        self._script = self._entries_for(flow)
        self.others = OtherThreads()

    def for_child(self, flow: Flow[Any], store: MemoryStore) -> Self:
        child = super().for_child(flow, store)
        child._script, child.others = self._entries_for(flow), OtherThreads()
        return child

    def _entries_for(self, flow: Flow[Any]) -> dict[tuple[str, str], object]:
        """A node of one flow does not answer for the node of the same name in a flow that it calls."""
        foreign = {node for other in self._flows if other is not flow for node in other.nodes.values()}
        return {entry: answer for key, answer in self._given.items() if key not in foreign for entry in _entries(key)}

    def stand_in(self, job: Job, *arguments: Any) -> Patch | None:
        if (NODE, job.node.name) not in self._script or job.state.visit.child:
            return None
        answer = self._answer(NODE, job.node.name)
        patch: Patch | None = None if answer is REAL else self._as_function(answer)(*arguments)
        return patch

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        if self._script.get((MODEL, prompt.name)) is REAL:
            return prompt, model
        return prompt, named(model, "scripted", NOMINAL_PRICE)

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        if job.task == JobKind.ATTEMPT and (NODE, job.node.name) in self._script:
            answer = self._answer(NODE, job.node.name)
            function = function if answer is REAL else self._as_function(answer)
        before, threads.stand_in = threads.stand_in, self.others
        try:
            return super().invoke(job, function, *arguments)
        finally:
            threads.stand_in = before

    def send(self, call: PreparedCall[Any]) -> CallResult:
        kind, name = call.request.kind, call.request.name
        if (kind, name) not in self._script:
            if isinstance(call, ToolUse) and not call.needs_script:
                return call.send()
            self.halt(Unscripted(f"{self._call(kind, name)}, which is not in the script:\n{_asked(call)}"))
        if (answer := self._answer(kind, name)) is REAL:
            return call.send()
        give = self._as_function(answer)
        scripted = copy(call)
        if isinstance(scripted, ModelCall):
            model = scripted.model
            respond = lambda _, text: _as_text(give(text))  # noqa: E731
            scripted.model = StandIn(model.name, respond, price=NOMINAL_PRICE, max_tokens=model.max_tokens)
        elif isinstance(scripted, ToolUse):
            tool = scripted.tool
            scripted.tool = copy(tool)
            scripted.tool.codec, scripted.tool.function = tool.codec, give
        return scripted.send()

    def _answer(self, kind: str, name: str) -> object:
        answer = self._script[kind, name]
        if not isinstance(answer, InTurn):
            return answer
        if (turn := self._turn(kind, name)) > len(answer.answers):
            self.halt(Unscripted(f"{self._call(kind, name)}: that is turn {turn}, and the script has {turn - 1}."))
        return answer.answers[turn - 1]

    def _turn(self, kind: str, name: str) -> int:
        """Counted from the records, so that what was lost in a crash gets the same answer when it is tried again."""
        steps, calls = list(self.store.transcript.steps.values()), list(self.store.transcript.calls.values())
        if kind == NODE:
            return sum(step.node == name and step.status != StepStatus.CRASHED for step in steps)
        return sum((call.kind, call.name) == (kind, name) and call.status not in UNANSWERED for call in calls)

    def _as_function(self, answer: object) -> Callable[..., Any]:
        def give(*args: Any, **kwargs: Any) -> Any:
            if isinstance(answer, Exception) or (isinstance(answer, type) and issubclass(answer, Exception)):
                raise answer
            try:
                return answer(*args, **kwargs) if callable(answer) and not isinstance(answer, Patch) else answer
            except AssertionError as failure:
                self.halt(failure)

        return give

    def _call(self, kind: str, name: str) -> str:
        did = {MODEL: f"asked the prompt `{name}`", TOOL: f"called the tool `{name}`", NODE: "was run"}
        return f"{self.job.node.name} {did[kind]}"


def _entries(key: object) -> list[tuple[str, str]]:
    match key:
        case str():
            return [(MODEL, key), (TOOL, key)]
        case Prompt():
            return [(MODEL, key.name)]
        case Tool():
            return [(TOOL, key.name)]
        case Node() if key.body or isinstance(key, FlowCall):
            return [(NODE, key.name)]
    raise TypeError(f"A script's keys are prompts, tools, their names, or nodes that have a function; not {key!r}.")


def _as_text(answer: object) -> str | Message:
    """A Message is how a script gives an agent's tool calls."""
    return answer if isinstance(answer, str | Message) else to_json(answer, by_alias=True).decode()


def _asked(call: PreparedCall[Any]) -> str:
    asked = call.text if isinstance(call, ModelCall) else call.request.body.decode()
    return asked if len(asked) <= 1000 else f"{asked[:1000]} ..."
