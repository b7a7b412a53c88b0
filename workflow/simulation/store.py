"""`Transcript`, all the records of one thread, and `MemoryStore`, which keeps one in memory for a simulation."""

import threading
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic_core import from_json

from workflow.definition.attachments import Holding
from workflow.definition.graph import Change, Graph
from workflow.definition.state import State
from workflow.definition.values import Budget
from workflow.machine import messages, patches
from workflow.machine.blobs import BlobReader, BlobWriter
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Answer, CallStatus, Kind, StepStatus
from workflow.machine.estimates import Estimate, Signals, assuming
from workflow.machine.files import NewFile
from workflow.machine.lifecycle import conclude
from workflow.machine.manifest import Manifest
from workflow.machine.outages import Outages
from workflow.machine.patches import Fold, PatchRef, StoredPatch, moves_of, unpack
from workflow.machine.state import (
    BranchRecord,
    BranchState,
    CallRecord,
    Changeset,
    DeliveryRecord,
    NewChild,
    SharedBudgets,
    StepRecord,
    ThreadRecord,
    ThreadState,
)
from workflow.machine.steps import Failed, Job
from workflow.machine.wording import sentence
from workflow.money import from_nanos
from workflow.runtime import failpoints
from workflow.runtime.cache import StateCache
from workflow.signing.canonical import compact
from workflow.signing.keys import Keyring, TrustedKey, keyed_hash

T = TypeVar("T")
_STEP = attrgetter("step")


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
    child_values: dict[UUID, dict[str, Any]] = field(default_factory=dict)  # the state in which each child completed
    files: dict[str, NewFile] = field(default_factory=dict)  # that a simulation stored, by SHA-256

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

    def patches(self) -> list[StoredPatch]:
        completed = (step for step in self.steps.values() if step.status == StepStatus.COMPLETED)
        written = [
            StoredPatch(step.place, step.number, self.blob(ref)) for step in completed if (ref := step.output_ref)
        ]
        moved = [
            StoredPatch(move.place, 0, self.blob(ref)) for move in moves_of(self.thread) if (ref := move.patch_ref)
        ]
        return [StoredPatch(patches.INPUTS, 0, self.blob(self.thread.input_ref)), *written, *moved]

    def values(self) -> dict[str, Any]:
        """The state, as JSON values."""
        values = Holding(Fold(patches.ROOT, self.patches()).values)
        values.held = [file.content for file in self.files.values()]
        return values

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

    outages: Outages | None = None  # a simulation shares no pause: a busy provider costs it an attempt

    def __init__(self, graph: Graph, thread: ThreadRecord) -> None:
        self.graph = graph
        self.now: datetime = thread.created_at
        self.transcript = Transcript(thread)
        self.branches: dict[str, BranchRecord] = {}
        self._working: dict[str, BranchRecord] | None = None  # the copies, kept for as long as changes commit
        self._blob_writer: BlobWriter | None = None  # likewise
        self._unloaded: set[tuple[str, str]] = set()
        self._keyed: dict[tuple[str, str], DeliveryRecord] = {}  # by wait and key
        self.kept: defaultdict[str, dict[int, DeliveryRecord]] = defaultdict(dict)  # by wait and seq, oldest first
        self.streamed: dict[int, bytes] = {}  # by call
        self.keeps_rounds_at: Collection[str] = ()
        self.takes_no_value_at: Collection[str] = ()
        self.outgoing: deque[NewChild | EventRecord] = deque()  # children to start, and messages to deliver
        self.child_states: dict[UUID, Callable[[], State]] = {}
        self.shared_budgets: SharedBudgets | None = None
        self.cache = StateCache()
        self.estimator = assuming({})
        self._keys = _temporary_keys()
        # Indexes, so that no read grows with the thread.
        self._completed: dict[str, PatchRef] = {}  # by place
        self._patches_by: defaultdict[str, list[PatchRef]] = defaultdict(list)  # by node, oldest first
        self._at: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # paths in order, by phase and node
        self._starts: defaultdict[int, list[EventRecord]] = defaultdict(list)  # by the seq of a request that they used
        self._lock = threading.RLock()  # a node may make calls from several threads

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        with self._lock:
            branches, self._working = self._working, None
            if not branches:
                branches = {path: _copied(branch) for path, branch in self.branches.items()}
                self._unloaded = set()
            state = ThreadState(
                self.graph, deepcopy(self.transcript.thread), branches, self, self.keys, unloaded=self._unloaded
            )
            state.keeps_rounds_at, state.takes_no_value_at = self.keeps_rounds_at, self.takes_no_value_at
            state.shared_budgets = self.shared_budgets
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

    def patches_by(self, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
        found: list[PatchRef] = []
        with self._lock:
            for written in (self._patches_by[node] for node in nodes):
                end = len(written) if up_to is None else bisect_right(written, up_to, key=_STEP)
                found += written[max(end - limit, 0) : end]
        return sorted(found, key=_STEP, reverse=True)[:limit]

    def patches_at(self, places: Collection[str]) -> list[PatchRef]:
        return [self._completed[place] for place in places if place in self._completed]

    def patches_under(self, place: str) -> list[PatchRef]:
        with self._lock:
            return [patch for patch in self._completed.values() if patch.place.startswith(f"{place}.")]

    def blobs(self, digests: Collection[str]) -> dict[str, bytes]:
        return {digest: self.blob(digest) for digest in digests}

    def blob(self, digest: str) -> bytes:
        return self.transcript.blob(digest)

    def salt_of(self, digest: str) -> bytes:
        return self.transcript.thread.id.bytes  # nothing in memory is erased, so any key will do

    def blobs_among(self, digests: Collection[str]) -> list[str]:
        return [digest for digest in digests if digest in self.transcript.blobs]

    def listing_of(self, sha256: str) -> str | None:
        file = self.transcript.files.get(sha256)
        return file.listing.digest if file else None

    def snapshot(self, field: str) -> bytes | None:
        return None

    def save_snapshot(self, field: str, body: bytes) -> None:
        """No other process reads this thread, so `cache` is enough."""

    def write_chunk(self, call: int, piece: int, body: bytes) -> None:
        self.streamed[call] = self.streamed.get(call, b"") + body if body else b""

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

    def events_at(self, seqs: Collection[int]) -> list[EventRecord]:
        return [self.transcript.events[seq - 1] for seq in sorted(seqs) if 0 < seq <= len(self.transcript.events)]

    def starts_with_approval(self, opened: int, *, after: int) -> list[EventRecord]:
        return self._starts[opened]

    def last_event(self, kind: str, *, before: int) -> EventRecord | None:
        events = self.transcript.events
        earlier = (events[index] for index in reversed(range(min(before - 1, len(events)))))
        return next((event for event in earlier if event.kind == kind), None)

    def last_completed(self, nodes: Collection[str], *, before: int) -> StepRecord | None:
        earlier = filter(None, map(self.transcript.steps.get, reversed(range(before))))
        return copy(
            next((step for step in earlier if step.status == StepStatus.COMPLETED and step.node in nodes), None)
        )

    def register(self, graph: Graph) -> None:
        """A simulation has the code of every flow that it calls."""

    def child_state(self, child: UUID, flow: Any) -> State:
        return self.child_states[child]()

    def estimate(self, flow: str, gate: str, signals: Signals) -> Estimate:
        return self.estimator(gate, signals)

    def keys(self) -> Keyring:
        return self._keys

    def trust(self, keys: Iterable[TrustedKey]) -> None:
        """For a simulation that goes on from a real record."""
        self._keys = Keyring(self._keys.private, keys)

    def keyed_hash(self, text: str) -> str:
        return keyed_hash(b"", text)  # nothing of a simulation is stored

    def step(self, number: int) -> StepRecord:
        return copy(self.transcript.steps[number])

    def given_up(self) -> list[StepRecord]:
        return [copy(step) for step in self.transcript.steps.values() if step.settled_as == Answer.GIVE_UP]

    def count_deferred(self) -> int:
        return sum(step.status == StepStatus.DEFERRED for step in self.transcript.steps.values())

    def call(self, number: int) -> CallRecord:
        return copy(self.transcript.calls[number])

    def open_calls(self) -> list[CallRecord]:
        return [copy(call) for call in self.transcript.calls.values() if call.status == CallStatus.RUNNING]

    def first_kept(self, wait: str) -> DeliveryRecord | None:
        return copy(next(iter(self.kept[wait].values()), None))

    def count_kept(self, wait: str) -> int:
        return len(self.kept[wait])

    def delivery(self, wait: str, key_digest: str) -> DeliveryRecord | None:
        return self._keyed.get((wait, key_digest))

    def branch(self, path: str) -> BranchRecord | None:
        return _copied(self.branches[path]) if path in self.branches else None

    def parked(
        self, phase: str, node: str, *, but: Collection[str], limit: int | None, due_by: datetime | None
    ) -> list[BranchRecord]:
        found = (self.branches[path] for path in self._at[phase, node] if path not in but)
        due = (each for each in found if due_by is None or (each.due_at and each.due_at <= due_by))
        return list(map(_copied, islice(due, limit)))

    def in_phase(self, *phases: str) -> list[BranchRecord]:
        paths = (path for (phase, _), paths in self._at.items() if phase in phases for path in paths)
        return [self.branches[path] for path in sorted(paths, key=patches.order)]

    def _write(self, state: ThreadState) -> None:
        changeset, transcript = state.changeset, self.transcript
        transcript.thread = state.thread
        for path in changeset.dropped | changeset.branches.keys():
            if old := self.branches.pop(path, None):
                paths = self._at[old.phase, old.node]
                del paths[bisect_left(paths, patches.order(path), key=patches.order)]
        for path, branch in changeset.branches.items():
            self.branches[path] = _copied(branch)
            insort(self._at[branch.phase, branch.node], path, key=patches.order)
        transcript.steps |= changeset.steps
        transcript.calls |= changeset.calls
        transcript.events += changeset.events
        transcript.blobs |= {blob.digest: blob.body for blob in changeset.blobs}
        transcript.files |= changeset.files
        self.outgoing += [
            *changeset.children,
            *(each for each in changeset.events if messages.recipient(each, state.thread)),
        ]
        self._index(changeset)

    def _index(self, changeset: Changeset) -> None:
        for delivery in changeset.deliveries.values():
            if delivery.key_digest:
                self._keyed[delivery.wait, delivery.key_digest] = delivery
            if delivery.step is None:
                self.kept[delivery.wait][delivery.seq] = delivery
            else:
                self.kept[delivery.wait].pop(delivery.seq, None)
        for step in changeset.steps.values():
            if step.status == StepStatus.COMPLETED and step.place not in self._completed:
                patch = self._completed[step.place] = PatchRef(
                    step.place, step.number, step.node, step.output_ref or ""
                )
                if patch.ref:
                    insort(self._patches_by[step.node], patch, key=_STEP)
        for event in changeset.events:
            for opened in event.data["approvals"] if event.kind == Kind.STEP_STARTED else ():
                self._starts[opened].append(event)


def _copied(branch: BranchRecord) -> BranchRecord:
    return msgspec.structs.replace(branch, state=msgspec.json.decode(compact(branch.state), type=BranchState))
