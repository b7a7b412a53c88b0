"""A case's nodes: tools and effects come from its recordings, and so do models unless the run is live."""

from collections.abc import Callable, Mapping
from typing import Any

from audit.evals.case import Case, Effect
from audit.evals.live import DidNotRun, LivePerformer, Purse
from workflow.calls.models import Model
from workflow.calls.outgoing import Outgoing
from workflow.calls.prompts import Prompt
from workflow.definition.flow import Flow
from workflow.rules.jobs import Job
from workflow.rules.patches import Change
from workflow.rules.spending import MODEL, Reply
from workflow.rules.words import Task
from workflow.simulation.models import FREE, named
from workflow.simulation.performer import recorded_patch
from workflow.simulation.recordings import Recordings
from workflow.simulation.store import MemoryStore


class CasePerformer(LivePerformer):
    def __init__(
        self,
        flow: Flow[Any],
        store: MemoryStore,
        case: Case,
        purse: Purse,
        prompts: Mapping[str, Prompt],
        *,
        live: bool,
    ) -> None:
        super().__init__(flow, store, purse, prompts)
        self._live = live
        self._recordings = Recordings(case.calls)
        self._effects_left = list(case.effects)
        self._effect_at = dict[str, Effect]()

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        if not job.node.is_effect:
            return super().invoke(job, function, *arguments)
        if job.task == Task.PROBE:
            return None
        effect = self._effect_at.get(job.place) or self._next_effect(job)
        if effect.error:
            raise effect.error.rebuilt()
        return recorded_patch(self.flow, (Change(*change) for change in effect.changes))

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        if self._live:
            return super().substitute(prompt, model)
        names = (call.model for call in self._recordings.calls if call.name == prompt.name and call.model)
        return prompt, named(model, next(names, "recorded"), FREE)

    def send(self, outgoing: Outgoing[Any]) -> Reply:
        request = outgoing.request
        if self._live and request.kind == MODEL:
            return super().send(outgoing)
        # A live model words its queries afresh, and the point is that it still gets the same results.
        if recording := self._recordings.take(request, whatever_was_asked=self._live):
            return recording.answer()
        remedy = "; a live run would ask the model" if request.kind == MODEL else ""
        return self.halt(DidNotRun(f"at {self.job.node.name}, {self._recordings.why_none(request)}{remedy}"))

    def _next_effect(self, job: Job) -> Effect:
        """One that the case has no record of is taken to succeed, and to write nothing."""
        effect = next((each for each in self._effects_left if each.node == job.node.name), None)
        if effect:
            self._effects_left.remove(effect)
        return self._effect_at.setdefault(job.place, effect or Effect(node=job.node.name))
