from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, overload

from workflow.calls.asking import Question
from workflow.calls.models import Model, Models
from workflow.calls.prompts import Prompt
from workflow.calls.tools import Tool, ToolUse
from workflow.definition.codec import Json
from workflow.definition.fields import Append, Field
from workflow.definition.nodes import Gate
from workflow.definition.values import Budget, Decision, Failure
from workflow.errors import Fatal, StateError
from workflow.rules.places import visit_key
from workflow.running.recorder import Recorder

T = TypeVar("T")
P = ParamSpec("P")


class Context:
    """What a node or a route is handed beside the state."""

    thread_id: str
    key: str  # same for every attempt of this visit, different for any other
    visit: int  # from 1
    attempt: int  # from 1

    def __init__(self, recorder: Recorder, values: Mapping[str, Json], *, may_call: bool) -> None:
        self._recorder, self._values, self._may_call = recorder, values, may_call
        self._job, self._store = recorder.job, recorder.store
        self._tool_use: Callable[..., ToolUse[Any]] = ToolUse
        self.thread_id = str(self._job.thread_id)
        self.key = visit_key(self._job.thread_id, self._job.place)
        self.visit = self._job.memory.visit.number
        self.attempt = self._job.memory.visit.attempts

    @property
    def remaining(self) -> Budget:
        return self._recorder.remaining

    @cached_property
    def failure(self) -> Failure | None:
        """Set when a fallback led here."""
        if (setback := self._job.memory.visit.setback) is None:
            return None
        key = visit_key(self._job.thread_id, setback.place)
        return Failure(node=setback.node, key=key, reason=self._store.blob(setback.reason_ref).decode())

    def decision(self, gate: Gate[Any]) -> Decision | None:
        """How `gate` was last decided, as this branch knows it."""
        if (verdict := self._job.memory.counters.verdicts.get(gate.name)) is None:
            return None
        comment = self._store.blob(verdict.comment_ref).decode() if verdict.comment_ref else ""
        return Decision(outcome=str(verdict.outcome), by=[vote.name for vote in verdict.votes], comment=comment)

    def item(self, over: Field[Sequence[T]]) -> T:
        """This branch's item of the map over `over`."""
        item = self._job.memory.items.get(over.name)
        if item is None:
            raise StateError(f"this is not inside a map over `{over.name}`")
        if over.name not in self._values:
            raise StateError(f"the field `{over.name}` is not among the node's reads")
        stored = self._values[over.name]
        value: T = over.decode([stored[item]])[0] if self._decodes_in_part(over) else over.decode(stored)[item]
        return value

    def call(self, tool: Tool[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._check_may_call()
        use: ToolUse[T] = self._tool_use(tool, args, kwargs)
        return self._recorder.call([use])

    @overload
    def ask(self, prompt: Prompt, values: Mapping[str, object], *, model: Models = ()) -> str: ...
    @overload
    def ask(self, prompt: Prompt, values: Mapping[str, object], *, output: type[T], model: Models = ()) -> T: ...
    def ask(self, prompt: Prompt, values: Mapping[str, object], *, output: Any = str, model: Models = ()) -> Any:
        self._check_may_call()
        text = prompt.render(values)
        models = [model] if isinstance(model, Model) else list(model) or [Model()]
        return self._recorder.call([Question(prompt, text, each, output) for each in models])

    @contextmanager
    def _using_tools_by(self, tool_use: Callable[..., ToolUse[Any]]) -> Iterator[None]:
        """An open workspace records its files with each tool call."""
        before, self._tool_use = self._tool_use, tool_use
        try:
            yield
        finally:
            self._tool_use = before

    @staticmethod
    def _decodes_in_part(over: Field[Any]) -> bool:
        return isinstance(over, Append) or getattr(over.annotation, "__origin__", None) is list

    def _check_may_call(self) -> None:
        if not self._may_call:
            raise Fatal("routes and probes record no calls; make the call in a recorded node, and read its result")
