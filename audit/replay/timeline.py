"""A thread's history, played again in its own order, which is what decides races between its branches."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

from audit.replay.playback import Playback
from workflow.definition.graph import NodeKind
from workflow.errors import Refused
from workflow.rules import control, effects, gates, repeats, waits
from workflow.rules.actors import Actor
from workflow.rules.claiming import owner
from workflow.rules.jobs import Job, Worker
from workflow.rules.patches import unpack
from workflow.rules.records import BranchRecord, EventRecord, StepRecord
from workflow.rules.run import Run
from workflow.rules.words import Answer, Kind, Outcome, Phase, StepStatus, Task
from workflow.running.driver import drive
from workflow.signing.envelopes import unverified_statement
from workflow.simulation.simulation import Simulation
from workflow.simulation.transcript import budget_of

Moment = Callable[[], bool]  # plays one thing that happened, if the thread is now where it could
REASON = "replayed"
WAITED = (StepStatus.WAITING, StepStatus.COMPLETED, StepStatus.WITHDRAWN)


class Timeline(Simulation):
    """The clock stands still. Requests expire and waits end where the record says that they did."""

    performer: Playback

    def __init__(self, performer: Playback) -> None:
        super().__init__(performer)
        self.original = performer.original
        self.refusals: dict[str, str] = {}  # by place, why a recorded decision is no longer taken
        self._events = {event.seq: event for event in self.original.events}
        self._unclaimed: defaultdict[tuple[str, str], deque[StepRecord]] = defaultdict(deque)
        self._let_in = 0  # steps so far
        self._claimed: dict[str, tuple[Worker, Job]] = {}

    def play(self) -> None:
        moments = self._moments()
        self._let_steps_in(after=0)
        self._claim_what_was_claimed()
        # Changed code may reach things in another order, or never.
        while (played := next((index for index, moment in enumerate(moments) if moment()), None)) is not None:
            del moments[played]
            self._claim_what_was_claimed()

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        self.act(lambda run: run.set_phase(run.branches[branch.path], Phase.READY, run.now))

    def _let_steps_in(self, *, after: int) -> None:
        """Those that began before the next retry. Claimed sooner, later ones would keep the thread from failing."""
        events = self.original.events
        retry = next((event for event in events[after:] if event.kind == Kind.THREAD_RETRIED), None)
        ended = (
            (event.data["number"] for event in events[: retry.seq] if event.kind == Kind.STEP_FINISHED)
            if retry
            else self.original.steps
        )
        last = max(ended, default=0)
        for step in (self.original.steps[number] for number in range(self._let_in + 1, last + 1)):
            self._unclaimed[step.place, step.node].append(step)
        self._let_in = last

    def _claim_what_was_claimed(self) -> None:
        while branch := self._next_claimed():
            worker, job = self.claim(branch)
            attempt = self._unclaimed[branch.place, branch.node].popleft() if branch.task == Task.ATTEMPT else None
            # No event marks the moment at which a wait begins.
            if job and attempt and not (attempt.kind == NodeKind.WAIT and attempt.status in WAITED):
                self._claimed[job.place] = worker, job
            else:
                self._perform(worker, job, None)

    def _next_claimed(self) -> BranchRecord | None:
        for branch in self.branches(Phase.READY):
            # A call that is sent to its gate instead has no step to be claimed.
            if branch.task == Task.ATTEMPT and branch.node in self.flow.graph.agent_effects:
                self.act_on(branch, repeats.divert)
        return next(filter(self._was_claimed, self.branches(Phase.READY)), None)

    def _was_claimed(self, branch: BranchRecord) -> bool:
        return branch.task != Task.ATTEMPT or bool(self._unclaimed[branch.place, branch.node])

    def _perform(self, worker: Worker, job: Job | None, attempt: StepRecord | None) -> None:
        self.performer.attempt = attempt
        drive(self.performer, worker, job, may_go_on=lambda: False)

    def _moments(self) -> list[Moment]:
        acts = {
            Kind.GATE_VOTED: self._decide,
            Kind.GATE_DECIDED: self._decide,
            Kind.EFFECT_SETTLED: self._settle,
            Kind.VALUE_SENT: self._deliver,
            Kind.THREAD_CANCELLED: self._cancel,
            Kind.THREAD_RETRIED: self._retry,
            Kind.BUDGET_RAISED: self._raise_budget,
        }
        moments: list[Moment] = []
        ended: set[int] = set()
        for event in self.original.events:
            if event.kind in acts:
                moments.append(partial(acts[Kind(event.kind)], event))
            elif event.kind in (Kind.STEP_FINISHED, Kind.GATE_OPENED):
                number = event.data["number"] if event.kind == Kind.STEP_FINISHED else event.data["manifest"]["step"]
                if number not in ended and event.data.get("status") != StepStatus.WITHDRAWN:
                    moments.append(partial(self._finish, self.original.steps[number]))
                ended.add(number)
        return moments

    def _finish(self, attempt: StepRecord) -> bool:
        if attempt.kind == NodeKind.WAIT and attempt.status == StepStatus.COMPLETED:
            branch = self._at(attempt.place, Phase.WAITING) if not attempt.output_ref else None
            return self._on(branch, waits.reach_deadline)
        if attempt.place not in self._claimed:
            return False
        worker, job = self._claimed.pop(attempt.place)
        if self.act(lambda run: owner(run, job)):
            self._perform(worker, job, attempt)
        return True

    def _decide(self, event: EventRecord) -> bool:
        branch = self._at(self._events[event.data["opened"]].data["manifest"]["place"], Phase.REVIEW)
        outcome = Outcome(event.data["outcome"])
        by = _actor(event)
        if outcome == Outcome.EXPIRED:
            return self._on(branch, gates.expire)
        if branch is None or not by.is_person:
            return False  # an approval by policy is worked out afresh
        patch_ref = unverified_statement(event.data["envelope"]).get("patch_ref")
        edit = unpack(self.original.blob(patch_ref))[0].value if outcome == Outcome.EDITED and patch_ref else None
        try:
            self.decide(branch, outcome, by=by, comment=self.original.text(event.data["comment_ref"]), edit=edit)
        except Refused as refusal:
            self.refusals[branch.place] = f"the recorded answer of {by} is now refused: {refusal}"
        return True

    def _settle(self, event: EventRecord) -> bool:
        attempt = self.original.steps[self._events[event.data["held"]].data["step"]]
        if (branch := self._at(attempt.place, Phase.RECONCILE)) is None:
            return False
        held = branch.memory.visit.held or 0
        answer = Answer(event.data["answer"])
        if answer == Answer.PROBE and self.flow.nodes[branch.node].probe:
            self.act(lambda run: effects.ask_probe(run, held, by=_actor(event)))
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
        self.act(lambda run: effects.settle(run, held, settlement))
        return True

    def _deliver(self, event: EventRecord) -> bool:
        patch = self.original.blob(event.data["patch_ref"])
        return self._unless_refused(lambda run: waits.deliver(run, event.data["wait"], patch, None, by=_actor(event)))

    def _cancel(self, event: EventRecord) -> bool:
        return self._unless_refused(lambda run: control.cancel(run, REASON, by=_actor(event)))

    def _retry(self, event: EventRecord) -> bool:
        self._let_steps_in(after=event.seq)
        return self._unless_refused(lambda run: control.retry(run, REASON, by=_actor(event)))

    def _raise_budget(self, event: EventRecord) -> bool:
        budget = budget_of(event.data["budget"])
        by = _actor(event)
        return self._unless_refused(lambda run: control.raise_budget(run, budget, REASON, by=by, authenticated=REASON))

    def _at(self, place: str, phase: Phase) -> BranchRecord | None:
        return next((each for each in self.store.branches.values() if (each.place, each.phase) == (place, phase)), None)

    def _on(self, branch: BranchRecord | None, rule: Callable[[Run, BranchRecord], None]) -> bool:
        if branch:
            self.act_on(branch, rule)
        return branch is not None

    def _unless_refused(self, rule: Callable[[Run], object]) -> bool:
        with suppress(Refused):
            self.act(rule)
        return True


def _actor(event: EventRecord) -> Actor:
    return Actor(event.actor, event.actor_name)
