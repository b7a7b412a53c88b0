"""One thread in memory, with this process as its worker and its sweeper."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, TypeVar
from uuid import UUID, uuid4

from workflow.definition.flow import Flow
from workflow.definition.graph import Graph
from workflow.definition.stored_json import plain
from workflow.definition.values import Budget
from workflow.rules import control, decisions, places
from workflow.rules.actors import PROGRAM, Actor
from workflow.rules.claiming import claim
from workflow.rules.gates import request_of
from workflow.rules.jobs import Job, Worker
from workflow.rules.lapses import lapse
from workflow.rules.patches import Change, pack
from workflow.rules.records import BranchRecord, ThreadRecord
from workflow.rules.run import Run
from workflow.rules.words import Outcome, Phase
from workflow.running.driver import drive, worker_for
from workflow.running.idempotency import Given, Key, deliver_once
from workflow.simulation.passkey import with_passkey
from workflow.simulation.performer import SimulatedPerformer
from workflow.simulation.store import MemoryStore

T = TypeVar("T")


def new_store(
    flow: Flow[Any], *, id: UUID | None = None, now: datetime | None = None, graph: Graph | None = None
) -> MemoryStore:
    """For a thread that is yet to start. `graph` is the wiring to follow in place of the flow's own."""
    now = now or datetime.now(UTC)
    thread = ThreadRecord(
        id=id or uuid4(),
        definition_id=flow.graph.fingerprint,
        flow=flow.name,
        version=flow.version,
        started_by=PROGRAM.id,
        created_at=now,
        status_since=now,
        updated_at=now,
    )
    return MemoryStore(graph or flow.graph, thread)


class Simulation:
    def __init__(self, performer: SimulatedPerformer) -> None:
        self.performer, self.flow, self.store = performer, performer.flow, performer.store
        self.transcript = self.store.transcript
        self._workers = count(1)

    def act(self, rule: Callable[[Run], T]) -> T:
        """Apply what a person or another program does to the thread."""
        return self.store.change(rule)

    def act_on(self, branch: BranchRecord, rule: Callable[[Run, BranchRecord], object]) -> None:
        """The rule gets the run's own copy of the branch."""
        self.act(lambda run: rule(run, run.branches[branch.path]))

    def start(self, inputs: Iterable[Change], *, by: Actor = PROGRAM, budget: Budget | None = None) -> None:
        inputs = list(inputs)

        def start(run: Run) -> None:
            run.thread.started_by, run.thread.started_by_name = by.id, by.name
            run.thread.facts = {
                name: plain(value) for _, name, value in inputs if name in self.flow.facts and value is not None
            }
            control.start(run, pack(inputs), budget or self.flow.budget, by=by)

        self.act(start)

    def branches(self, *phases: Phase) -> list[BranchRecord]:
        found = (branch for branch in self.store.branches.values() if branch.phase in phases)
        return sorted(found, key=lambda branch: places.order(branch.path))

    def claim(self, branch: BranchRecord) -> tuple[Worker, Job | None]:
        """Take a ready branch as a new worker, once its back-off is over."""
        if branch.due_at and branch.due_at > self.store.now:
            self.back_off(branch, branch.due_at)
        worker = worker_for(self.performer, f"simulation:{next(self._workers)}")
        return worker, self.store.change(lambda run: claim(run, worker, prefer=branch.path))

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        self.store.now = until

    def step(self, branch: BranchRecord) -> None:
        drive(self.performer, *self.claim(branch), may_go_on=lambda: False)

    def work(self) -> None:
        """Run until the thread waits or ends. Branches take turns in their declared order."""
        while ready := self.branches(Phase.READY):
            first = min(ready, key=lambda branch: max(branch.due_at or self.store.now, self.store.now))
            drive(self.performer, *self.claim(first), may_go_on=lambda: True)

    def pass_time(self, until: datetime) -> None:
        """Meet each deadline on the way in its turn, and run what it sets off."""
        while due := [at for each in self.branches(Phase.REVIEW, Phase.WAITING) if (at := each.due_at) and at <= until]:
            self.store.now = max(self.store.now, min(due))
            self.act(lapse)
            self.work()
        self.store.now = max(self.store.now, until)

    def decide(self, branch: BranchRecord, outcome: Outcome, *, by: Actor, comment: str = "", edit: Any = None) -> None:
        """`edit` is the new subject as a JSON value."""
        request = request_of(branch)
        ballot = decisions.Ballot(
            by=by,
            authenticated="simulation",
            outcome=outcome,
            manifest_digest=request.digest,
            comment=comment,
            edit=edit,
        )
        if request.passkey or self.flow.graph.gate(branch.node).passkey:
            ballot = with_passkey(ballot, self.transcript.thread.id)
        self.act(partial(decisions.decide, opened=request.seq, ballot=ballot))

    def send(self, wait: str, value: object, *, key: str | None = None) -> None:
        (into,) = self.flow.graph.nodes[wait].writes
        given = Given({into: self.flow.fields[into]}, {into: value})
        known = None if key is None else Key(key, secret=b"")  # nothing of a simulation is stored
        self.act(lambda run: deliver_once(run, wait, given, known, self.store.blob, by=PROGRAM))
