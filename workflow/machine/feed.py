"""What a caller who follows a thread is told: its streamed text, and the main events of its chain."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self, cast

from workflow.errors import Refused
from workflow.machine.chain import EventRecord
from workflow.machine.enums import CallStatus, Kind, StepStatus
from workflow.signing.canonical import timestamp

EventKind = Literal[
    "text",
    "reset",
    "thread.started",
    "thread.status",
    "step.finished",
    "gate.opened",
    "gate.decided",
    "value.sent",
]
SHOWN = (
    Kind.THREAD_STARTED,
    Kind.THREAD_STATUS,
    Kind.STEP_FINISHED,
    Kind.GATE_OPENED,
    Kind.GATE_DECIDED,
    Kind.VALUE_SENT,
)
_CURSOR = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})")


@dataclass(frozen=True, kw_only=True)
class ThreadEvent:
    """One item of `vidima.events`. Members that do not apply to its kind are None, or empty."""

    kind: EventKind
    cursor: str  # pass it as `after`, to go on from here
    at: datetime
    node: str | None = None
    step: int | None = None
    call: int | None = None  # texts with the same number are one reply, and a reset voids them
    status: str | None = None  # of the thread or the step, or a gate's outcome
    text: str = ""
    draft: bool = False  # a gate may come after the node that wrote this text

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "at": timestamp(self.at)}


class Cursor(NamedTuple):
    """How much of a thread a caller has seen."""

    seq: int = 0  # events of the chain
    chunk: int = 0  # chunks of text
    resets: int = 0  # of those that the next event of the chain causes

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        if not (isinstance(text, str) and (match := _CURSOR.fullmatch(text))):
            raise Refused("That is not the cursor of an event.")
        return cls(*map(int, match.groups()))

    def __str__(self) -> str:
        return f"{self.seq}.{self.chunk}.{self.resets}"


def shown(event: EventRecord, cursor: Cursor) -> ThreadEvent:
    """An event whose kind is in `SHOWN`."""
    data = event.data["manifest"] if event.kind == Kind.GATE_OPENED else event.data
    return ThreadEvent(
        kind=cast(EventKind, event.kind),
        cursor=str(cursor),
        at=event.at,
        node=data.get("node") or data.get("gate") or data.get("wait"),
        step=data.get("number") or data.get("step"),
        status=data.get("status") or data.get("outcome"),
    )


class Voiding(NamedTuple):
    """The streamed text that an event makes void: that of one call, or of all calls of a step."""

    step: int
    call: int | None = None

    def covers(self, step: int, call: int) -> bool:
        return self.step == step and self.call in (None, call)


def voiding_by(event: EventRecord) -> Voiding | None:
    """It is read from the chain, so that the text of a worker that was killed is voided too."""
    if event.kind == Kind.STEP_FINISHED and event.data["status"] != StepStatus.COMPLETED:
        return Voiding(event.data["number"])
    if event.kind == Kind.CALL_FINISHED and event.data["status"] not in (CallStatus.COMPLETED, CallStatus.REUSED):
        return Voiding(event.data["step"], event.data["number"])
    return None
