"""Performing a job from the record of an earlier attempt at the same visit."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from workflow.calls.models import Model
from workflow.calls.outgoing import CallFailed, Outgoing
from workflow.calls.prices import Price
from workflow.calls.prompts import Prompt
from workflow.definition.flow import Flow
from workflow.definition.graph import EFFECTS
from workflow.errors import OverBudget
from workflow.rules import spending
from workflow.rules.finishing import LOST_A_CHANGE
from workflow.rules.jobs import Done, Failed, Fault, Job, Result
from workflow.rules.records import CallRecord, StepRecord
from workflow.rules.run import Run
from workflow.rules.spending import MODEL, Reply, Request
from workflow.rules.words import Answer, CallStatus, Kind, StepStatus, Task
from workflow.running.failures import REASONS
from workflow.simulation.models import named
from workflow.simulation.performer import SimulatedPerformer, recorded_patch
from workflow.simulation.recordings import Recordings, recorded, was_answered
from workflow.simulation.store import MemoryStore
from workflow.simulation.transcript import Transcript

OVER_BUDGET = dict(REASONS)[OverBudget]
FAULT_FOR = {"did not run": Fault.UNVERIFIED, OVER_BUDGET: Fault.BUDGET}
SILENCES = {StepStatus.CRASHED: Fault.CRASH, StepStatus.TIMED_OUT: Fault.TIMEOUT}


class NoRecording(Exception):
    def __init__(self, place: str, why: str) -> None:
        super().__init__(why)
        self.place = place


class Playback(SimulatedPerformer):
    attempt: StepRecord | None = None  # the recorded attempt that the next job stands for

    def __init__(self, flow: Flow[Any], store: MemoryStore, original: Transcript) -> None:
        super().__init__(flow, store)
        self.original = original
        self._held = {event.data["step"] for event in original.events if event.kind == Kind.EFFECT_UNKNOWN}
        self._calls_by_step: defaultdict[int, list[CallRecord]] = defaultdict(list)
        # Pooled by visit: today's code may need fewer attempts, and then gets in one the replies of them all.
        self._recordings: defaultdict[str, Recordings] = defaultdict(lambda: Recordings([]))
        for call in original.calls.values():
            self._calls_by_step[call.step].append(call)
            if was_answered(call):
                self._recordings[original.steps[call.step].place].calls.append(recorded(original, call))
        self._asked = {call.name: call for call in original.calls.values() if call.kind == MODEL}

    def perform(self, job: Job) -> Result:
        attempt = self.attempt
        if job.task != Task.ATTEMPT or attempt is None:
            return super().perform(job)
        calls = self._calls_by_step[attempt.number]
        if self._is_effect(job):
            self._charge(job, calls)
            if attempt.number in self._held or attempt.status != StepStatus.COMPLETED:
                return self._failure_of_effect(attempt)
        elif attempt.status in SILENCES:
            self._charge(job, [call for call in calls if not was_answered(call)])
            return Failed(SILENCES[StepStatus(attempt.status)], attempt.reason)
        result = super().perform(job)
        if isinstance(result, Done) and attempt.reason == LOST_A_CHANGE:
            return replace(result, lost_change=self.original.error(attempt))
        return result

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        attempt = self.attempt
        if not self._is_effect(job):
            return super().invoke(job, function, *arguments)
        if attempt is None or (job.task == Task.PROBE and attempt.settled_as != Answer.PROBE):
            return None
        return recorded_patch(self.flow, self.original.changes(attempt))

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        call = self._asked.get(prompt.name)
        rates = (call.price or {}) if call else {"input": "0", "output": "0"}
        price = Price(input=rates["input"], output=rates["output"]) if rates.keys() >= {"input", "output"} else None
        return prompt, named(model, call.model if call else "unrecorded", price)

    def send(self, outgoing: Outgoing[Any]) -> Reply:
        recordings = self._recordings[self.job.place]
        if recording := recordings.take(outgoing.request):
            return recording.answer()
        if self.attempt and self.attempt.reason == OVER_BUDGET:
            # It was refused by what other threads had spent that day.
            raise CallFailed(Reply(status=CallStatus.FAILED), OverBudget(self.original.error(self.attempt)))
        return self.halt(NoRecording(self.job.place, recordings.why_none(outgoing.request)))

    def _is_effect(self, job: Job) -> bool:
        """Now or then: the body of a node that was an effect is not run, whatever it is declared to be today."""
        return job.node.is_effect or (self.attempt is not None and self.attempt.kind in EFFECTS)

    def _failure_of_effect(self, attempt: StepRecord) -> Failed:
        """The fault that leads where the recorded one did: to an admin, or else to a retry or the fallback."""
        if attempt.number in self._held:
            return Failed(Fault.FATAL, attempt.reason)
        fault = FAULT_FOR.get(attempt.reason, Fault.NOT_PERFORMED)
        return Failed(fault, attempt.reason, self.original.error(attempt), before_effect=True)

    def _charge(self, job: Job, calls: list[CallRecord]) -> None:
        """Calls of code that is not run still count against the budget that later nodes see."""
        for call in calls:
            if call.status != CallStatus.REUSED:
                with suppress(OverBudget):
                    self.store.change(partial(_book, job, call))


def _book(job: Job, call: CallRecord, run: Run) -> None:
    request = Request(kind=call.kind, name=call.name, version=call.version, source_digest="", body=b"")
    number = spending.reserve(run, run.step(job.step or 0), [(request, 1)]).number
    spent = Reply(cost_nanos=call.cost_nanos, input_tokens=call.input_tokens, output_tokens=call.output_tokens)
    spending.settle(run, number, spent)
