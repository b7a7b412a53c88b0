"""Replays a recorded thread on the current code, and finds the first difference.

A replay calls no model, tool or effect, and writes nothing. Events are played in their recorded order, so races between
branches end as they did. A thread that was moved is replayed from its last move, since the earlier code may be gone.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from django.db import transaction
from pydantic_core import to_json

from workflow.calls.errors import CallFailed
from workflow.calls.model_call import PreparedCall, Prompt
from workflow.calls.models import Model
from workflow.calls.prices import Price
from workflow.definition.graph import EFFECTS, END, Change, NodeKind
from workflow.definition.state import Patch, encode_inputs
from workflow.definition.stored_json import labelled, split_unset, tag_of, with_unset
from workflow.errors import InvalidInput, OverBudget, Refused, Unverified
from workflow.machine import budgets, children, effects, forks, gates, lifecycle, limits, messages, repairs, waits
from workflow.machine.attempts import owner
from workflow.machine.budgets import MODEL, CallRequest, CallResult
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, CallStatus, Cause, JobKind, Kind, Outcome, Phase, Status, StepStatus
from workflow.machine.estimates import Estimate, Signals
from workflow.machine.items import ItemChanges
from workflow.machine.moves import Position
from workflow.machine.patches import ROOT, Fold, path_of, unpack
from workflow.machine.reasons import Code, code_of
from workflow.machine.state import BranchRecord, CallRecord, SharedBudget, StepRecord, ThreadState, Use
from workflow.machine.steps import Done, Failed, Fault, Job, Result, Worker
from workflow.machine.wording import sentence
from workflow.models import Call, Event, Step, Thread
from workflow.runtime.children import FlowCall
from workflow.runtime.executor import drive
from workflow.runtime.flow import Flow
from workflow.runtime.items import as_recorded
from workflow.signing.envelopes import unverified_statement
from workflow.signing.keys import keyring
from workflow.simulation.moves import resume_at_move
from workflow.simulation.recordings import Recordings, abridged, answered_calls, in_full, recorded, texts_in
from workflow.simulation.repairs import start_fork
from workflow.simulation.simulation import (
    SimulatedExecutor,
    Simulation,
    named,
    new_store,
    recorded_patch,
    scratch_workspace,
)
from workflow.simulation.store import Edge, MemoryStore, Transcript, budget_of
from workflow.store.blobs import stored_bodies
from workflow.store.queries import load_state, records, stored_patches, thread_uuid

ABSENT: Any = object()
MAX_SHOWN_CHARACTERS = 160
FAULT_FOR = {Code.DID_NOT_RUN: Fault.UNVERIFIED, Code.OVER_BUDGET: Fault.BUDGET, Code.POSTPONED: Fault.POSTPONED}
UNFINISHED_FAULTS = {
    StepStatus.CRASHED: Fault.CRASH,
    StepStatus.TIMED_OUT: Fault.TIMEOUT,
    StepStatus.DEFERRED: Fault.DEFERRED,
}
REASON = "replayed"
WAITED = (StepStatus.WAITING, StepStatus.COMPLETED, StepStatus.WITHDRAWN)

ReplayAction = Callable[[], bool]  # replays one event; False if the thread is not ready for it


@dataclass(frozen=True)
class Difference:
    step: int | None  # the recorded step's number; None for the thread as a whole
    node: str
    visit: int
    how: list[str]

    def __str__(self) -> str:
        visit = f", visit {self.visit}" if self.visit > 1 else ""
        return f"step {self.step} ({self.node}{visit})" if self.step else self.node


@dataclass(frozen=True)
class Replay:
    difference: Difference | None
    lacks_recording: bool = False


class Unreadable(Refused):
    """The thread's content was erased, or is not what was recorded."""


class NoRecording(Exception):
    def __init__(self, place: str, why: str) -> None:
        super().__init__(why)
        self.place = place


def replay(original: Transcript, flow: Flow[Any]) -> Replay:
    """Uses the thread's id and start time, so that `ctx.key` and values derived from it are the same."""
    thread = original.thread
    try:
        timeline = Timeline(Playback(flow, new_store(flow, id=thread.id, now=thread.created_at), original))
        timeline.transcript.thread.depth = thread.depth
        by = Actor(thread.started_by, thread.started_by_name)
        if move := next((each for each in reversed(original.events) if each.kind == Kind.THREAD_MOVED), None):
            if gone := timeline.resume(move):
                return Replay(Difference(None, "its move", 1, [f"it led to {gone}, which the flow no longer has"]))
        elif forked := next((each for each in original.events[:2] if each.kind == Kind.THREAD_FORKED), None):
            if (plan := forks.Plan.of(forked, _inputs(original, flow), original.blob)).node not in flow.graph.nodes:
                return Replay(Difference(None, "its fork", 1, [f"it led to {plan.node}, which the flow no longer has"]))
            start_fork(timeline, plan, REASON, by=by, budget=original.starting_budget())
        else:
            timeline.start(_inputs(original, flow), by=by, budget=original.starting_budget())
        missing = {}
        try:
            with scratch_workspace(thread.id):
                timeline.play()
        except NoRecording as lack:
            missing = {lack.place: str(lack)}
        difference = first_difference(original, timeline.transcript, timeline.refusals | missing)
    except Unverified as fault:
        raise damaged(thread.id, fault) from None
    except InvalidInput as error:
        return Replay(Difference(None, "the thread's input", 1, [str(error)]))
    return Replay(difference, lacks_recording=difference is not None and difference.how == list(missing.values()))


def _inputs(original: Transcript, flow: Flow[Any]) -> list[Change]:
    """The recorded inputs, with current defaults for fields that were added since."""
    recorded = original.inputs()
    known = {change.field for change in recorded}
    return [*recorded, *encode_inputs({name: each for name, each in flow.fields.items() if name not in known}, {})]


def transcript_of(thread_id: UUID | str) -> Transcript:
    """Load a thread's whole record, under its lock so that the parts are consistent."""
    id = thread_uuid(thread_id)
    with transaction.atomic():
        thread = load_state(id, lock=True).thread
        if thread.erased_at:
            raise Unreadable(f"The content of thread {id} was erased on {thread.erased_at:%Y-%m-%d}.")
        steps = records(StepRecord, Step.objects.filter(thread_id=id).order_by("number"))
        calls = records(CallRecord, Call.objects.filter(thread_id=id).order_by("number"))
        events = records(EventRecord, Event.objects.filter(chain=id).order_by("seq"))
        try:
            blobs, child_values = stored_bodies(id), dict(_child_values(events))
        except Unverified as fault:
            raise damaged(id, fault) from None
    return Transcript(
        thread,
        {each.number: each for each in steps},
        {each.number: each for each in calls},
        events,
        blobs,
        child_values,
    )


def _child_values(events: list[EventRecord]) -> Iterator[tuple[UUID, dict[str, Any]]]:
    """Without what undo nodes wrote later. A child that is erased is left out."""
    for data in (event.data for event in events if event.kind == Kind.CHILD_ENDED):
        completed = (
            Thread.objects.filter(id=data["child"], erased_at=None) if data["status"] == Status.COMPLETED else ()
        )
        for child in completed:
            patches = (patch for patch in stored_patches(child.id, child.input_ref) if patch.step <= data["steps"])
            yield child.id, Fold(ROOT, patches).values


def damaged(thread_id: UUID, fault: Unverified) -> Unreadable:
    return Unreadable(f"A recording of thread {thread_id} is missing or damaged: {fault}.")


class Playback(SimulatedExecutor):
    attempt: StepRecord | None = None  # the recorded attempt that the next job replays

    def __init__(self, flow: Flow[Any], store: MemoryStore, original: Transcript) -> None:
        super().__init__(flow, store)
        self.original = original
        store.estimator = self._recorded_estimate
        # Version 0.1 stored this reason as a sentence. Under it, a value did not restart the count for `max_visits`.
        took_values = (step for step in original.steps.values() if code_of(step.reason) == Code.VALUE_ARRIVED)
        store.keeps_rounds_at = {step.place for step in took_values if step.reason != Code.VALUE_ARRIVED()}
        waited = (step for step in original.steps.values() if code_of(step.reason) == Code.DEADLINE)
        store.takes_no_value_at = {step.place for step in waited}
        self._held = {event.data["step"] for event in original.events if event.kind == Kind.EFFECT_UNKNOWN}
        manifests = (event.data["manifest"] for event in original.events if event.kind == Kind.GATE_OPENED)
        self._signals_refs = {each["place"]: each["risk"].get("signals_ref") for each in manifests if each["risk"]}
        self._calls_by_step: defaultdict[int, list[CallRecord]] = defaultdict(list)
        # Grouped by visit, not by attempt: the current code may need fewer attempts.
        self._recordings: defaultdict[str, Recordings] = defaultdict(lambda: Recordings([]))
        for call in original.calls.values():
            self._calls_by_step[call.step].append(call)
        self._answered = answered_calls(original)
        answered = self._answered.values()
        # Abridged first, so that the turns of a conversation share their messages in memory.
        for call, recording in zip(
            answered, in_full(abridged(recorded(original, each) for each in answered)), strict=True
        ):
            self._recordings[original.steps[call.step].place].add(recording)
        self._asked = {call.name: call for call in original.calls.values() if call.kind == MODEL}
        self._texts = texts_in(call for recordings in self._recordings.values() for call in recordings.calls)
        self._max_tokens = {
            (call.name, call.model): call.settings.get("max_tokens") for call in reversed(original.calls.values())
        }

    def perform(self, job: Job) -> Result:
        attempt = self.attempt
        if job.task != JobKind.ATTEMPT or attempt is None:
            return super().perform(job)
        calls = self._calls_by_step[attempt.number]
        if self._is_effect(job):
            self._charge(job, calls)
            if attempt.number in self._held or attempt.status != StepStatus.COMPLETED:
                return self._failure_of_effect(attempt)
        elif attempt.status in UNFINISHED_FAULTS:
            self._charge(job, [call for call in calls if call.number not in self._answered])
            return Failed(UNFINISHED_FAULTS[StepStatus(attempt.status)], attempt.reason)
        result = super().perform(job)
        if isinstance(result, Done) and code_of(attempt.reason) == Code.CHANGED_IN_PLACE:
            return msgspec.structs.replace(result, lost_change=self.original.error(attempt))
        return result

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        attempt = self.attempt
        if not self._is_effect(job):
            return super().invoke(job, function, *arguments)
        if attempt is None or (job.task == JobKind.PROBE and attempt.settled_as != Answer.PROBE):
            return None
        return recorded_patch(self.flow, self.original.changes(attempt))

    def stand_in(self, job: Job, *arguments: Any) -> Patch | None:
        """`into` runs on the child's recorded state. If that has been erased, its recorded result is used."""
        child, node = job.state.visit.child, self.flow.nodes[job.node.name]
        if child is None or not isinstance(node, FlowCall):
            return None
        if child.id in self.original.child_values:
            values = self.original.child_values[child.id]
            gained = {name: each for name, each in node.flow.fields.items() if name not in values and each.has_default}
            defaults = {change.field: change.value for change in encode_inputs(gained, {})}
            self.store.child_states[child.id] = lambda: node.flow.state(defaults | values)
            return None
        return recorded_patch(self.flow, self.original.changes(self.attempt) if self.attempt else [])

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        call = self._asked.get(prompt.name)
        rates = (call.price or {}) if call else {"input": "0", "output": "0"}
        price = Price(input=rates["input"], output=rates["output"]) if rates.keys() >= {"input", "output"} else None
        model = copy(named(model, call.model if call else "unrecorded", price))
        # A default that has grown since would reserve more of the budget than the thread did.
        model.given_max_tokens = model.given_max_tokens or self._max_tokens.get((prompt.name, model.name))
        return prompt.for_replay(self._texts), model

    def send(self, outgoing: PreparedCall[Any]) -> CallResult:
        recordings = self._recordings[self.job.place]
        if recording := recordings.take(outgoing.request):
            return recording.answer()
        if self.attempt and code_of(self.attempt.reason) == Code.OVER_BUDGET:
            # The call was refused by a daily budget, which other threads had used up.
            raise CallFailed(CallResult(status=CallStatus.FAILED), OverBudget(self.original.error(self.attempt)))
        return self.halt(NoRecording(self.job.place, recordings.why_none(outgoing.request)))

    def _recorded_estimate(self, gate: str, signals: Signals) -> Estimate:
        """The gate has learned more since. Nothing was recorded for other signals, so they get no estimate."""
        ref = self._signals_refs.get(self.job.place)
        estimate = Estimate.model_validate_json(self.original.blob(ref)) if ref else None
        return estimate if estimate and estimate.signals == signals else Estimate(signals=dict(signals))

    def _is_effect(self, job: Job) -> bool:
        """True if the node is an effect now or was one in the recording. Its body is never run."""
        return job.node.is_effect or (self.attempt is not None and self.attempt.kind in EFFECTS)

    def _failure_of_effect(self, attempt: StepRecord) -> Failed:
        """A fault with the same result as the recorded one: reconciliation, a retry or the fallback."""
        if attempt.number in self._held:
            return Failed(Fault.FATAL, attempt.reason)
        if attempt.status == StepStatus.DEFERRED:
            return Failed(Fault.DEFERRED, attempt.reason)
        fault = FAULT_FOR.get(code_of(attempt.reason), Fault.NOT_PERFORMED)
        return Failed(fault, attempt.reason, self.original.error(attempt), before_effect=True)

    def _charge(self, job: Job, calls: list[CallRecord]) -> None:
        """Charge the calls of code that is skipped, so that later nodes see the same remaining budget."""
        for call in calls:
            if call.status != CallStatus.REUSED:
                with suppress(OverBudget):  # the current budget may be lower; later nodes then report it
                    self.store.change(partial(_record_call, job, call))


def _record_call(job: Job, call: CallRecord, state: ThreadState) -> None:
    request = CallRequest(kind=call.kind, name=call.name, version=call.version, source_digest="", body=b"")
    reserved = budgets.reserve(state, state.step(job.step or 0), [(request, 1)])
    assert reserved  # calls are charged one at a time, so no other holds a reservation
    spent = CallResult(cost_nanos=call.cost_nanos, input_tokens=call.input_tokens, output_tokens=call.output_tokens)
    budgets.settle(state, reserved.number, spent)


class _RecordedBudgets:
    """The thread's own budget, less what its children had spent when they ended."""

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self.spent: dict[str, Use] = {}  # by child

    def read(self, *, lock: bool) -> list[SharedBudget]:
        return [SharedBudget(self._store.transcript.thread.limits, Use().plus(*self.spent.values()))]


class Timeline(Simulation):
    """Replays the events in order. The clock is fixed: requests expire and waits end where the record says."""

    executor: Playback

    def __init__(self, executor: Playback) -> None:
        super().__init__(executor)
        self.original = executor.original
        self.refusals: dict[str, str] = {}  # by place, why a recorded decision is now refused
        self._events = {event.seq: event for event in self.original.events}
        self._unclaimed: defaultdict[tuple[str, str], deque[StepRecord]] = defaultdict(deque)
        self._admitted = 0  # the number of the last step admitted
        self._ended_before_retry: set[int] = set()
        self._claimed: dict[str, tuple[Worker, Job]] = {}
        self._starts = {each.data["step"] for each in self.original.events if each.kind == Kind.CHILD_STARTED}
        self._budgets = _RecordedBudgets(self.store)
        self.store.shared_budgets = self._budgets if self._starts else None
        self._left = _places_left(self.original)
        self._has_failed_route = _has_failed_route(self.original)
        self._resumed_at = 0  # the seq of the last event that is taken from the record, and not replayed

    def resume(self, move: EventRecord) -> str | None:
        """Start where that move left the thread. Returns a node that it cannot start at, if there is one."""
        position = msgspec.json.decode(self.original.blob(move.data["position_ref"]), type=Position)
        if gone := {branch.node for branch in position.branches} - {*self.flow.graph.nodes, END}:
            return min(gone)
        self.store.trust(keyring().trusted.values())
        self.transcript.blobs.update(self.original.blobs)
        self.act(partial(resume_at_move, self.original, move, position, self.flow))
        self._resumed_at, self._admitted = move.seq, move.data["steps"]
        for branch in (branch for branch in position.branches if branch.state.visit.child and branch.step):
            if self.transcript.steps[branch.step or 0].status == StepStatus.WAITING:
                self._expect_into(self.original.steps[branch.step or 0], branch.node)
        ended = (event.data for event in self.original.events[: move.seq] if event.kind == Kind.CHILD_ENDED)
        self._budgets.spent = {data["child"]: Use(**data["spent"]) for data in ended}
        return None

    def play(self) -> None:
        actions = self._actions()
        self._admit_steps(after=self._resumed_at)
        self._claim_recorded_steps()
        # Changed code may reach things in another order, or never.
        while (played := next((index for index, action in enumerate(actions) if action()), None)) is not None:
            del actions[played]
            self._claim_recorded_steps()

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        self.act(lambda state: state.set_phase(state.branches[branch.path], Phase.READY, state.now))

    def _admit_steps(self, *, after: int) -> None:
        """Admit the steps that began before the next retry. Admitting later ones would prevent the recorded failure."""
        events = self.original.events
        retry = next((event for event in events[after:] if event.kind == Kind.THREAD_RETRIED), None)
        ended = (
            {event.data["number"] for event in events[: retry.seq] if event.kind == Kind.STEP_FINISHED}
            if retry
            else set(self.original.steps)
        )
        self._ended_before_retry = ended
        calls = (
            event.data["step"] for event in events[: retry.seq if retry else 0] if event.kind == Kind.CHILD_STARTED
        )
        last = max([*ended, *calls], default=0)
        for step in (self.original.steps[number] for number in range(self._admitted + 1, last + 1)):
            self._unclaimed[step.place, step.node].append(step)
        self._admitted = last

    def _claim_recorded_steps(self) -> None:
        while branch := self._next_claimed():
            worker, job = self.claim(branch)
            attempt = self._unclaimed[branch.place, branch.node].popleft() if branch.task == JobKind.ATTEMPT else None
            if attempt and attempt.number in self._starts:
                self._start_recorded_child(worker, job, attempt)
            # No event marks the moment at which a wait begins.
            elif job and attempt and not (attempt.kind == NodeKind.WAIT and attempt.status in WAITED):
                self._claimed[job.place] = worker, job
            else:
                self._perform(worker, job, None)

    def _start_recorded_child(self, worker: Worker, job: Job | None, attempt: StepRecord) -> None:
        """The child itself is not run."""
        self._starts.remove(attempt.number)
        self._perform(worker, job, None)
        self._expect_into(attempt, attempt.node)

    def _expect_into(self, attempt: StepRecord, node: str) -> None:
        """If `into` ended the step that started a child, the same step is claimed again for that."""
        if not (_failed_with_child(attempt) or attempt.status in (StepStatus.WAITING, StepStatus.WITHDRAWN)):
            self._unclaimed[attempt.place, node].appendleft(attempt)

    def _next_claimed(self) -> BranchRecord | None:
        for branch in self.branches(Phase.READY):
            # A call that is sent to its gate instead has no step to be claimed.
            if branch.task == JobKind.ATTEMPT and branch.node in self.flow.graph.agent_effects:
                self.act_on(branch, gates.divert)
        for branch in self.branches(Phase.READY):
            if branch.task == JobKind.ATTEMPT and self.flow.limits.get(branch.node):
                self.act_on(branch, limits.ask_for_keys)
        return next(filter(self._was_claimed, self.branches(Phase.READY)), None)

    def _was_claimed(self, branch: BranchRecord) -> bool:
        if branch.task == JobKind.ROUTE:
            return self._was_routed(branch)
        if branch.task != JobKind.ATTEMPT:
            return True
        waiting = self._unclaimed[branch.place, branch.node]
        # A step that started its child before a retry may have run `into` only after it.
        return bool(waiting) and (not branch.state.visit.child or waiting[0].number in self._ended_before_retry)

    def _was_routed(self, branch: BranchRecord) -> bool:
        """Choosing an edge is no step, so only the edge tells that a worker came to it."""
        visit = branch.state.visit
        has_split = not visit.split and f"{branch.place}.0.0" in self._left
        return branch.place in self._left or has_split or self._has_failed_route or visit.undoes is not None

    def _perform(self, worker: Worker, job: Job | None, attempt: StepRecord | None) -> None:
        self.executor.attempt = attempt
        drive(self.executor, worker, job, may_go_on=lambda: False)

    def _actions(self) -> list[ReplayAction]:
        acts = {
            Kind.GATE_VOTED: self._decide,
            Kind.GATE_DECIDED: self._decide,
            Kind.EFFECT_SETTLED: self._settle,
            Kind.VALUE_SENT: self._send_value,
            Kind.THREAD_CANCELLED: self._cancel,
            Kind.THREAD_RETRIED: self._retry,
            Kind.THREAD_PATCHED: self._patch,
            Kind.BUDGET_RAISED: self._raise_budget,
            Kind.CHILD_ENDED: self._end_child,
            Kind.CHILD_RESUMED: self._resume_child,
        }
        actions: list[ReplayAction] = []
        ended: set[int] = set()
        for event in self.original.events[self._resumed_at :]:
            if event.kind in acts:
                actions.append(partial(acts[Kind(event.kind)], event))
            elif event.kind in (Kind.STEP_FINISHED, Kind.GATE_OPENED):
                number = event.data["number"] if event.kind == Kind.STEP_FINISHED else event.data["manifest"]["step"]
                # A call that finds its thread ending withdraws its own step.
                was_stopped = event.data.get("status") == StepStatus.WITHDRAWN and event.data["kind"] != NodeKind.CALL
                if number not in ended and not (was_stopped or _failed_with_child(self.original.steps[number])):
                    actions.append(partial(self._finish, self.original.steps[number]))
                ended.add(number)
        return actions

    def _finish(self, attempt: StepRecord) -> bool:
        if attempt.kind == NodeKind.WAIT and attempt.status == StepStatus.COMPLETED:
            # One that took a value is ended by that value's own event.
            return bool(attempt.output_ref) or self._on(self._at(attempt.place, Phase.WAITING), waits.reach_deadline)
        if attempt.place not in self._claimed:
            return False
        worker, job = self._claimed.pop(attempt.place)
        if self.act(lambda state: owner(state, job)):
            self._perform(worker, job, attempt)
        return True

    def _decide(self, event: EventRecord) -> bool:
        branch = self._at(self._events[event.data["opened"]].data["manifest"]["place"], Phase.REVIEW)
        outcome = Outcome(event.data["outcome"])
        by = _actor(event)
        if outcome == Outcome.EXPIRED:
            return self._on(branch, gates.expire)
        if branch is None or not by.is_person:
            return False  # an approval by policy is computed again
        patch_ref = unverified_statement(event.data["envelope"]).get("patch_ref")
        claim, comment = event.data.get("items"), self.original.text(event.data["comment_ref"])
        items = as_recorded(self.flow, branch.node, ItemChanges.of(claim, self.original.blob)) if claim else None
        edit = self._edit_in(patch_ref) if outcome == Outcome.EDITED and patch_ref and not claim else None
        try:
            self.decide(branch, outcome, by=by, comment=comment, edit=edit, items=items)
        except Refused as refusal:
            self.refusals[branch.place] = f"the recorded answer of {by} is now refused: {refusal}"
        return True

    def _edit_in(self, patch_ref: str) -> Any:
        """The edited subject as the current code would store it, with any member that its type has gained."""
        _, name, value = unpack(self.original.blob(patch_ref))[0]
        with suppress(LookupError, TypeError, ValueError):  # the type has changed, which the comparison reports
            codec = self.flow.fields[name].codec
            value = codec.store(codec.decode([value]))[0]
        return value

    def _settle(self, event: EventRecord) -> bool:
        attempt = self.original.steps[self._events[event.data["held"]].data["step"]]
        if (branch := self._at(attempt.place, Phase.RECONCILE)) is None:
            return False
        held = branch.state.visit.held or 0
        answer = Answer(event.data["answer"])
        if answer == Answer.PROBE and self.flow.nodes[branch.node].probe:
            self.act(lambda state: effects.ask_probe(state, held, by=_actor(event)))
            self._perform(*self.claim(self.store.branches[branch.path]), attempt)
            return True
        settlement = effects.Settlement(
            by=_actor(event),
            authenticated=REASON,
            answer=Answer.HAPPENED if answer == Answer.PROBE else answer,
            reason=self.original.text(event.data.get("reason_ref")) or REASON,
            patch=self.original.blob(attempt.output_ref) if attempt.output_ref else None,
            acknowledged=True,
        )
        self.act(lambda state: effects.settle(state, held, settlement))
        return True

    def _send_value(self, event: EventRecord) -> bool:
        patch = self.original.blob(event.data["patch_ref"])
        return self._unless_refused(
            lambda state: waits.deliver(state, event.data["wait"], patch, None, by=_actor(event))
        )

    def _end_child(self, event: EventRecord) -> bool:
        data = event.data
        if not self.act(lambda state: children.branch_of(state, UUID(data["child"]), data["place"])):
            return False
        self._budgets.spent[data["child"]] = Use(**data["spent"])
        reason = self.original.text(data["reason_ref"])
        self.act(lambda state: children.record_ending(state, data, reason, by=_actor(event)))
        return True

    def _resume_child(self, event: EventRecord) -> bool:
        child, place = UUID(event.data["child"]), event.data["place"]
        return self._unless_refused(lambda state: messages.follow_retry(state, child, place, by=_actor(event)))

    def _cancel(self, event: EventRecord) -> bool:
        if event.data.get("because") == Code.PARENT_GAVE_UP():
            return self._unless_refused(lambda state: messages.cancel_for_parent(state, by=_actor(event)))
        return self._unless_refused(lambda state: lifecycle.cancel(state, REASON, by=_actor(event)))

    def _retry(self, event: EventRecord) -> bool:
        self._admit_steps(after=event.seq)
        return self._unless_refused(lambda state: lifecycle.retry(state, REASON, by=_actor(event)))

    def _patch(self, event: EventRecord) -> bool:
        path = path_of(event.data["place"])
        branch = self.store.branches.get(path)
        if branch is None or branch.place != event.data["place"] or branch.phase == Phase.RUNNING:
            return False
        changes = unpack(self.original.blob(event.data["patch_ref"]))
        values = {field: value for _, field, value in changes if field in self.flow.fields}

        def patch(state: ThreadState) -> None:
            plan = repairs.plan_patch(state, repairs.branch_to_patch(state, path), values)
            repairs.patch(state, plan, REASON, facts=self.flow.facts, by=_actor(event), authenticated=REASON)

        try:
            self.act(patch)
        except Refused as refusal:
            self.refusals[self.original.steps[event.data["step"]].place] = f"this patch is now refused: {refusal}"
        return True

    def _raise_budget(self, event: EventRecord) -> bool:
        budget = budget_of(event.data["budget"])
        by = _actor(event)
        return self._unless_refused(
            lambda state: lifecycle.raise_budget(state, budget, REASON, by=by, authenticated=REASON)
        )

    def _at(self, place: str, phase: Phase) -> BranchRecord | None:
        branch = self.store.branches.get(path_of(place))
        return branch if branch and (branch.place, branch.phase) == (place, phase) else None

    def _on(self, branch: BranchRecord | None, rule: Callable[[ThreadState, BranchRecord], None]) -> bool:
        if branch:
            self.act_on(branch, rule)
        return branch is not None

    def _unless_refused(self, rule: Callable[[ThreadState], object]) -> bool:
        with suppress(Refused):  # the changed flow refuses it; the comparison reports the consequence
            self.act(rule)
        return True


def _places_left(transcript: Transcript) -> set[str]:
    """The edge of a patch can lead back to a node whose own edge is still to be chosen."""
    edges = (event.data for event in transcript.events if event.kind == Kind.MOVED)
    return {edge["place"] for edge in edges if code_of(edge.get("because", "")) != Code.PATCHED_BY}


def _has_failed_route(transcript: Transcript) -> bool:
    causes = {event.data.get("cause") for event in transcript.events if event.kind == Kind.THREAD_STATUS}
    return Cause.ROUTE in {transcript.thread.ending_cause, *causes}


def _failed_with_child(step: StepRecord) -> bool:
    return step.kind == NodeKind.CALL and code_of(step.reason) in (Code.CHILD_FAILED, Code.CHILD_CANCELLED)


def _actor(event: EventRecord) -> Actor:
    return Actor(event.actor, event.actor_name)


def first_difference(then: Transcript, now: Transcript, notes: Mapping[str, str]) -> Difference | None:
    """`notes` maps a place to the reason why the replay stopped there."""
    recorded, replayed = then.visits(), now.visits()
    edges_then = _edges_by_place(then)
    edges_now = _edges_by_place(now)
    inputs_then, inputs_now = _child_inputs(then), _child_inputs(now)
    unfinished = None
    for place, step in recorded.items():
        again = replayed.get(place)
        if place in notes:
            how = [notes[place]]
        elif again is None or again.node != step.node or (again.status == StepStatus.RUNNING != step.status):
            # Probably blocked by a difference elsewhere. Report this step only if no other difference is found.
            unfinished = unfinished or _at(step, ["the replay did not get to it"])
            continue
        else:
            how = [*_changed_inputs(inputs_then.get(place), inputs_now.get(place))]
            how += [*_outcome(then, step, now, again), *_edge_change(edges_then.get(place), edges_now.get(place))]
        if how:
            return _at(step, how)
    # Edges with no source step: from START, into a branch, and past a node at its visit limit.
    for place in (place for place in edges_then | edges_now if place not in recorded):
        edges = edges_then.get(place), edges_now.get(place)
        if how := list(_edge_change(*edges)):
            return Difference(None, f"the way out of {next(filter(None, edges)).source}", 1, how)
    return unfinished or _ending(then, now)


def _child_inputs(transcript: Transcript) -> dict[str, dict[str, Any]]:
    """By place, what a call gave its child."""
    starts = (event.data for event in transcript.events if event.kind == Kind.CHILD_STARTED)
    return {data["place"]: _written(unpack(transcript.blob(data["input_ref"]))) for data in starts}


def _changed_inputs(then: dict[str, Any] | None, now: dict[str, Any] | None) -> Iterator[str]:
    if then is not None and now is not None:
        # A field that the called flow has gained since is no difference.
        yield from _changed_values(then, {name: now[name] for name in now if name in then}, "its child's input")


def _changed_values(then: Any, now: Any, name: str) -> Iterator[str]:
    if tag_of(now) == "defaults" and isinstance(members := split_unset(then)[0], dict):
        now = _without_added_members(now, members)
    if tag_of(now) and not tag_of(then) and then is not ABSENT:
        # A value stored without a tag has no zone or class, so compare only the value.
        yield from _changed_values(then, now["value"], name)
    elif isinstance(then, dict) and isinstance(now, dict) and bool(tag_of(then)) == bool(tag_of(now)):
        for key in then | now:
            yield from _changed_values(then.get(key, ABSENT), now.get(key, ABSENT), f"{name}.{key}" if name else key)
    elif ABSENT in (then, now) or exactly(then) != exactly(now):
        if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
            for index, pair in enumerate(zip(then, now, strict=True)):
                yield from _changed_values(*pair, f"{name}[{index}]")
        else:
            yield f"{name} was {shown(then)}, and is now {shown(now)}"


def _without_added_members(now: Any, then: dict[str, Any]) -> Any:
    """A member that was added since, and that holds its default, is no difference."""
    members, unset = split_unset(now)
    added = set(unset) - then.keys()
    kept = {key: member for key, member in members.items() if key not in added}
    return with_unset(kept, [key for key in unset if key not in added])


def exactly(value: Any) -> str:
    """JSON text for strict comparison. With `==`, true equals 1 and 1 equals 1.0."""
    return json.dumps(value, sort_keys=True)


def shown(value: Any) -> str:
    text = "not set" if value is ABSENT else to_json(labelled(value)).decode()
    return text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}..."


def _at(step: StepRecord, how: list[str]) -> Difference:
    return Difference(step.number, step.node, step.visit, how)


def _edges_by_place(transcript: Transcript) -> dict[str, Edge]:
    """The last edge taken from each place. For a fork, that is its join."""
    return {edge.place: edge for edge in transcript.edges()}


def _outcome(then: Transcript, step: StepRecord, now: Transcript, again: StepRecord) -> Iterator[str]:
    if (step.status == StepStatus.COMPLETED) != (again.status == StepStatus.COMPLETED):
        yield f"it {_status_text(then, step)}, and now it {_status_text(now, again)}"
    else:
        yield from _changed_values(_written(then.changes(step)), _written(now.changes(again)), "")


def _status_text(transcript: Transcript, step: StepRecord) -> str:
    if step.status in (StepStatus.COMPLETED, StepStatus.WAITING):
        return "completed" if step.status == StepStatus.COMPLETED else "waits"
    return ": ".join(filter(None, [sentence(step.reason) or f"is {step.status}", transcript.error(step)]))


def _written(changes: list[Change]) -> dict[str, Any]:
    by_field: dict[str, list[Any]] = {}
    for _, field, value in changes:
        by_field.setdefault(field, []).append(value)
    return {field: values[0] if len(values) == 1 else values for field, values in by_field.items()}


def _edge_change(then: Edge | None, now: Edge | None) -> Iterator[str]:
    if then and then.label == "join" and now is None:
        return  # the difference is reported in one of its branches
    if (then and then[:3]) != (now and now[:3]):
        was, is_now = (f"to {edge.target} ({edge.label})" if edge else "nowhere" for edge in (then, now))
        yield f"it led {was}, and now leads {is_now}" + (f": {now.because}" if now and now.because else "")


def _ending(then: Transcript, now: Transcript) -> Difference | None:
    was = then.values()
    how = list(_changed_values(was, {name: value for name, value in now.values().items() if name in was}, ""))
    if then.thread.status != now.thread.status:
        how.append(f"it was {then.thread.status}, and is now {now.thread.status}: {sentence(now.thread.reason)}")
    return Difference(None, "the end of the thread", 1, how) if how else None
