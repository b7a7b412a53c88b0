"""A simulation whose process dies at one chosen point, and the recovery that follows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from vidima.testing.thread import settle
from workflow.errors import Interruption
from workflow.rules.finishing import take_away
from workflow.rules.jobs import Job
from workflow.rules.patches import Change
from workflow.rules.run import Run
from workflow.rules.words import Answer, Kind, Phase
from workflow.running import faults
from workflow.running.faults import Point
from workflow.simulation.performer import SimulatedPerformer
from workflow.simulation.simulation import Simulation

T = TypeVar("T")

# What a commit is known by, where it holds several of these.
WRITES = {
    Kind.THREAD_STARTED: "the start",
    Kind.GATE_DECIDED: "a decision",
    Kind.GATE_VOTED: "a vote",
    Kind.GATE_OPENED: "an opened request",
    Kind.EFFECT_SETTLED: "a reconciliation",
    Kind.VALUE_SENT: "a value",
    Kind.STEP_FINISHED: "a result",
    Kind.CALL_FINISHED: "a reply",
}


class _Died(Interruption):
    pass


@dataclass(frozen=True)
class Spot:
    """Where a process can die."""

    point: Point
    node: str
    write: str  # what is being committed; empty outside a commit

    def __str__(self) -> str:
        when, _, what = self.point.partition("_")
        if self.write:
            return f"{when} committing {self.write} of {self.node}"
        return f"{when} {'a call' if what == 'call' else 'the code'} of {self.node}"


class Crashing(Simulation):
    def __init__(
        self,
        performer: SimulatedPerformer,
        *,
        at: int | None,
        count_effects: Callable[[], object],
        results: Mapping[str, list[Change]],
    ) -> None:
        """`at` is the index of the spot to die at. `results` holds, by place, the patches of an undisturbed run."""
        super().__init__(performer)
        self.spots: list[Spot] = []
        self.lost_attempt = self.needed_admin = self.probed = False
        self._at, self._count_effects, self._results = at, count_effects, results
        self._dead = False
        self._before_code = count_effects()
        self._returned: set[str] = set()  # places whose code ran to its end

    def act(self, rule: Callable[[Run], T]) -> T:
        outcomes: list[T] = []
        try:
            with self._watched():
                super().act(lambda run: outcomes.append(rule(run)))
        except _Died:
            if self.spots[-1].point == Point.BEFORE_COMMIT:
                return self.act(rule)  # as a person who got no answer would
        return outcomes[-1]

    def work(self) -> None:
        while True:
            try:
                with self._watched():
                    super().work()
            except* _Died:
                self._recover()
            else:
                return

    def _recover(self) -> None:
        self.performer.forget()
        for lost in self.branches(Phase.RUNNING):
            acted = lost.place in self._returned or self._count_effects() != self._before_code
            self.lost_attempt = True
            self.store.change(partial(_end_lease, path=lost.path))
            while (branch := self.store.branches.get(lost.path)) and branch.memory.visit.held:
                if branch.phase == Phase.READY:
                    self.probed = True
                    self.step(branch)
                elif lost.place in self._results or not acted:
                    # An admin who looks the effect up, and is right.
                    self.needed_admin = True
                    answer = Answer.HAPPENED if acted else Answer.RUN_AGAIN
                    settle(self, branch, answer, self._results.get(lost.place, []))
                else:
                    self.needed_admin = True
                    break

    @contextmanager
    def _watched(self) -> Iterator[None]:
        before, faults.hook = faults.hook, self._reach
        try:
            yield
        finally:
            faults.hook, self._dead = before, False

    def _reach(self, point: Point, subject: Run | Job) -> None:
        # A dead process commits nothing more, whatever `finally` blocks and other threads of its node go on to try.
        if self._dead:
            raise _Died
        if self._at is not None and len(self.spots) > self._at:
            return
        if isinstance(subject, Job):
            self.spots.append(Spot(point, subject.node.name, ""))
            if point == Point.BEFORE_CODE:
                self._before_code = self._count_effects()
            elif point == Point.AFTER_CODE:
                self._returned.add(subject.place)
        else:
            self.spots.append(Spot(point, *_committing(subject)))
        if len(self.spots) - 1 == self._at:
            self._dead = True
            raise _Died


def _end_lease(run: Run, *, path: str) -> None:
    take_away(run, run.branches[path])


def _committing(run: Run) -> tuple[str, str]:
    journal = run.journal
    kinds = {event.kind for event in journal.events}
    write = next((WRITES[kind] for kind in WRITES if kind in kinds), "a reservation" if journal.calls else "a claim")
    nodes = [step.node for step in journal.steps.values()] or [branch.node for branch in journal.branches.values()]
    return (nodes[0] if nodes and Kind.THREAD_STARTED not in kinds else "the thread"), write
