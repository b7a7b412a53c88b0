"""Runs one eval case. Tools and effects use its recordings. Models do too, unless the run is live."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import product
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from audit.evals.cases import Case, Decision, Effect, without_call_id
from workflow.caching import cached_property
from workflow.calls.errors import CallFailed
from workflow.calls.model_call import PreparedCall, Prompt
from workflow.calls.models import Model
from workflow.definition.attachments import from_stored
from workflow.definition.graph import Change
from workflow.definition.state import Patch, encode_inputs
from workflow.definition.stored_json import FILE, file_in, plain, tagged
from workflow.definition.values import Budget
from workflow.errors import BadReply, Refused, Unverified
from workflow.machine import gates, waits
from workflow.machine.budgets import MODEL, CallRequest, CallResult
from workflow.machine.enums import Actor, CallStatus, JobKind, Outcome, Phase
from workflow.machine.estimates import assuming
from workflow.machine.state import BranchRecord
from workflow.machine.steps import Job
from workflow.machine.wording import sentence
from workflow.money import from_nanos, usd_text
from workflow.runtime.edits import edited_subject
from workflow.runtime.flow import Flow
from workflow.simulation.recordings import Recordings
from workflow.simulation.simulation import (
    FREE,
    SimulatedExecutor,
    Simulation,
    named,
    new_store,
    recorded_patch,
    scratch_workspace,
)
from workflow.simulation.store import MemoryStore, Transcript

LONGEST_PAUSE_SECONDS = 60
UNNAMED = "(unnamed)"


class DidNotRun(Exception):
    """The case could not be run. This counts as an error, never as a pass."""


class SpendingCap:
    """Each call reserves its worst-case cost. The first call that would exceed the cap ends the run."""

    def __init__(self, cap_nanos: int) -> None:
        self.cap_nanos, self.spent_nanos = cap_nanos, 0
        self.stop_reason = ""
        self._lock = threading.Lock()

    def reserve(self, request: CallRequest) -> bool:
        with self._lock:
            if request.worst_nanos is None:
                self.stop_reason = (
                    f"{request.model} has no known price, which the spending cap needs; "
                    "give it `price=` or set VIDIMA_MODEL_PRICE"
                )
            elif self.spent_nanos + request.worst_nanos > self.cap_nanos:
                self.stop_reason = f"the next call could pass the run's spending cap of ${usd_text(self.cap_nanos)}"
            elif not self.stop_reason:
                self.spent_nanos += request.worst_nanos
            return not self.stop_reason

    def settle(self, request: CallRequest, reply: CallResult) -> None:
        if reply.status != CallStatus.LOST and reply.cost_nanos is not None:
            with self._lock:
                self.spent_nanos += reply.cost_nanos - (request.worst_nanos or 0)


class LiveExecutor(SimulatedExecutor):
    def __init__(self, flow: Flow[Any], store: MemoryStore, cap: SpendingCap, prompts: Mapping[str, Prompt]) -> None:
        """`prompts` replace the flow's prompts of the same names."""
        super().__init__(flow, store)
        self.cap, self.prompts = cap, prompts
        self.unanswered: dict[tuple[str, str], str] = {}  # by place and prompt, errors that outlasted retries

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        model = named(model, UNNAMED, FREE)  # `send` then reports a missing model as an error
        if other := self.prompts.get(prompt.name):
            prompt = Prompt(prompt.name, other.template, version=other.version, system=other.system or prompt.system)
        return prompt, model

    def send(self, outgoing: PreparedCall[Any]) -> CallResult:
        request = outgoing.request
        if request.model == UNNAMED:
            self.halt(DidNotRun("no model is named; set VIDIMA_MODEL, or pass `model=`"))
        if not self.cap.reserve(request):
            self.halt(DidNotRun(self.cap.stop_reason))
        self.unanswered.pop((self.job.place, request.name), None)
        try:
            reply = outgoing.send()
        except CallFailed as failure:
            self.cap.settle(request, failure.reply)
            if not isinstance(failure.error, BadReply):  # an invalid reply is judged as the model's answer
                problem = sentence(failure.reply.reason, failure.reply.error)
                self.unanswered[self.job.place, request.name] = f"the call to {request.model} failed: {problem}"
            raise
        self.cap.settle(request, reply)
        return reply


class LiveSimulation(Simulation):
    executor: LiveExecutor

    def work(self) -> None:
        super().work()
        for problem in self.executor.unanswered.values():
            raise DidNotRun(problem)

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        if self.executor.unanswered:  # really wait, since the provider may be overloaded
            time.sleep(min((until - self.store.now).total_seconds(), LONGEST_PAUSE_SECONDS))
        super().back_off(branch, until)


class CaseExecutor(LiveExecutor):
    def __init__(
        self,
        flow: Flow[Any],
        store: MemoryStore,
        case: Case,
        cap: SpendingCap,
        prompts: Mapping[str, Prompt],
        *,
        live: bool,
    ) -> None:
        super().__init__(flow, store, cap, prompts)
        self._live = live
        self._recordings = Recordings(case.calls)
        store.estimator = assuming(case.learned)
        self._effects_left = list(case.effects)
        self._effect_at = dict[str, Effect]()

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        if not job.node.is_effect:
            return super().invoke(job, function, *arguments)
        if job.task == JobKind.PROBE:
            return None
        return self.stand_in(job)

    def stand_in(self, job: Job, *arguments: Any) -> Patch:
        """An effect's recorded result. A called flow is not run either: it has cases of its own."""
        effect = self._effect_at.get(job.place) or self._next_effect(job)
        if effect.error:
            raise effect.error.rebuilt()
        return recorded_patch(self.flow, (Change(*change) for change in effect.changes))

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        if self._live:
            return super().substitute(prompt, model)
        names = (call.model for call in self._recordings.calls if call.name == prompt.name and call.model)
        return prompt, named(model, next(names, "recorded"), FREE)

    def send(self, outgoing: PreparedCall[Any]) -> CallResult:
        request = outgoing.request
        if self._live and request.kind == MODEL:
            return super().send(outgoing)
        # A live model words its tool queries differently, but should get the recorded results.
        if recording := self._recordings.take(request, whatever_was_asked=self._live):
            return recording.answer()
        remedy = "; a live run would ask the model" if request.kind == MODEL else ""
        return self.halt(DidNotRun(f"at {self.job.node.name}, {self._recordings.why_none(request)}{remedy}"))

    def _next_effect(self, job: Job) -> Effect:
        """An effect that the case did not record succeeds and writes nothing."""
        effect = next((each for each in self._effects_left if each.node == job.node.name), None)
        if effect:
            self._effects_left.remove(effect)
        return self._effect_at.setdefault(job.place, effect or Effect(node=job.node.name))


@dataclass(frozen=True)
class Stop:
    """A gate at which the case has a decision, but for another draft."""

    gate: str
    subject: Any
    decision: Decision


@dataclass(frozen=True)
class Trial:
    """One run of one case, as passed to a check."""

    case: Case
    flow: Flow[Any]
    transcript: Transcript
    stop: Stop | None

    @property
    def status(self) -> str:
        return str(self.transcript.thread.status)

    @cached_property
    def path(self) -> list[str]:
        return self.transcript.path()

    @cached_property
    def values(self) -> dict[str, Any]:
        """The state, as JSON values."""
        values: dict[str, Any] = plain(self.transcript.values())
        return values

    @property
    def state(self) -> Any:
        """The state, with the flow's own types."""
        return self.flow.state(self.transcript.values())

    @property
    def usd(self) -> Decimal | None:
        thread = self.transcript.thread
        return None if thread.unpriced_calls else from_nanos(thread.cost_nanos)


def try_case(flow: Flow[Any], case: Case, cap: SpendingCap, *, live: bool, prompts: Mapping[str, Prompt]) -> Trial:
    """Raises `DidNotRun`. The thread id is fixed for a case, so values derived from it are repeatable."""
    id = case.thread or uuid5(NAMESPACE_OID, case.name)
    player = _Player(CaseExecutor(flow, new_store(flow, id=id), case, cap, prompts, live=live), case)
    try:
        with scratch_workspace(id):
            player.play()
    except (Refused, Unverified) as refusal:
        raise DidNotRun(f"the case does not fit the flow: {refusal}") from None
    return Trial(case, flow, player.transcript, player.stop())


class _Player(LiveSimulation):
    def __init__(self, executor: CaseExecutor, case: Case) -> None:
        super().__init__(executor)
        self.case = case
        self._decisions = list(case.decisions)
        self._arrivals = list(case.arrivals)
        self._shown_by_request: dict[int, tuple[Any, bool]] = {}

    def play(self) -> None:
        budget = Budget(**self.case.budget.model_dump()) if self.case.budget else None
        self.start(encode_inputs(self.flow.fields, _with_stored_files(self.case.input)), budget=budget)
        self.work()
        while self._move_one_branch():
            self.work()

    def stop(self) -> Stop | None:
        """Of several branches that have stopped, one whose draft has lost its essentials."""
        gates_waiting = dict.fromkeys(branch.node for branch in self.branches(Phase.REVIEW))
        stops = [stop for gate in gates_waiting for stop in self._stops_at(gate)]
        return max(stops, key=lambda stop: not stop.decision.essentials_are_in(stop.subject), default=None)

    def _stops_at(self, gate: str) -> list[Stop]:
        """A decision does not name its branch of a map, so each is paired with a draft that it fits, if one is left."""
        drafts = [plain(self._shown(branch)[0]) for branch in self.branches(Phase.REVIEW) if branch.node == gate]
        decisions = [each for each in self._decisions if each.gate == gate][: len(drafts)]
        stops, unpaired = [], []
        for decision in decisions:
            at = next((at for at, draft in enumerate(drafts) if decision.essentials_are_in(draft)), None)
            if at is None or decision.essentials is None:
                unpaired.append(decision)
            else:
                stops.append(Stop(gate, drafts.pop(at), decision))
        return stops + [Stop(gate, draft, decision) for draft, decision in zip(drafts, unpaired, strict=False)]

    def _move_one_branch(self) -> bool:
        """False if the case has no decision or value for any waiting branch."""
        # In the recorded order, since effects then get their results in the order in which they gave them.
        for decision, branch in product(self._decisions, self.branches(Phase.REVIEW)):
            if decision.gate == branch.node and self._answer(branch, decision):
                return True
        return any(map(self._arrive, self.branches(Phase.WAITING)))

    def _shown(self, branch: BranchRecord) -> tuple[Any, bool]:
        if (opened := gates.request_of(branch).seq) not in self._shown_by_request:
            manifest = self.transcript.manifest(opened)
            self._shown_by_request[opened] = self.transcript.json(manifest.subject.ref), manifest.against_policy
        return self._shown_by_request[opened]

    def _answer(self, branch: BranchRecord, decision: Decision) -> bool:
        subject, against_policy = self._shown(branch)
        if not decision.is_for(plain(subject), against_policy=against_policy):
            return False
        self._decisions.remove(decision)
        if decision.outcome == Outcome.EXPIRED:
            self.act_on(branch, gates.expire)
            return True
        quorum = gates.request_of(branch).quorum
        is_edit = decision.outcome == Outcome.EDITED and not decision.items
        edit = (
            edited_subject(self.flow, branch.node, subject, _with_stored_files(plain(without_call_id(decision.edit))))
            if is_edit
            else None
        )
        for name in decision.by[: quorum if decision.outcome == Outcome.APPROVED else 1]:
            by = Actor(f"user:{len(self.transcript.events)}", name)
            self.decide(branch, decision.outcome, by=by, comment=decision.comment, edit=edit, items=decision.items)
        return True

    def _arrive(self, branch: BranchRecord) -> bool:
        if (arrival := next((each for each in self._arrivals if each.wait == branch.node), None)) is None:
            return False
        self._arrivals.remove(arrival)
        if arrival.timed_out or not self.flow.graph.nodes[branch.node].takes_values:
            self.act_on(branch, waits.reach_deadline)
        else:
            self.send(branch.node, _with_stored_files(arrival.value))
        return True


def _with_stored_files(value: Any) -> Any:
    """A case may name a file that a thread has."""
    if file_in(reference := tagged(FILE, value)):
        return from_stored(reference)
    if isinstance(value, dict):
        return {key: _with_stored_files(member) for key, member in value.items()}
    return [_with_stored_files(item) for item in value] if isinstance(value, list) else value
