"""A thread in memory, and the journal of what one transaction changes in it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Protocol

from workflow.definition.graph import Graph, NodeSpec
from workflow.rules import places
from workflow.rules.chain import Chain
from workflow.rules.days import DayLedger, DayTotal
from workflow.rules.records import BranchRecord, CallRecord, DeliveryRecord, EventRecord, StepRecord, ThreadRecord
from workflow.rules.words import CallStatus, Phase
from workflow.signing.keys import Keyring


class Archive(Protocol):
    """The thread's stored records, for the few rules that look past its branches."""

    def step(self, number: int) -> StepRecord: ...
    def given_up(self) -> list[StepRecord]: ...
    def call(self, number: int) -> CallRecord: ...
    def open_calls(self) -> list[CallRecord]: ...
    def deliveries(self, wait: str) -> list[DeliveryRecord]: ...
    def events(self, kinds: Collection[str]) -> list[EventRecord]: ...
    def blob(self, digest: str) -> bytes: ...


@dataclass
class Journal(Chain):
    branches: dict[str, BranchRecord] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    steps: dict[int, StepRecord] = field(default_factory=dict)
    calls: dict[int, CallRecord] = field(default_factory=dict)
    deliveries: dict[int, DeliveryRecord] = field(default_factory=dict)
    day_charges: list[DayTotal] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.events or self.branches or self.dropped or self.steps or self.calls or self.deliveries)


@dataclass
class Run:
    graph: Graph
    thread: ThreadRecord
    branches: dict[str, BranchRecord]
    archive: Archive
    keys: Callable[[], Keyring]
    paused: bool = False
    lacks_definition: bool = False
    days: DayLedger | None = None  # without one, no daily budget applies
    journal: Journal = field(init=False)
    _steps: dict[int, StepRecord] = field(default_factory=dict, init=False)

    def begin(self, now: datetime) -> None:
        self.journal = Journal(self.thread, now)
        current = {branch.step for branch in self.branches.values()}
        self._steps = {number: step for number, step in self._steps.items() if number in current}

    @property
    def now(self) -> datetime:
        return self.journal.now

    def node(self, branch: BranchRecord) -> NodeSpec:
        return self.graph.nodes[branch.node]

    def parent(self, branch: BranchRecord) -> BranchRecord | None:
        return self.branches[places.parent_path(branch.path)] if branch.path else None

    def in_phase(self, *phases: Phase) -> list[BranchRecord]:
        found = [branch for branch in self.branches.values() if branch.phase in phases]
        return sorted(found, key=lambda branch: places.order(branch.path)) if len(found) > 1 else found

    def set_phase(self, branch: BranchRecord, phase: Phase, due_at: datetime | None = None) -> None:
        branch.phase, branch.due_at, branch.worker = phase, due_at, ""
        self.save_branch(branch)

    def save_branch(self, branch: BranchRecord) -> None:
        self.branches[branch.path] = self.journal.branches[branch.path] = branch

    def drop(self, branch: BranchRecord) -> None:
        del self.branches[branch.path]
        self.journal.branches.pop(branch.path, None)
        self.journal.dropped.add(branch.path)

    def step(self, number: int) -> StepRecord:
        if number not in self._steps:
            self._steps[number] = self.archive.step(number)
        return self._steps[number]

    def current_step(self, branch: BranchRecord) -> StepRecord:
        assert branch.step is not None
        return self.step(branch.step)

    def save_step(self, step: StepRecord) -> None:
        self._steps[step.number] = self.journal.steps[step.number] = step

    @cached_property
    def open_calls(self) -> dict[int, CallRecord]:
        return {call.number: call for call in self.archive.open_calls()} if self.thread.call_count else {}

    def call(self, number: int) -> CallRecord:
        return self.journal.calls.get(number) or self.open_calls.get(number) or self.archive.call(number)

    def save_call(self, call: CallRecord) -> None:
        self.journal.calls[call.number] = self.open_calls[call.number] = call
        if call.status != CallStatus.RUNNING:
            del self.open_calls[call.number]

    def is_due(self, branch: BranchRecord) -> bool:
        return branch.due_at is not None and branch.due_at <= self.now
