"""`check_recovery`: crashes a scenario at every point, and compares each result with that of a run without a crash."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from pydantic_core import from_json, to_json

from vidima.testing.script import Script, ScriptedExecutor
from vidima.testing.thread import Thread, View, settle
from workflow.definition.graph import EFFECTS, Change
from workflow.definition.state import Field
from workflow.errors import Interruption, Refused
from workflow.machine.attempts import revoke_lease
from workflow.machine.children import child_id
from workflow.machine.enums import Answer, Kind, Phase, StepStatus
from workflow.machine.patches import visit_key
from workflow.machine.state import ThreadState
from workflow.machine.steps import Failed, Fault, Job, Result
from workflow.machine.wording import sentence
from workflow.runtime import failpoints
from workflow.runtime.failpoints import Point
from workflow.runtime.flow import Flow
from workflow.simulation.simulation import SimulatedExecutor, Simulation, new_store
from workflow.simulation.store import Transcript

T = TypeVar("T")

# The name of a commit, by the first of these kinds of event that it holds.
_COMMIT_NAMES = {
    Kind.THREAD_STARTED: "the start",
    Kind.GATE_DECIDED: "a decision",
    Kind.GATE_VOTED: "a vote",
    Kind.GATE_OPENED: "an opened request",
    Kind.EFFECT_SETTLED: "a reconciliation",
    Kind.VALUE_SENT: "a value",
    Kind.CHILD_STARTED: "a child",
    Kind.CHILD_ENDED: "a child's ending",
    Kind.STEP_FINISHED: "a result",
    Kind.CALL_FINISHED: "a reply",
}

RESUMED, RETRIED, RECONCILIATION = "resumed", "retried safely", "waits for reconciliation"
FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Scenario:
    """One path through a flow. It is run once for each crash, each time as a new thread."""

    inputs: Mapping[str, object] = field(default_factory=dict)
    _: KW_ONLY
    script: Script = field(default_factory=dict)
    play: Callable[[Thread[Any]], object] = lambda thread: None  # what people do, once the thread has first stopped
    count: Callable[[], Mapping[str, int]] = dict  # the effects that the outside world has seen so far, by kind
    effects: Mapping[str, int] = field(default_factory=dict)  # how many of each kind one thread adds
    ignore: Sequence[Field[Any]] = ()  # fields that differ from thread to thread, such as a receipt's number


@dataclass(frozen=True)
class CrashPoint:
    """A point at which a process can crash."""

    point: Point
    node: str
    write: str  # what is being committed; empty outside a commit

    def __str__(self) -> str:
        when, _, what = self.point.partition("_")
        if self.write:
            return f"{when} committing {self.write} of {self.node}"
        return f"{when} {'a call' if what == 'call' else 'the code'} of {self.node}"


@dataclass(frozen=True)
class Crash:
    spot: CrashPoint
    outcome: str
    probed: bool  # the node's probe was asked
    faults: list[str]
    thread: View[Any]  # as it ended

    def __str__(self) -> str:
        return f"{self.spot}: {self.outcome}" + "".join(f"\n    {fault}" for fault in self.faults)


@dataclass(frozen=True)
class Recovery:
    crashes: list[Crash]

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(crash.outcome for crash in self.crashes)

    def __str__(self) -> str:
        return "\n".join(map(str, self.crashes))


class RecoveryError(AssertionError):
    def __init__(self, message: str, recovery: Recovery) -> None:
        super().__init__(message)
        self.recovery = recovery


def check_recovery(flow: Flow[Any], scenario: Scenario) -> Recovery:
    """Raises `RecoveryError` if any crash changes the ending, or the count of effects."""
    __tracebackhide__ = True
    undisturbed = _ScenarioRun(flow, scenario, at=None, reference=None)
    if wrong := list(undisturbed.miscounts()):
        raise RecoveryError(f"With no crash at all, {'; '.join(wrong)}.", Recovery([]))
    steps = (step for each in undisturbed.simulation.tree() for step in each.transcript.steps.values())
    effects = [step.node for step in steps if step.kind in EFFECTS]
    if effects and not scenario.effects:
        raise ValueError(f"The scenario runs the effect {effects[0]}, so it needs `count` and `effects`.")

    plays = (
        _ScenarioRun(flow, scenario, at=at, reference=undisturbed) for at in range(len(undisturbed.simulation.spots))
    )
    recovery = Recovery([play.result(spot) for play, spot in zip(plays, undisturbed.simulation.spots, strict=True)])
    if failed := [crash for crash in recovery.crashes if crash.faults]:
        # A nondeterministic node makes every crash fail. List the crashes inside that node first.
        failed.sort(key=lambda crash: not any(fault.startswith(f"{crash.spot.node}, ") for fault in crash.faults))
        shown = "".join(f"\n  {crash}" for crash in failed[:FAULTS_SHOWN])
        raise RecoveryError(
            f"{flow.name} did not survive {len(failed)} of {len(recovery.crashes)} crashes:{shown}", recovery
        )
    return recovery


class _ScenarioRun:
    transcript: Transcript
    simulation: "_CrashSimulation"

    def __init__(
        self, flow: Flow[Any], scenario: Scenario, *, at: int | None, reference: "_ScenarioRun | None"
    ) -> None:
        self.flow = flow
        self.scenario = scenario
        self.reference = reference or self
        self.stopped = ""
        store = new_store(flow, now=reference.transcript.thread.created_at if reference else None)
        self.transcript = store.transcript
        executor = ScriptedExecutor(flow, store, scenario.script)
        self.simulation = _CrashSimulation(
            executor,
            at=at,
            count_effects=lambda: dict(scenario.count()),
            reference=reference.simulation if reference else None,
        )
        self.effects = Counter({kind: -count for kind, count in scenario.count().items()})
        try:
            scenario.play(Thread(self.simulation, spot_check=False)._start(scenario.inputs, "operator"))
        except (AssertionError, Refused) as error:
            if reference is None:
                raise
            self.stopped = str(error)
        self.effects.update(scenario.count())

    def result(self, spot: CrashPoint) -> Crash:
        simulation = self.simulation
        repeated = simulation.lost_attempt and not simulation.probed
        outcome = RECONCILIATION if simulation.needed_admin else RETRIED if repeated else RESUMED
        faults = [*self.miscounts(), *self._differences()]
        node = self.flow.graph.nodes.get(spot.node)
        if node and outcome == RETRIED and node.is_effect and any(self.miscounts()):
            faults.insert(0, f"{node.name}, declared {node.kind}, is not safe to repeat")
        return Crash(spot, outcome, simulation.probed, faults, View(simulation))

    def miscounts(self) -> Iterator[str]:
        for kind in {**self.scenario.effects, **self.effects}:
            if self.effects[kind] != (expected := self.scenario.effects.get(kind, 0)):
                yield f"the count of `{kind}` is {self.effects[kind]}, and should be {expected}"

    def _differences(self) -> Iterator[str]:
        ours, theirs = self.transcript, self.reference.transcript
        ignored = {field.name for field in self.scenario.ignore}
        expected = _results(theirs, as_in=ours)
        for place, step in ours.visits().items():
            now, was = (
                [each for each in changes if each.field not in ignored]
                for changes in (ours.changes(step), expected.get(place, []))
            )
            if step.status == StepStatus.COMPLETED and place in expected and now != was:
                yield f"{step.node}, declared {step.kind}, wrote {_shown(now)}; undisturbed, it wrote {_shown(was)}"
                break
        if self.stopped:
            yield f"the scenario could not go on: {self.stopped}"
        if ours.thread.status != theirs.thread.status:
            why = sentence(ours.thread.reason)
            yield f"the thread is {ours.thread.status} instead of {theirs.thread.status}: {why}"
        elif ours.path() != theirs.path():
            yield f"the path is {' > '.join(ours.path())} instead of {' > '.join(theirs.path())}"
        state = ours.values()
        undisturbed = _translated(theirs.values(), theirs, ours)
        compared = (name for name in self.flow.fields if name not in ignored)
        if names := [name for name in compared if state.get(name) != undisturbed.get(name)]:
            yield f"the final state differs in {', '.join(names)}"


class _Crashed(Interruption):
    pass


class _CrashSimulation(Simulation):
    """A simulation that crashes at one chosen point, and then recovers."""

    def __init__(
        self,
        executor: SimulatedExecutor,
        *,
        at: int | None,
        count_effects: Callable[[], object],
        reference: Simulation | None,
    ) -> None:
        """`at` is the index of the crash point. `reference` is an undisturbed run."""
        super().__init__(executor)
        self.spots: list[CrashPoint] = []
        self.lost_attempt = self.needed_admin = self.probed = False
        self._at, self._count_effects, self._reference = at, count_effects, reference
        self._dead = False
        self._before_code = count_effects()
        self._returned: set[tuple[UUID, int | None]] = set()  # steps whose code ran to its end, and may have acted

    def act(self, rule: Callable[[ThreadState], T]) -> T:
        outcomes: list[T] = []
        try:
            with self._watched():
                super().act(lambda state: outcomes.append(rule(state)))
        except _Crashed:
            if self.spots[-1].point == Point.BEFORE_COMMIT:
                return self.act(rule)  # a person who got no response would try again
        return outcomes[-1]

    def work(self) -> None:
        while True:
            try:
                with self._watched():
                    super().work()
            except* _Crashed:
                for each in self.tree():
                    self._recover(each)
            else:
                return

    def _recover(self, thread: Simulation) -> None:
        thread.executor.forget()
        for lost in thread.branches(Phase.RUNNING):
            twin = self._undisturbed(thread)
            results = _results(twin.transcript, as_in=thread.transcript) if twin else {}
            acted = (lost.thread_id, lost.step) in self._returned or self._count_effects() != self._before_code
            self.lost_attempt = True
            thread.store.change(partial(_end_lease, path=lost.path))
            while (branch := thread.store.branches.get(lost.path)) and branch.state.visit.held:
                if branch.phase == Phase.READY:
                    self.probed = True
                    thread.step(branch)
                elif lost.place in results or not acted:
                    # Act as an admin who looks the effect up and answers correctly.
                    self.needed_admin = True
                    answer = Answer.HAPPENED if acted else Answer.RUN_AGAIN
                    settle(thread, branch, answer, results.get(lost.place, []))
                else:
                    self.needed_admin = True
                    break

    def _undisturbed(self, thread: Simulation) -> Simulation | None:
        """The same thread in the run without a crash."""
        if thread.parent is None:
            return self._reference
        parent, place = self._undisturbed(thread.parent), thread.transcript.events[0].data["parent"]["place"]
        return parent and parent.children.get(child_id(parent.transcript.thread.id, place))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        before, failpoints.hook = failpoints.hook, self._reach
        try:
            yield
        finally:
            failpoints.hook, self._dead = before, False

    def _reach(self, point: Point, subject: ThreadState | Job) -> None:
        # A dead process commits nothing more, whatever `finally` blocks and other threads of its node go on to try.
        if self._dead:
            raise _Crashed
        if self._at is not None and len(self.spots) > self._at:
            return
        if isinstance(subject, Job):
            self.spots.append(CrashPoint(point, subject.node.name, ""))
            if point != Point.AFTER_CALL:  # also after the code, so that its effect is not counted for the next claim
                self._before_code = self._count_effects()
            if point == Point.AFTER_CODE:
                (running,) = (each for each in self.tree() if each.transcript.thread.id == subject.thread_id)
                if not _was_postponed(running.executor.result):
                    self._returned.add((subject.thread_id, subject.step))
        else:
            self.spots.append(CrashPoint(point, *_committing(subject)))
        if len(self.spots) - 1 == self._at:
            self._dead = True
            raise _Crashed


def _was_postponed(result: Result) -> bool:
    return isinstance(result, Failed) and result.fault == Fault.POSTPONED


def _end_lease(state: ThreadState, *, path: str) -> None:
    revoke_lease(state, state.branches[path])


def _committing(state: ThreadState) -> tuple[str, str]:
    changeset = state.changeset
    kinds = {event.kind for event in changeset.events}
    write = next(
        (_COMMIT_NAMES[kind] for kind in _COMMIT_NAMES if kind in kinds),
        "a reservation" if changeset.calls else "a claim",
    )
    nodes = [step.node for step in changeset.steps.values()] or [branch.node for branch in changeset.branches.values()]
    return (nodes[0] if nodes and Kind.THREAD_STARTED not in kinds else "the thread"), write


def _results(transcript: Transcript, *, as_in: Transcript) -> dict[str, list[Change]]:
    visits = transcript.visits().items()
    results = {place: transcript.changes(step) for place, step in visits if step.status == StepStatus.COMPLETED}
    return {
        place: [Change(*each) for each in changes] for place, changes in _translated(results, transcript, as_in).items()
    }


def _translated(value: Any, source: Transcript, target: Transcript) -> Any:
    """With one thread's id and keys in place of the other's, since nodes may write them into the state."""
    text = to_json(value).decode().replace(str(source.thread.id), str(target.thread.id))
    for place in source.visits():
        text = text.replace(visit_key(source.thread.id, place), visit_key(target.thread.id, place))
    return from_json(text)


def _shown(changes: list[Change]) -> str:
    text = ", ".join(f"{name}={to_json(value).decode()}" for _, name, value in changes) or "nothing"
    return text if len(text) <= 200 else f"{text[:200]} ..."
