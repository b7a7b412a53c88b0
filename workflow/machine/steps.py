"""Jobs, their results, and the step records that store them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from itertools import compress
from operator import attrgetter
from typing import Any
from uuid import UUID

from msgspec import Struct

from workflow.config import config
from workflow.definition.graph import NEXT, Change, Graph, NodeKind, NodeSpec
from workflow.definition.stored_json import plain
from workflow.definition.values import Budget, Choice
from workflow.machine.enums import Actor, Answer, Kind, Placement, StepStatus
from workflow.machine.estimates import Estimate
from workflow.machine.manifest import Origin, RiskFigures
from workflow.machine.outages import Outages
from workflow.machine.patches import INPUTS, ROOT, Fold, Move
from workflow.machine.reasons import Code, Explanation, code_of, read, with_numbers
from workflow.machine.state import BranchRecord, BranchState, CallRecord, Need, StepRecord, ThreadRecord, ThreadState
from workflow.signing.canonical import timestamp

SHARED_SUFFIX = ":shared"  # ends the name of a worker in a shared process
_NO_EXPLANATION = Explanation()


@dataclass(frozen=True)
class Worker:
    """`name` is unique to one drive, which runs one job at a time."""

    name: str
    sources: Mapping[str, str]  # node to the digest of its source
    queues: frozenset[str] | None = None  # whose nodes it may run; None means all
    outages: Outages | None = None
    placement: Placement = Placement.ANY
    fingerprint: str = ""  # of the code that it runs

    def takes(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues


class Job(Struct, frozen=True, kw_only=True):
    thread_id: UUID
    input_ref: str
    task: str
    node: NodeSpec
    path: str
    place: str
    step: int | None
    worker: str
    state: BranchState
    remaining: Budget
    has_permits: bool = False  # taken with its claim
    moves: Sequence[Move] = ()

    @property
    def holder(self) -> str:
        return holder_name(self.worker, self.place, self.task, self.step)


def holder_name(worker: str, place: str, task: str, step: int | None) -> str:
    """The name under which a job holds permits."""
    return f"{worker}/{place}/{task}/{step}"


class Exit(Struct, frozen=True):
    """Which edge leaves a node, where that depends on the state."""

    label: str = NEXT
    because: Explanation = _NO_EXPLANATION
    items: int = 0  # for a map
    error: Explanation | None = None


class CodedChoice(Choice):
    """The answer of one of the engine's own routes. Its `because` is a stored reason, not text."""


class Done(Struct, frozen=True):
    patch: bytes | None
    exit: Exit
    written: frozenset[str] = frozenset()
    facts: Mapping[str, Any] = {}
    lost_change: str = ""  # what an effect changed in place and left out of its patch
    added_facts: tuple[Change, ...] = ()

    def report_facts(self, thread: ThreadRecord) -> None:
        thread.facts |= self.facts
        if self.added_facts:
            fold = Fold(ROOT)
            fold.values = dict(thread.facts)
            fold.apply([each._replace(value=plain(each.value)) for each in self.added_facts], INPUTS, 0)
            thread.facts = fold.values


class Fault(Enum):
    ERROR = auto()
    FATAL = auto()
    BUDGET = auto()
    NOT_PERFORMED = auto()
    POSTPONED = auto()  # not performed, and the node asked to run again after `retry_after`
    DEFERRED = auto()  # it has to wait, and spends no attempt
    UNVERIFIED = auto()  # the node's body was never entered
    TIMEOUT = auto()
    CRASH = auto()


@dataclass(frozen=True)
class Failed:
    fault: Fault
    reason: str  # a stored reason
    message: str = ""
    traceback: str = ""
    retry_after: float = 0
    bad_call: int | None = None
    before_effect: bool = False  # whatever the fault, this attempt certainly had no effect
    needs: tuple[Need, ...] = ()  # of the call that it was deferred at
    waits_for: tuple[str, ...] = ()  # the paused endpoints that deferred it
    is_spared: bool = False  # it does not count against the node's attempts

    @property
    def is_declined(self) -> bool:
        """Whether the node said that it must not be tried again. The reason holds that, so a replay knows it too."""
        return code_of(self.reason) == Code.DECLINED

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.message, self.traceback]))

    @staticmethod
    def message_in(text: str) -> str:
        """The message that a stored `text` began with, exactly."""
        return f"\n\n{text}".partition("\n\nTraceback (most recent call last):")[0].removeprefix("\n\n")

    @property
    def explanation(self) -> Explanation:
        return Explanation(self.reason, self.message)


@dataclass(frozen=True)
class Shown:
    field: str
    value: bytes | None
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class GateInput:
    """What a gate's request will show."""

    subject: Shown
    evidence: tuple[Shown, ...]
    quorum: int
    risk: RiskFigures | None
    estimate: Estimate | None  # at a gate that learns its risk
    against_policy: bool
    facts: Mapping[str, Any]
    role: str
    title: str
    descriptions: Mapping[str, str]  # of the effects that it unlocks


@dataclass(frozen=True)
class Until:
    deadline: datetime | None


@dataclass(frozen=True)
class ChildInput:
    """What a call node starts its child from."""

    graph: Graph
    inputs: bytes
    budget: Budget
    facts: Mapping[str, Any]


@dataclass(frozen=True)
class NoTrace:
    """A probe found no sign of its effect."""


@dataclass(frozen=True)
class LimitKeys:
    keys: dict[str, str]  # by limit, a keyed hash


Result = Done | Failed | GateInput | Until | ChildInput | NoTrace | LimitKeys


# Events omit falsy fields, except these, where 0 is meaningful.
_ZERO_IS_KEPT = {StepRecord: ["item"], CallRecord: ["reserved_nanos", "cost_nanos"]}
_NAMES = {cls: [name for name in cls.__struct_fields__ if name != "thread_id"] for cls in _ZERO_IS_KEPT}
_VALUES_OF = {cls: attrgetter(*names) for cls, names in _NAMES.items()}


def audited(record: StepRecord | CallRecord) -> dict[str, Any]:
    """A record as its event stores it, without its empty fields."""
    kind = type(record)
    values = _VALUES_OF[kind](record)
    data = dict(compress(zip(_NAMES[kind], values, strict=True), values))
    for name in _ZERO_IS_KEPT[kind]:
        if getattr(record, name) == 0:
            data[name] = 0
    data["started_at"] = timestamp(record.started_at)
    if record.finished_at:
        data["finished_at"] = timestamp(record.finished_at)
    return data


def open_step(state: ThreadState, branch: BranchRecord, worker: Worker) -> StepRecord:
    node, visit = state.node(branch), branch.state.visit
    trigger = _trigger(state, branch)
    visit.attempts += 1
    visit.first_tried = visit.first_tried or state.now
    state.thread.step_count += 1
    step = StepRecord(
        thread_id=state.thread.id,
        number=state.thread.step_count,
        node=node.name,
        kind=node.kind,
        place=branch.place,
        visit=visit.number,
        item=next(reversed(branch.state.items.values()), None),
        attempt=visit.attempts,
        status=StepStatus.RUNNING,
        reason="",
        trigger=trigger,
        policy=_policy(node),
        source_digest=worker.sources.get(node.name, ""),
        worker=worker.name,
        started_at=state.now,
    )
    branch.step = step.number
    state.save_step(step)
    return step


def close_step(state: ThreadState, step: StepRecord, status: StepStatus, reason: str, *, by: Actor) -> None:
    step.status, step.reason, step.finished_at = status, reason, step.finished_at or state.now
    restate_step(state, step, by=by)


def restate_step(state: ThreadState, step: StepRecord, *, by: Actor) -> None:
    """Save a finished step with a new `step.finished` event. The row always equals its newest such event."""
    state.save_step(step)
    state.changeset.append(Kind.STEP_FINISHED, by, audited(step))


def _trigger(state: ThreadState, branch: BranchRecord) -> str:
    if branch.step is None:
        return ""
    previous, visit = state.step(branch.step), branch.state.visit
    if previous.status == StepStatus.DEFERRED:
        return Code.AFTER_DEFERRAL(previous.number)
    if previous.settled_as == Answer.RUN_AGAIN:
        return Code.RUN_AGAIN()
    if visit.attempts_before_retry == visit.attempts:
        return Code.THREAD_RETRIED()
    return Code.AFTER_ATTEMPT(previous.attempt, read(previous.reason))


def _policy(node: NodeSpec) -> str:
    limits, settings = node.limits, config()
    if node.kind == NodeKind.NON_IDEMPOTENT:
        return with_numbers(Code.ONCE, limits.timeout_seconds)
    retries = limits.attempts, settings.backoff_seconds, settings.max_backoff_seconds, limits.timeout_seconds
    if node.kind == NodeKind.IDEMPOTENT:
        return with_numbers(Code.RETRY_WITH_KEY, *retries, limits.key_ttl_seconds)
    return with_numbers(Code.RETRY, *retries)
