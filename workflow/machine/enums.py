"""Actors, and the values that records store, which are part of the stored format. Also the checks on comments."""

import getpass
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, Literal, Self, get_args

from workflow.errors import Refused

MAX_COMMENT_LENGTH = 10_000


@dataclass(frozen=True, slots=True)
class Actor:
    """Who caused an event. `id` is what rules compare; `name` is what they were called at the time."""

    id: str
    name: str = ""

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(f"user:{user.pk}", user.get_username())

    @classmethod
    def command(cls) -> Self:
        """Whoever runs this process, for a command given without an account."""
        return cls("command", getpass.getuser())

    @property
    def is_person(self) -> bool:
        return self.id.startswith("user:")

    def __str__(self) -> str:
        return self.name or self.id


WORKER = Actor("worker")
SWEEPER = Actor("sweeper")
POLICY = Actor("policy")
PROGRAM = Actor("program")


class Status(StrEnum):
    RUNNING = "running"
    REVIEW = "waiting_for_human_review"
    RECONCILIATION = "waiting_for_reconciliation"
    EVENT = "waiting_for_event"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)
LIVE = tuple(status for status in Status if status not in ENDED)


class Priority(IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2
    URGENT = 3  # of a branch, from a person's decision until its effect has run or it waits again

    @classmethod
    def named(cls, name: str) -> "Priority":
        if name not in PRIORITY_NAMES:
            raise Refused(f"There is no priority {name!r}. Use low, normal or high.")
        return cls[name.upper()]

    @property
    def label(self) -> str:
        return self.name.lower()


PriorityName = Literal["low", "normal", "high"]
PRIORITY_NAMES: tuple[PriorityName, ...] = get_args(PriorityName)


class Cause(StrEnum):
    """Why a thread has its status, as a code with no content. `Thread.reason` has the details."""

    WORKING = "working"
    BACKING_OFF = "backing_off"
    DEFERRED = "deferred"
    PAUSED = "paused"
    NO_DEFINITION = "no_definition"
    ENDING = "ending"
    GATE = "gate"
    WAIT = "wait"
    CHILD = "child"
    UNDOING = "undoing"
    UNKNOWN_OUTCOME = "unknown_outcome"
    END = "end"
    CANCEL = "cancel"
    LED_TO_CANCEL = "led_to_cancel"
    FAIL = "fail"
    ERROR = "error"
    ROUTE = "route"
    VISITS = "visits"
    BUDGET = "budget"
    STEPS = "steps"
    UNVERIFIED = "unverified"
    EXPIRED = "expired"
    GAVE_UP = "gave_up"


class Phase(StrEnum):
    READY = "ready"  # a worker may claim it from `due_at`, which is null while it waits for a limit
    QUEUED = "queued"  # ready, but its map has no free slot
    RUNNING = "running"  # `due_at` is the end of the lease
    REVIEW = "review"  # `due_at` is the request's expiry
    WAITING = "waiting"  # `due_at` is the wait's deadline
    RECONCILE = "reconcile"
    SPLIT = "split"  # waits for its children
    HALTED = "halted"  # held because its thread is ending
    FAILED = "failed"


class JobKind(StrEnum):
    """What a worker does with a branch that it claims."""

    ATTEMPT = "attempt"
    ROUTE = "route"  # choose the edge after a step that no worker finished
    PROBE = "probe"
    LIMIT_KEYS = "limit_keys"  # compute the keys of the node's limits


class Placement(StrEnum):
    """Which jobs a worker's process runs."""

    SHARED = "shared"  # those that are safe to repeat, many at once
    ISOLATED = "isolated"  # the others, one at a time
    ANY = "any"


class StepStatus(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    UNKNOWN = "unknown"
    DEFERRED = "deferred"  # it had to wait, and the next step is the same attempt again
    WITHDRAWN = "withdrawn"


class CallStatus(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    REUSED = "reused"
    FAILED = "failed"
    REJECTED = "rejected"  # it completed, and its node found the reply unusable
    LOST = "lost"


class Outcome(StrEnum):
    APPROVED = "approved"
    REJECTED = "rejected"
    CHANGES = "changes"
    EXPIRED = "expired"
    EDITED = "edited"


class Answer(StrEnum):
    """How an unknown outcome was settled."""

    HAPPENED = "happened"
    RUN_AGAIN = "run_again"
    GIVE_UP = "give_up"
    PROBE = "probe"


class Kind(StrEnum):
    """Kinds of event that the engine writes."""

    THREAD_STARTED = "thread.started"
    THREAD_STATUS = "thread.status"
    THREAD_CANCELLED = "thread.cancelled"
    THREAD_RETRIED = "thread.retried"
    THREAD_PATCHED = "thread.patched"
    THREAD_FORKED = "thread.forked"  # the second event of a fork
    FORK_STARTED = "fork.started"  # in its source
    THREAD_MOVED = "thread.moved"
    THREAD_UPGRADED = "thread.upgraded"
    THREAD_RESTORED = "thread.restored"
    THREAD_ERASED = "thread.erased"
    THREAD_EXPIRED = "thread.expired"
    BUDGET_RAISED = "budget.raised"
    MOVED = "moved"
    STEP_STARTED = "step.started"
    STEP_FINISHED = "step.finished"
    STEP_LATE = "step.late"
    CALL_FINISHED = "call.finished"
    GATE_OPENED = "gate.opened"
    GATE_VOTED = "gate.voted"
    GATE_DECIDED = "gate.decided"
    GATE_WITHDRAWN = "gate.withdrawn"
    EFFECT_UNKNOWN = "effect.unknown"
    EFFECT_PROBE_ASKED = "effect.probe_asked"
    EFFECT_PROBED = "effect.probed"
    EFFECT_SETTLED = "effect.settled"
    EFFECT_ALARM = "effect.alarm"
    EFFECT_ALARM_CLEARED = "effect.alarm_cleared"
    VALUE_SENT = "value.sent"
    CHILD_STARTED = "child.started"
    CHILD_ENDED = "child.ended"
    CHILD_CANCELLED = "child.cancelled"
    CHILD_RETRIED = "child.retried"  # with its parent
    CHILD_RESUMED = "child.resumed"  # it was retried by itself
    FLOW_PAUSED = "flow.paused"
    FLOW_RESUMED = "flow.resumed"


def checked_comment(text: str, *, needed_for: str | None = None, noun: str = "reason") -> str:
    """The text as it was given, or "" where it is blank."""
    if len(text) > MAX_COMMENT_LENGTH:
        raise Refused(f"A {noun} can have at most {MAX_COMMENT_LENGTH:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refused(f"The {noun} is not valid Unicode text.") from None
    if needed_for and not text.strip():
        raise Refused(f"{needed_for} needs a {noun}.")
    return text if text.strip() else ""


def one_line(text: str, limit: int = 500) -> str:
    """A one-line summary that both databases can store. The full text stays in its blob."""
    line = " ".join(text[: limit * 2].replace("\0", "\N{SYMBOL FOR NULL}").split())
    return (line if len(line) <= limit else line[: limit - 1] + "…").encode(errors="replace").decode()
