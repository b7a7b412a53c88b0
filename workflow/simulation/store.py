"""`Transcript`, all the records of one thread, and `MemoryStore`, which keeps one in memory for a simulation."""

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic_core import from_json

from workflow.definition.graph import Change, Graph
from workflow.definition.values import Budget
from workflow.machine import patches
from workflow.machine.blobs import BlobReader, BlobWriter
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Answer, CallStatus, Kind, StepStatus
from workflow.machine.lifecycle import conclude
from workflow.machine.manifest import Manifest
from workflow.machine.patches import Fold, StoredPatch, unpack
from workflow.machine.state import (
    BranchRecord,
    BranchState,
    CallRecord,
    DeliveryRecord,
    StepRecord,
    ThreadRecord,
    ThreadState,
)
from workflow.machine.steps import Failed, Job
from workflow.machine.wording import sentence
from workflow.money import from_nanos
from workflow.runtime import failpoints
from workflow.signing.keys import Keyring

T = TypeVar("T")


class Edge(NamedTuple):
    source: str
    label: str
    target: str
    because: str
    place: str  # of the visit that it left


@dataclass
class Transcript:
    thread: ThreadRecord
    steps: dict[int, StepRecord] = field(default_factory=dict)  # by number, oldest first; the calls likewise
    calls: dict[int, CallRecord] = field(default_factory=dict)
    events: list[EventRecord] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)  # as stored, with their parts not joined

    def blob(self, digest: str) -> bytes:
        return self._reader.read(digest)

    @cached_property
    def _reader(self) -> BlobReader:
        return BlobReader(lambda _: self.blobs)

    def text(self, digest: str | None) -> str:
        return self.blob(digest).decode() if digest else ""

    def json(self, digest: str | None) -> Any:
        return from_json(self.blob(digest)) if digest else None

    def manifest(self, opened: int) -> Manifest:
        """The manifest of the `gate.opened` event with this seq."""
        return Manifest.model_validate(self.events[opened - 1].data["manifest"])

    def changes(self, step: StepRecord) -> list[Change]:
        return unpack(self.blob(step.output_ref)) if step.output_ref and step.status == StepStatus.COMPLETED else []

    def error(self, step: StepRecord) -> str:
        """The step's error message, without the traceback."""
        return Failed.message_in(self.text(step.error_ref))

    def patches(self, *, seen_from: str = patches.INPUTS) -> list[StoredPatch]:
        completed = [step for step in self.steps.values() if step.output_ref and step.status == StepStatus.COMPLETED]
        if len(slots := seen_from.split(".")) > 1:
            # Leave out other branches' patches, so that each item of a large map does not fold them all.
            split, own = f"{slots[0]}.", f"{slots[0]}.{slots[1]}."
            completed = [step for step in completed if step.place.startswith(own) or not step.place.startswith(split)]
        written = [
            StoredPatch(step.place, step.number, self.blob(ref)) for step in completed if (ref := step.output_ref)
        ]
        return [StoredPatch(patches.INPUTS, 0, self.blob(self.thread.input_ref)), *written]

    def values(self) -> dict[str, Any]:
        """The state, as JSON values."""
        return Fold(patches.ROOT, self.patches()).values

    def inputs(self) -> list[Change]:
        """The patch that the thread started from."""
        return unpack(self.blob(self.thread.input_ref))

    def starting_budget(self) -> Budget:
        return budget_of(self.events[0].data["budget"])

    def visits(self) -> dict[str, StepRecord]:
        """By place, the newest attempt of each visit, in the order in which the visits began."""
        return {step.place: step for step in self.steps.values()}

    def path(self) -> list[str]:
        """The nodes visited. Parallel branches are in their declared order."""
        visits = self.visits()
        return [visits[place].node for place in sorted(visits, key=patches.order)]

    def edges(self) -> list[Edge]:
        moves = (event.data for event in self.events if event.kind == Kind.MOVED)
        return [Edge(move["from"], move["label"], move["to"], self._because(move), move["place"]) for move in moves]

    def _because(self, move: dict[str, Any]) -> str:
        return sentence(move.get("because", ""), self.text(move["because_ref"]))


def budget_of(limits: dict[str, Any]) -> Budget:
    """A budget from its form in an event."""
    usd = None if limits["nanos"] is None else from_nanos(limits["nanos"])
    return Budget(usd=usd, tokens=limits["tokens"], tool_calls=limits["tool_calls"])


@cache
def _temporary_keys() -> Keyring:
    """No installation trusts this key, so nothing that it signs can unlock a real thread."""
    return Keyring(Ed25519PrivateKey.generate())


class MemoryStore:
    """A `Store` and a `RecordLoader`. Rules work on copies, so a change commits completely or not at all."""

    def __init__(self, graph: Graph, thread: ThreadRecord) -> None:
        self.graph = graph
        self.now: datetime = thread.created_at
        self.transcript = Transcript(thread)
        self.branches: dict[str, BranchRecord] = {}
        self._working: dict[str, BranchRecord] | None = None  # the copies, kept for as long as changes commit
        self._blob_writer: BlobWriter | None = None  # likewise
        self._deliveries: dict[int, DeliveryRecord] = {}
        self._lock = threading.RLock()  # a node may make calls from several threads

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        with self._lock:
            branches, self._working = self._working, None
            branches = branches or {path: _copied(branch) for path, branch in self.branches.items()}
            state = ThreadState(self.graph, deepcopy(self.transcript.thread), branches, self, self.keys)
            writer, self._blob_writer = self._blob_writer, None
            state.blob_writer = writer or state.blob_writer
            state.begin(self.now)
            outcome = rule(state)
            conclude(state)
            if not state.changeset.is_empty:
                failpoints.reach(failpoints.Point.BEFORE_COMMIT, state)
                self._write(state)
                failpoints.reach(failpoints.Point.AFTER_COMMIT, state)
            self._working, self._blob_writer = state.branches, state.blob_writer
            return outcome

    def holding(self, job: Job) -> AbstractContextManager[None]:
        return nullcontext()

    def patches(self, place: str) -> list[StoredPatch]:
        with self._lock:
            return self.transcript.patches(seen_from=place)

    def blob(self, digest: str) -> bytes:
        return self.transcript.blob(digest)

    def salt_of(self, digest: str) -> bytes:
        return self.transcript.thread.id.bytes  # nothing in memory is erased, so any key will do

    def blobs_among(self, digests: Collection[str]) -> list[str]:
        return [digest for digest in digests if digest in self.transcript.blobs]

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]:
        with self._lock:
            return [call for call in self.transcript.calls.values() if call.step in steps]

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]:
        return {number: self.transcript.steps[number].node for number in steps}

    def calls_at(self, place: str) -> list[CallRecord]:
        with self._lock:
            return self.calls_of({step.number for step in self.transcript.steps.values() if step.place == place})

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        return [event for event in self.transcript.events if event.kind in kinds]

    def keys(self) -> Keyring:
        return _temporary_keys()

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

    def _write(self, state: ThreadState) -> None:
        changeset, transcript = state.changeset, self.transcript
        transcript.thread = state.thread
        for path in changeset.dropped:
            self.branches.pop(path, None)
        self.branches |= {path: _copied(branch) for path, branch in changeset.branches.items()}
        transcript.steps |= changeset.steps
        transcript.calls |= changeset.calls
        transcript.events += changeset.events
        transcript.blobs |= {blob.digest: blob.body for blob in changeset.blobs}
        self._deliveries |= changeset.deliveries


def _copied(branch: BranchRecord) -> BranchRecord:
    return replace(branch, state=BranchState.model_validate_json(branch.state.model_dump_json()))
