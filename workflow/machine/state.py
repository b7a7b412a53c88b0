"""A thread in memory: its records, the state of its branches, and the changeset that one commit writes.

Each `...Record` has the fields of the model of the same name, which documents them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any, Literal, NamedTuple, Protocol
from uuid import UUID

import msgspec
from msgspec import Struct

from workflow.caching import cached_property
from workflow.definition.attachments import content_of, digests_in, with_files
from workflow.definition.graph import DEFAULT_QUEUE, Graph, NodeSpec
from workflow.definition.values import Budget
from workflow.machine import patches
from workflow.machine.blobs import MIN_MESSAGE_BYTES, MIN_VALUE_BYTES, BlobRecord, BlobWriter, Listed, StoredBlobs
from workflow.machine.chain import ChainWriter, EventRecord
from workflow.machine.enums import Actor, CallStatus, Cause, JobKind, Outcome, Phase, Placement, Priority, Status
from workflow.machine.files import NewFile, referring_to
from workflow.machine.patches import PatchRef
from workflow.signing.keys import Keyring

# A map can have a thousand items in these phases. They are loaded only when a rule asks for them.
PARKED = (Phase.QUEUED, Phase.REVIEW, Phase.WAITING)
MAX_LOADED_BRANCHES = MAX_LOADED_STEPS = 16


class DayTotal(NamedTuple):
    """What all threads of a flow with a daily budget, and those that they called, spent on one day."""

    flow: str
    day: str  # in UTC, as 2026-01-31
    spent_nanos: int = 0
    reserved_nanos: int = 0


class DayLimit(NamedTuple):
    """A condition on a commit: the day's stored total, spent and reserved, is at most `max_used_nanos`."""

    day: str
    max_used_nanos: int


class DayLedger(Protocol):
    @property
    def callers(self) -> Mapping[str, int | None]:
        """The flows of the threads above this one, each with its daily budget."""

    def read(self, flow: str, day: str, *, lock: bool = False) -> DayTotal: ...


class Use(NamedTuple):
    """An amount of each thing that a budget limits."""

    nanos: int = 0
    tokens: int = 0
    tool_calls: int = 0

    @classmethod
    def of(cls, spend: "Spend") -> "Use":
        return cls(spend.cost_nanos, spend.input_tokens + spend.output_tokens, spend.tool_calls)

    def plus(self, *others: "Use") -> "Use":
        return Use(*map(sum, zip(self, *others, strict=True)))


class SharedBudget(NamedTuple):
    """The budget of a thread or of one above it, and what the other threads under that budget have used."""

    limits: tuple[int | None, ...]  # in the order of `Use`
    spent: Use
    reserved: Use = Use()


class SharedBudgets(Protocol):
    def read(self, *, lock: bool) -> list[SharedBudget]:
        """With `lock`, no other thread reserves from them until this one has committed."""


class Need(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One permit of a limit. A limit with both `rate` and `at_once` has one for each."""

    name: str
    key: str = ""  # a keyed hash
    size: int  # how many such permits there are
    seconds: float = 0  # for a rate, its `per`


class Ticket(NamedTuple):
    """Who asks for permits. Asking again under the same `name` replaces the earlier request."""

    name: str
    holder: str  # the job that will hold them
    branch: "BranchRecord"
    since: datetime


class Limiter(Protocol):
    def take(self, ticket: Ticket, needs: Sequence[Need], *, spare: Sequence[Need]) -> str | None:
        """Take all, or put the ticket in line and return the name of a full limit. `spare` is for the job's calls."""

    def leave(self, ticket_name: str) -> None:
        """Take the ticket out of every line."""

    def release(self, holder: str, ticket_name: str | None) -> list[tuple[UUID, str]]:
        """Returns the thread and path of each branch that was offered a permit."""


class Write(NamedTuple):
    """A statement that another app adds to a commit."""

    sql: str
    params: Any


class Handover(NamedTuple):
    """Says that a thread's due branches need the other kind of process."""

    thread_id: UUID
    to: Placement
    priority: int = Priority.NORMAL
    path: str = patches.ROOT  # of the first
    branches: int = 1


class Vote(Struct, kw_only=True, omit_defaults=True):
    actor: str
    name: str
    seq: int  # of the event that holds its signed statement


class OpenRequest(Struct, kw_only=True, omit_defaults=True):
    seq: int  # of the event that holds the manifest
    digest: str
    quorum: int
    against_policy: bool
    passkey: bool = False  # also where only an edit at another gate asks for one
    barred: dict[str, str]  # actor id to the stored reason why they may not approve
    votes: list[Vote] = []
    given_up: tuple[int, ...] = ()  # as in its manifest
    role: str | None = None  # only where its gate computes it


class GateResult(Struct, kw_only=True, omit_defaults=True):
    """How a gate was last decided."""

    outcome: Outcome
    opened: int
    votes: list[Vote]
    comment_ref: str | None = None
    given_up: tuple[int, ...] = ()  # as in the request's manifest
    used: dict[str, str] = {}  # effect to the place of the one visit that this unlocked
    items: dict[str, Any] | None = None  # as signed, where the approval rejected or edited some items


class FallbackCause(Struct, kw_only=True, omit_defaults=True):
    """What sent a branch down a fallback."""

    node: str
    place: str
    reason: str = ""  # format 1 has none: its blob holds the whole sentence
    reason_ref: str | None = None  # the error's message, or the admin's comment


class Edit(Struct, kw_only=True, omit_defaults=True):
    """The rules of a request that was closed by an edit. They also apply to later requests on that subject."""

    gate: str
    place: str
    quorums: dict[str, int]  # by gate: its own, and those of the partners whose approvals it cancelled
    passkey: bool
    independent: bool
    against_policy: bool
    expires_at: datetime | None  # None once the gate has been answered in another way, or has expired
    is_away: bool = True  # the subject has not come back to the gate, nor been approved in its place
    unedited_ref: str | None = None  # JSON of the values before it, once a move or a fork has put those out of reach
    rejected_items: tuple[int, ...] = ()  # positions in the subject of the edited request


class Counters(Struct, kw_only=True, omit_defaults=True):
    """The part of a branch's state that its children inherit and its join merges."""

    visits: dict[str, int] = {}
    rounds: dict[str, int] = {}  # visits since a person last decided, or a wait took a value
    decisions: int = 0  # how often `rounds` has been restarted
    gate_results: dict[str, GateResult] = {}
    editors: dict[str, list[str]] = {}  # subject field to the actors who edited it
    edits: dict[str, dict[int, Edit]] = {}  # by subject field and the request's seq
    starters: tuple[str, ...] = ()  # who started a fork's sources, or changed a value of a child's parent
    patchers: tuple[str, ...] = ()  # who has ever edited or patched a field, which a child may be given

    def copy(self) -> "Counters":
        return msgspec.json.decode(msgspec.json.encode(self), type=Counters)

    def person_decided(self) -> None:
        self.restart_rounds()

    def restart_rounds(self) -> None:
        self.decisions += 1
        self.rounds = {}

    def edits_of(self, subject: str) -> list[Edit]:
        return list(self.edits.get(subject, {}).values())

    def all_edits(self) -> dict[int, Edit]:
        return {seq: edit for of_subject in self.edits.values() for seq, edit in of_subject.items()}

    def forget_edits(self, subject: str) -> None:
        """Call when a node has replaced the subject."""
        self.editors.pop(subject, None)
        self.edits.pop(subject, None)

    def add_patchers(self, actors: Iterable[str]) -> None:
        self.patchers = tuple(sorted({*self.patchers, *actors}))

    def add_editors(self, subject: str, actors: Iterable[str]) -> None:
        """An empty list of editors still stops automatic approval."""
        self.editors[subject] = sorted({*actors, *self.editors.get(subject, ())})

    def note_edit(self, subject: str, opened: int, edit: Edit, editors: Collection[str]) -> None:
        self.edits.setdefault(subject, {})[opened] = edit
        self.add_editors(subject, editors)
        self.add_patchers(editors)

    def gather_edits(self, branch: "Counters", *, per_item: bool) -> None:
        self.add_patchers(branch.patchers)
        if per_item:
            return
        for subject, editors in branch.editors.items():
            self.add_editors(subject, editors)
        for subject, edits in branch.edits.items():
            for seq, edit in edits.items():
                known = self.edits.setdefault(subject, {}).setdefault(seq, edit)
                known.is_away &= edit.is_away
                known.expires_at = edit.expires_at and known.expires_at


class Split(Struct, kw_only=True, omit_defaults=True):
    total: int
    started: int = 0
    joined: int = 0
    ended: int = 0  # of those joined, the ones that reached END instead
    gathered: Counters


class Child(Struct, kw_only=True, omit_defaults=True):
    """The thread that a visit to a call node started, as it last reported."""

    id: UUID
    flow: str
    seq: int = 0  # of its event that said how it ended
    status: str = ""  # empty while it is live
    cause: str = ""
    reason_ref: str | None = None  # why it failed
    undoable: bool = False  # it completed, with something to undo
    is_closing: bool = False  # it has been asked to stop, and to undo its effects

    @property
    def can_be_retried(self) -> bool:
        return self.status == Status.FAILED and self.cause != Cause.FAIL


class Undoing(Struct, kw_only=True, omit_defaults=True):
    """The visit that is being undone: an effect with its `step`, or a call with the seq of its `child.ended`."""

    node: str
    place: str
    step: int | None = None
    child_ended: int | None = None


class Visit(Struct, kw_only=True, omit_defaults=True):
    number: int = 0
    attempts: int = 0
    attempts_before_retry: int = 0
    postponements: int = 0  # of the attempts since then, those that raised `NotPerformed` with `retry_in`
    deferrals: int = 0  # steps that were deferred; `attempts` does not count them
    deferred: str = ""  # the stored reason why a ready branch waits
    waits_for: tuple[str, ...] = ()  # paused endpoints, any one of which would let it go on
    refused_seconds: float = 0  # how long it has been told to wait after its own calls were refused
    limit_keys: dict[str, str] = {}  # by limit, a keyed hash
    needs_of_call: tuple[Need, ...] = ()  # of the call that its last step was deferred at
    in_line_since: datetime | None = None
    first_tried: datetime | None = None
    in_doubt: bool = False  # some attempt may have had its effect
    orphaned_steps: list[int] = []  # their lease was revoked, and no worker has reported
    succeeded_late: bool = False
    held: int | None = None  # seq of the event that sent it to reconciliation
    cleared: bool = False  # an admin let it run, after a restore
    cleared_of: tuple[str, ...] = ()  # the stored reasons about relatives, despite which an admin let it run
    lost_routes: int = 0
    isolated: bool = False  # a job of it crashed or timed out, so later ones share no process
    shared_crashes: int = 0  # attempts that do not count, since a neighbour may have caused the crash
    fallback_cause: FallbackCause | None = None
    rechecking_for: str | None = None
    request: OpenRequest | None = None
    split: Split | None = None
    stopped_by: Cause | None = None
    child: Child | None = None
    children_closed: bool = False  # of the root branch's split
    undoes: Undoing | None = None

    def renew_attempts(self) -> None:
        self.attempts_before_retry = self.attempts
        self.postponements = self.shared_crashes = self.refused_seconds = 0


class BranchState(Struct, kw_only=True, omit_defaults=True):
    """What the engine stores about a branch. Nodes cannot read it."""

    format: Literal[2]
    counters: Counters = msgspec.field(default_factory=Counters)
    visit: Visit = msgspec.field(default_factory=Visit)
    items: dict[str, int] = {}  # field mapped over to this branch's index, innermost last

    @staticmethod
    def read(stored: dict[str, Any]) -> "BranchState":
        return msgspec.convert(stored, BranchState, str_keys=True)

    def all_counters(self) -> list[Counters]:
        """Its own and, during a split, those that its finished branches are merged into."""
        return [self.counters, self.visit.split.gathered] if self.visit.split else [self.counters]


class Spend(Struct, kw_only=True):
    cost_nanos: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0


class ThreadRecord(Spend, kw_only=True):
    id: UUID
    definition_id: str
    flow: str
    version: int
    key_digest: str | None = None
    key_rank: int = 0
    input_digests: list[str] | None = None
    bulk: bool = False
    parent_id: UUID | None = None
    depth: int = 0
    priority: int = Priority.NORMAL
    started_by: str
    started_by_name: str = ""
    input_ref: str = ""
    moves: list[dict[str, Any]] | None = None
    status: str = Status.RUNNING
    cause: str = ""
    reason: str = ""
    outcome: str | None = None
    ending: str = ""
    ending_cause: str = ""
    ending_reason: str = ""
    current_nodes: list[str] = []
    facts: dict[str, Any] = {}
    budget_nanos: int | None = None
    budget_tokens: int | None = None
    budget_tool_calls: int | None = None
    restored: bool = False
    family: UUID | None = None
    step_count: int = 0
    call_count: int = 0
    seq: int = 0
    head: str = ""
    revision: int = 0
    created_at: datetime
    status_since: datetime
    updated_at: datetime
    finished_at: datetime | None = None
    erased_at: datetime | None = None

    @classmethod
    def new(cls, id: UUID, graph: Graph, by: Actor, now: datetime, **others: Any) -> "ThreadRecord":
        return cls(
            id=id,
            definition_id=graph.fingerprint,
            flow=graph.name,
            version=graph.version,
            started_by=by.id,
            started_by_name=by.name,
            created_at=now,
            status_since=now,
            updated_at=now,
            **others,
        )

    @property
    def is_abandoned(self) -> bool:
        """Whether it was cancelled or reached FAIL. No retry is possible then, so its effects are undone."""
        return self.ending == Status.CANCELLED or self.ending_cause == Cause.FAIL

    @property
    def limits(self) -> tuple[int | None, ...]:
        return self.budget_nanos, self.budget_tokens, self.budget_tool_calls


class NewChild(NamedTuple):
    thread: ThreadRecord
    graph: Graph
    inputs: bytes
    budget: Budget
    link: dict[str, Any]  # to its parent's `child.started` event
    restored: bool
    starters: tuple[str, ...]  # those in its parent's counters, and its parent's editors and patchers


class BranchRecord(Struct, kw_only=True):
    thread_id: UUID
    path: str
    place: str
    node: str
    phase: str = Phase.QUEUED
    task: str = JobKind.ATTEMPT
    step: int | None = None
    worker: str = ""
    due_at: datetime | None = None
    queue: str = DEFAULT_QUEUE
    priority: int = Priority.NORMAL
    state: BranchState

    @property
    def is_parked(self) -> bool:
        """Whether it is a child of the root branch that waits for a slot, a person, a value or a time."""
        return self.phase in PARKED and self.path.count(".") == 1


class StepRecord(Spend, kw_only=True):
    thread_id: UUID
    number: int
    node: str
    kind: str
    place: str
    visit: int
    item: int | None
    attempt: int
    status: str
    reason: str
    trigger: str
    policy: str
    source_digest: str
    worker: str
    taken_away: bool = False
    settled_as: str = ""
    output_ref: str | None = None
    error_ref: str | None = None
    prompt_version: str | None = None
    model: str | None = None
    tool_name: str | None = None
    tool_version: str | None = None
    started_at: datetime
    finished_at: datetime | None = None


class CallRecord(Struct, kw_only=True):
    thread_id: UUID
    number: int
    step: int
    kind: str
    name: str
    version: str
    source_digest: str = ""
    model: str = ""
    answered_by: str = ""
    stand_in: bool = False
    settings: dict[str, Any] = {}
    price: dict[str, Any] | None = None
    status: str
    reason: str = ""
    occurrence: int = 1
    reused_from: int | None = None
    request_ref: str
    reply_ref: str | None = None
    error_ref: str | None = None
    finish_reason: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    usage: dict[str, int] = {}
    reserved_nanos: int | None = 0
    reserved_tokens: int = 0
    cost_nanos: int | None = 0
    estimated: bool = False
    budget_day: str = ""
    started_at: datetime
    finished_at: datetime | None = None


class DeliveryRecord(Struct, kw_only=True):
    thread_id: UUID
    seq: int
    wait: str
    key_digest: str | None
    value_digests: list[str] | None = None
    patch_ref: str
    step: int | None = None


class RecordLoader(StoredBlobs, Protocol):
    """The thread's stored records, for the few rules that need more than its branches."""

    def step(self, number: int) -> StepRecord: ...
    def given_up(self) -> list[StepRecord]: ...
    def count_deferred(self) -> int: ...
    def call(self, number: int) -> CallRecord: ...
    def open_calls(self) -> list[CallRecord]: ...
    def first_kept(self, wait: str) -> DeliveryRecord | None: ...
    def count_kept(self, wait: str) -> int: ...
    def delivery(self, wait: str, key_digest: str) -> DeliveryRecord | None: ...
    def events_at(self, seqs: Collection[int]) -> list[EventRecord]: ...
    def branch(self, path: str) -> BranchRecord | None: ...
    def events(self, kinds: Collection[str]) -> list[EventRecord]: ...
    def last_event(self, kind: str, *, before: int) -> EventRecord | None: ...
    def last_completed(self, nodes: Collection[str], *, before: int) -> StepRecord | None: ...
    def patches_at(self, places: Collection[str]) -> list[PatchRef]: ...
    def blob(self, digest: str) -> bytes: ...
    def listing_of(self, sha256: str) -> str | None: ...

    def parked(
        self, phase: str, node: str, *, but: Collection[str], limit: int | None, due_by: datetime | None
    ) -> list[BranchRecord]:
        """The first parked branches with this phase and node, in their declared order, without the paths in `but`."""


class Changeset(ChainWriter, kw_only=True):
    """Everything that one commit writes."""

    tip: ThreadRecord
    writer: BlobWriter
    loader: RecordLoader
    has_messages: bool
    files: dict[str, NewFile] = {}  # by SHA-256
    contents: dict[str, bytes] = {}  # of its patches and evidence, by digest
    branches: dict[str, BranchRecord] = {}
    dropped: set[str] = set()
    steps: dict[int, StepRecord] = {}
    calls: dict[int, CallRecord] = {}
    deliveries: dict[int, DeliveryRecord] = {}
    children: list[NewChild] = []
    day_charges: list[DayTotal] = []
    day_limit: DayLimit | None = None
    lacks_limiter: bool = False  # the rule needed one, so a database must not commit this
    writes: list[Write] = []

    @property
    def is_empty(self) -> bool:
        return not (self.events or self.branches or self.dropped or self.steps or self.calls or self.deliveries)

    def put_blob(self, content: bytes | str) -> str:
        """Bytes are JSON, whose long strings are stored once in the thread."""
        if isinstance(content, str):
            return super().put_blob(content)
        min_bytes = MIN_MESSAGE_BYTES if self.has_messages else MIN_VALUE_BYTES
        digest = self._put(self.writer.of_json(content, self.tip.input_ref, min_bytes=min_bytes), with_files(content))
        self.contents[digest] = content
        return digest

    def put_input(self, patch: bytes) -> str:
        return self._put(self.writer.of_input(patch), with_files(patch))

    def put_request(self, request: bytes | Listed) -> str:
        if isinstance(request, Listed):
            return self._put(self.writer.of_list(request, self.tip.input_ref), *request.items)
        return self._put(self.writer.of_json(request, self.tip.input_ref, min_bytes=MIN_MESSAGE_BYTES), request)

    def put_reply(self, reply: bytes) -> str:
        return self._put(self.writer.of_reply(reply, self.tip.input_ref), reply)

    def _put(self, blobs: list[BlobRecord], *contents: bytes) -> str:
        if files := dict.fromkeys(chain.from_iterable(map(digests_in, contents))):
            blobs[-1] = referring_to([*map(self._put_file, files)], blobs[-1])
        self.blobs += blobs
        return blobs[-1].digest

    def _put_file(self, sha256: str) -> str:
        if sha256 not in self.files:
            if stored := self.loader.listing_of(sha256):
                return stored
            self.files[sha256] = NewFile.of(self.tip.id, content_of(sha256))
        return self.files[sha256].listing.digest


@dataclass
class ThreadState:
    graph: Graph
    thread: ThreadRecord
    branches: dict[str, BranchRecord]  # those that are loaded: at least all that are not parked
    loader: RecordLoader
    keys: Callable[[], Keyring]
    paused: bool = False
    lacks_definition: bool = False
    stored_layout: tuple[str | None, str | None] = (None, None)  # its definition's `layouts` and `defaults`, as read
    stored_input: BlobRecord | None = None  # unchecked, and only if it was read with the thread
    # The seldom changed columns of the thread's row as last committed, so that a commit can leave them out.
    stored_summary: list[Any] | None = None
    days: DayLedger | None = None  # without one, no daily budget applies
    limiter: Limiter | None = None  # only while the thread is locked
    shared_budgets: SharedBudgets | None = None  # only for a thread that has a parent or calls flows
    unloaded: set[tuple[str, str]] = field(default_factory=set)  # phases and nodes with more parked branches
    keeps_rounds_at: Collection[str] = ()  # for a replay: the places of waits that took their value under version 0.1
    takes_no_value_at: Collection[str] = ()  # for a replay, whose clock is fixed: those that met their deadline
    changeset: Changeset = field(init=False)
    now: datetime = field(init=False)  # of the changeset
    handover: Handover | None = field(default=None, init=False)  # from a claim in this changeset
    stored_attempts: dict[str, int | None] = field(default_factory=dict, init=False)  # path to step, as last committed
    _steps: dict[int, StepRecord] = field(default_factory=dict, init=False)

    def begin(self, now: datetime) -> None:
        has_messages = self.thread.call_count > 0 or "transcript" in self.graph.fields
        self.changeset = Changeset(
            tip=self.thread, now=now, writer=self.blob_writer, loader=self.loader, has_messages=has_messages
        )
        self.now, self.handover = now, None
        if len(self.branches) > MAX_LOADED_BRANCHES:
            for branch in [branch for branch in self.branches.values() if branch.is_parked]:
                self.unloaded.add((branch.phase, branch.node))
                del self.branches[branch.path]
        if len(self._steps) > MAX_LOADED_STEPS:
            current = {branch.step for branch in self.branches.values()}
            self._steps = {number: step for number, step in self._steps.items() if number in current}

    @cached_property
    def blob_writer(self) -> BlobWriter:
        return BlobWriter(self.thread.id, self.loader)

    def node(self, branch: BranchRecord) -> NodeSpec:
        return self.graph.nodes[branch.node]

    def parent(self, branch: BranchRecord) -> BranchRecord | None:
        return self.branches[patches.parent_path(branch.path)] if branch.path else None

    @property
    def is_mapping(self) -> bool:
        """Whether the root branch's children are the items of a map."""
        root = self.branches.get(patches.ROOT)
        split = self.node(root).split if root and root.phase == Phase.SPLIT else None
        return split is not None and split.over is not None

    def branch(self, path: str) -> BranchRecord | None:
        is_unknown = self.unloaded and path not in self.branches and path not in self.changeset.dropped
        if is_unknown and (stored := self.loader.branch(path)):
            self.branches[path] = stored
        return self.branches.get(path)

    def all_branches(self) -> list[BranchRecord]:
        self.load(*PARKED)
        return list(self.branches.values())

    def in_phase(self, *phases: Phase) -> list[BranchRecord]:
        if self.unloaded:
            self.load(*phases)
        return self.loaded(*phases)

    def one_or_more_at_each_node(self, *phases: Phase) -> list[BranchRecord]:
        """Enough of the branches in these phases to tell at which nodes there are any."""
        if self.unloaded:
            for phase, node in self.unloaded - {(branch.phase, branch.node) for branch in self.branches.values()}:
                if phase in phases:
                    self.load(phase, node=node, limit=1)
        return self.loaded(*phases)

    def load(self, *phases: str, node: str | None = None, limit: int | None = None, only_due: bool = False) -> None:
        """Load parked branches. With `limit`, that many more at each node, in their declared order."""
        for group in [(phase, at) for phase, at in self.unloaded if phase in phases and node in (None, at)]:
            known, due_by = {*self.branches, *self.changeset.dropped}, self.now if only_due else None
            found = self.loader.parked(*group, but=known, limit=limit, due_by=due_by)
            self.branches |= {branch.path: branch for branch in found}
            if not only_due and (limit is None or len(found) < limit):
                self.unloaded.remove(group)

    def loaded(self, *phases: Phase) -> list[BranchRecord]:
        if len(self.branches) == 1:  # as in nearly every step, which asks many times
            [only] = self.branches.values()
            return [only] if only.phase in phases else []
        found = [branch for branch in self.branches.values() if branch.phase in phases]
        return sorted(found, key=lambda branch: patches.order(branch.path))

    def set_phase(self, branch: BranchRecord, phase: Phase, due_at: datetime | None = None) -> None:
        branch.phase, branch.due_at, branch.worker = phase, due_at, ""
        if branch.state.visit.deferred:
            branch.state.visit.deferred = ""
        if phase == Phase.READY:
            branch.queue = self.node(branch).limits.queue
        elif phase in (Phase.REVIEW, Phase.WAITING):
            self.end_urgency(branch)
        self.save_branch(branch)

    def end_urgency(self, branch: BranchRecord) -> None:
        """It does not go back to low priority, so what a person has unblocked never waits behind a batch."""
        if branch.priority == Priority.URGENT:
            branch.priority = max(self.thread.priority, Priority.NORMAL)

    def save_branch(self, branch: BranchRecord) -> None:
        self.branches[branch.path] = self.changeset.branches[branch.path] = branch

    def drop(self, branch: BranchRecord) -> None:
        del self.branches[branch.path]
        self.changeset.branches.pop(branch.path, None)
        self.changeset.dropped.add(branch.path)

    def step(self, number: int) -> StepRecord:
        if number not in self._steps:
            self._steps[number] = self.loader.step(number)
        return self._steps[number]

    def current_step(self, branch: BranchRecord) -> StepRecord:
        assert branch.step is not None
        return self.step(branch.step)

    def save_step(self, step: StepRecord) -> None:
        self._steps[step.number] = self.changeset.steps[step.number] = step

    @cached_property
    def open_calls(self) -> dict[int, CallRecord]:
        stored = self.loader.open_calls() if self.thread.call_count else ()
        return {call.number: call for call in stored}

    def call(self, number: int) -> CallRecord:
        return self.changeset.calls.get(number) or self.open_calls.get(number) or self.loader.call(number)

    def save_call(self, call: CallRecord) -> None:
        self.changeset.calls[call.number] = self.open_calls[call.number] = call
        if call.status != CallStatus.RUNNING:
            del self.open_calls[call.number]

    def is_due(self, branch: BranchRecord) -> bool:
        return branch.due_at is not None and branch.due_at <= self.now
