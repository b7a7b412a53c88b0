"""What a worker is handed by a claim, and what it hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any
from uuid import UUID

from workflow.definition.graph import NEXT, NodeSpec
from workflow.definition.values import Budget
from workflow.rules.manifest import Origin, RiskFigures
from workflow.rules.memory import Memory


@dataclass(frozen=True)
class Worker:
    """`name` is unique to one drive, which runs one job at a time."""

    name: str
    sources: Mapping[str, str]  # node to the digest of its source


@dataclass(frozen=True, kw_only=True)
class Job:
    thread_id: UUID
    input_ref: str
    task: str
    node: NodeSpec
    path: str
    place: str
    step: int | None
    worker: str
    memory: Memory
    remaining: Budget


@dataclass(frozen=True)
class Exit:
    """The way out of a node, as far as it depends on the state."""

    label: str = NEXT
    because: str = ""
    items: int = 0  # for a map
    error: str | None = None


@dataclass(frozen=True)
class Done:
    patch: bytes | None
    exit: Exit
    written: frozenset[str] = frozenset()
    facts: Mapping[str, Any] = field(default_factory=dict)
    lost_change: str = ""  # what an effect changed in place and left out of its patch


class Fault(Enum):
    ERROR = auto()
    FATAL = auto()
    BUDGET = auto()
    NOT_PERFORMED = auto()
    UNVERIFIED = auto()  # the node's body was never entered
    TIMEOUT = auto()
    CRASH = auto()


@dataclass(frozen=True)
class Failed:
    fault: Fault
    reason: str  # free of content
    message: str = ""
    traceback: str = ""
    retry_after: float = 0
    bad_call: int | None = None
    before_effect: bool = False  # whatever the fault, this attempt certainly had no effect

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.message, self.traceback]))

    @staticmethod
    def message_in(text: str) -> str:
        """The message that a stored `text` began with, exactly."""
        return f"\n\n{text}".partition("\n\nTraceback (most recent call last):")[0].removeprefix("\n\n")

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}" if self.message else self.reason


@dataclass(frozen=True)
class Shown:
    field: str
    value: bytes | None
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Terms:
    """What a gate is to open on."""

    subject: Shown
    evidence: tuple[Shown, ...]
    quorum: int
    risk: RiskFigures | None
    against_policy: bool
    facts: Mapping[str, Any]


@dataclass(frozen=True)
class Until:
    deadline: datetime | None


@dataclass(frozen=True)
class NoTrace:
    """A probe found no sign of its effect."""


Result = Done | Failed | Terms | Until | NoTrace
