"""A `Store` and `Archive` in memory. Rules work on copies, so a change commits whole or not at all."""

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from workflow.definition.graph import Graph
from workflow.rules.jobs import Job
from workflow.rules.memory import Memory
from workflow.rules.patches import StoredPatch
from workflow.rules.records import BranchRecord, CallRecord, DeliveryRecord, EventRecord, StepRecord, ThreadRecord
from workflow.rules.run import Run
from workflow.rules.status import conclude
from workflow.rules.words import Answer, CallStatus
from workflow.running import faults
from workflow.signing.keys import Keyring
from workflow.simulation.transcript import Transcript

T = TypeVar("T")


@cache
def _throwaway_keys() -> Keyring:
    """No installation trusts this key, so nothing that it signs can unlock a real thread."""
    return Keyring(Ed25519PrivateKey.generate())


class MemoryStore:
    def __init__(self, graph: Graph, thread: ThreadRecord) -> None:
        self.graph = graph
        self.now: datetime = thread.created_at
        self.transcript = Transcript(thread)
        self.branches: dict[str, BranchRecord] = {}
        self._working: dict[str, BranchRecord] | None = None  # the copies, kept for as long as changes commit
        self._deliveries: dict[int, DeliveryRecord] = {}
        self._changing = threading.RLock()  # a node may make calls from several threads

    def change(self, rule: Callable[[Run], T]) -> T:
        with self._changing:
            branches, self._working = self._working, None
            branches = branches or {path: _copied(branch) for path, branch in self.branches.items()}
            run = Run(self.graph, deepcopy(self.transcript.thread), branches, self, self.keys)
            run.begin(self.now)
            outcome = rule(run)
            conclude(run)
            if not run.journal.is_empty:
                faults.reach(faults.Point.BEFORE_COMMIT, run)
                self._write(run)
                faults.reach(faults.Point.AFTER_COMMIT, run)
            self._working = run.branches
            return outcome

    def holding(self, job: Job) -> AbstractContextManager[None]:
        return nullcontext()

    def patches(self, place: str) -> list[StoredPatch]:
        with self._changing:
            return self.transcript.patches(seen_from=place)

    def blob(self, digest: str) -> bytes:
        return self.transcript.blob(digest)

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]:
        with self._changing:
            return [call for call in self.transcript.calls.values() if call.step in steps]

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]:
        return {number: self.transcript.steps[number].node for number in steps}

    def calls_at(self, place: str) -> list[CallRecord]:
        with self._changing:
            return self.calls_of({step.number for step in self.transcript.steps.values() if step.place == place})

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        return [event for event in self.transcript.events if event.kind in kinds]

    def keys(self) -> Keyring:
        return _throwaway_keys()

    def step(self, number: int) -> StepRecord:
        return copy(self.transcript.steps[number])

    def given_up(self) -> list[StepRecord]:
        return [copy(step) for step in self.transcript.steps.values() if step.settled_as == Answer.GIVE_UP]

    def call(self, number: int) -> CallRecord:
        return copy(self.transcript.calls[number])

    def open_calls(self) -> list[CallRecord]:
        return [copy(call) for call in self.transcript.calls.values() if call.status == CallStatus.RUNNING]

    def deliveries(self, wait: str) -> list[DeliveryRecord]:
        return [copy(delivery) for delivery in self._deliveries.values() if delivery.wait == wait]

    def _write(self, run: Run) -> None:
        journal, transcript = run.journal, self.transcript
        transcript.thread = run.thread
        for path in journal.dropped:
            self.branches.pop(path, None)
        self.branches |= {path: _copied(branch) for path, branch in journal.branches.items()}
        transcript.steps |= journal.steps
        transcript.calls |= journal.calls
        transcript.events += journal.events
        transcript.blobs |= {blob.digest: blob.body for blob in journal.blobs}
        self._deliveries |= journal.deliveries


def _copied(branch: BranchRecord) -> BranchRecord:
    return replace(branch, memory=Memory.model_validate_json(branch.memory.model_dump_json()))
