"""Crash a scenario at every point, and hold each ending against that of an undisturbed run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from vidima.testing.crashing import Crashing, Spot
from vidima.testing.script import Script, ScriptedPerformer
from vidima.testing.thread import Thread
from vidima.testing.view import View
from workflow.definition.fields import Field
from workflow.definition.flow import Flow
from workflow.errors import Refused
from workflow.rules.patches import Change
from workflow.rules.places import visit_key
from workflow.rules.words import StepStatus
from workflow.simulation.simulation import new_store
from workflow.simulation.transcript import Transcript

RESUMED, RETRIED, RECONCILIATION = "resumed", "retried safely", "waits for reconciliation"
FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Scenario:
    """One way through a flow. It is played once for each crash, each time as a new thread."""

    inputs: Mapping[str, object] = field(default_factory=dict)
    _: KW_ONLY
    script: Script = field(default_factory=dict)
    play: Callable[[Thread[Any]], object] = lambda thread: None  # what people do, once the thread has first stopped
    count: Callable[[], Mapping[str, int]] = dict  # the effects that the outside world has seen so far, by kind
    effects: Mapping[str, int] = field(default_factory=dict)  # how many of each kind one thread adds
    ignore: Sequence[Field[Any]] = ()  # fields that differ from thread to thread, such as a receipt's number


@dataclass(frozen=True)
class Crash:
    spot: Spot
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
    undisturbed = _Play(flow, scenario, at=None, reference=None)
    if wrong := list(undisturbed.miscounts()):
        raise RecoveryError(f"With no crash at all, {'; '.join(wrong)}.", Recovery([]))
    effects = [step.node for step in undisturbed.transcript.steps.values() if flow.graph.nodes[step.node].is_effect]
    if effects and not scenario.effects:
        raise ValueError(f"The scenario runs the effect {effects[0]}, so it needs `count` and `effects`.")

    plays = (_Play(flow, scenario, at=at, reference=undisturbed) for at in range(len(undisturbed.simulation.spots)))
    recovery = Recovery([play.judged(spot) for play, spot in zip(plays, undisturbed.simulation.spots, strict=True)])
    if failed := [crash for crash in recovery.crashes if crash.faults]:
        # Where a node answers differently each time, every crash shows it. Those in that node tell the most.
        failed.sort(key=lambda crash: not any(fault.startswith(f"{crash.spot.node}, ") for fault in crash.faults))
        shown = "".join(f"\n  {crash}" for crash in failed[:FAULTS_SHOWN])
        raise RecoveryError(
            f"{flow.name} did not survive {len(failed)} of {len(recovery.crashes)} crashes:{shown}", recovery
        )
    return recovery


class _Play:
    transcript: Transcript

    def __init__(self, flow: Flow[Any], scenario: Scenario, *, at: int | None, reference: "_Play | None") -> None:
        self.flow = flow
        self.scenario = scenario
        self.reference = reference or self
        self.stopped = ""
        store = new_store(flow, now=reference.transcript.thread.created_at if reference else None)
        self.transcript = store.transcript
        results = _results(reference.transcript, as_in=self.transcript) if reference else {}
        performer = ScriptedPerformer(flow, store, scenario.script)
        self.simulation = Crashing(performer, at=at, count_effects=lambda: dict(scenario.count()), results=results)
        self.effects = Counter({kind: -count for kind, count in scenario.count().items()})
        try:
            scenario.play(Thread(self.simulation, scenario.inputs, by="operator", spot_check=False))
        except (AssertionError, Refused) as error:
            if reference is None:
                raise
            self.stopped = str(error)
        self.effects.update(scenario.count())

    def judged(self, spot: Spot) -> Crash:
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
            yield f"the thread is {ours.thread.status} instead of {theirs.thread.status}: {ours.thread.reason}"
        elif ours.path() != theirs.path():
            yield f"the path is {' > '.join(ours.path())} instead of {' > '.join(theirs.path())}"
        state = ours.values()
        undisturbed = _translated(theirs.values(), theirs, ours)
        compared = (name for name in self.flow.fields if name not in ignored)
        if names := [name for name in compared if state.get(name) != undisturbed.get(name)]:
            yield f"the final state differs in {', '.join(names)}"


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
