"""The values that records store. They are part of the stored format."""

from enum import StrEnum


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


class Cause(StrEnum):
    """Why a thread has its status, free of content. `Thread.reason` says the same in full."""

    WORKING = "working"
    BACKING_OFF = "backing_off"
    PAUSED = "paused"
    NO_DEFINITION = "no_definition"
    ENDING = "ending"
    GATE = "gate"
    WAIT = "wait"
    UNKNOWN_OUTCOME = "unknown_outcome"
    END = "end"
    CANCEL = "cancel"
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
    READY = "ready"  # a worker may claim it from `due_at`
    QUEUED = "queued"  # ready, but its map has no free place
    RUNNING = "running"  # `due_at` is the end of the lease
    REVIEW = "review"  # `due_at` is the request's expiry
    WAITING = "waiting"  # `due_at` is the wait's deadline
    RECONCILE = "reconcile"
    SPLIT = "split"  # waits for its children
    HALTED = "halted"  # held because its thread is ending
    FAILED = "failed"


class Task(StrEnum):
    """What a worker does with a branch that it claims."""

    ATTEMPT = "attempt"
    ROUTE = "route"  # choose the edge after a step that no worker finished
    PROBE = "probe"


class StepStatus(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    UNKNOWN = "unknown"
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
    FLOW_PAUSED = "flow.paused"
    FLOW_RESUMED = "flow.resumed"
