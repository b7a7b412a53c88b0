"""What a thread's events add up to."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from audit.kinds import AuditKind
from audit.verifier.gates import Gates
from audit.verifier.history import History
from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.rules.records import EventRecord
from workflow.rules.spending import TOOL
from workflow.rules.status import outcome_after
from workflow.rules.words import ENDED, Kind, Status
from workflow.signing.envelopes import Statement
from workflow.signing.keys import Trusted

Data = dict[str, Any]


@dataclass
class Ledger:
    """The newest word of the events on each thing that a row or a report shows."""

    started: EventRecord
    budget: Data
    status_since: datetime
    status: str = Status.RUNNING
    cause: str = ""
    summary_ref: str | None = None  # why it ended, and its facts
    outcome: str | None = None
    restored: bool = False
    hold: EventRecord | None = None
    erasure: EventRecord | None = None
    started_steps: dict[int, Data] = field(default_factory=dict)
    steps: dict[int, Data] = field(default_factory=dict)
    calls: dict[int, Data] = field(default_factory=dict)
    deliveries: dict[int, Data] = field(default_factory=dict)
    about_effects: list[EventRecord] = field(default_factory=list)

    def follow(self, event: EventRecord) -> None:
        data = event.data
        self.outcome = outcome_after(self.outcome, event)
        match event.kind:
            case Kind.STEP_STARTED | Kind.STEP_FINISHED:
                (self.started_steps if event.kind == Kind.STEP_STARTED else self.steps)[data["number"]] = data
            case Kind.CALL_FINISHED:
                self.calls[data["number"]] = data
            case kind if kind == Kind.STEP_LATE or kind.startswith("effect."):
                self.about_effects.append(event)
            case Kind.VALUE_SENT:
                self.deliveries[event.seq] = data
            case Kind.THREAD_STATUS:
                self.status, self.cause, self.status_since = data["status"], data["cause"], event.at
                self.summary_ref = data.get("summary_ref")
            case Kind.BUDGET_RAISED:
                self.budget = data["budget"]
            case Kind.THREAD_RESTORED:
                self.restored = True
            case AuditKind.HOLD_PLACED | AuditKind.HOLD_RELEASED:
                self.hold = event if event.kind == AuditKind.HOLD_PLACED else None
            case Kind.THREAD_ERASED:
                self.erasure = event

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def spend(self, step: int | None = None) -> dict[str, int]:
        """The sum of the finished calls, of one step or of all. One that was reused counts for nothing."""
        calls = [call for call in self.calls.values() if step in (None, call["step"]) and "reused_from" not in call]
        return {
            **{
                name: sum(call.get(name, 0) for call in calls)
                for name in ("cost_nanos", "input_tokens", "output_tokens")
            },
            "unpriced_calls": sum("cost_nanos" not in call for call in calls),
            "tool_calls": sum(call["kind"] == TOOL for call in calls),
        }


class ThreadHistory(History):
    ledger: Ledger  # from the first event on

    def __init__(self, chain: UUID, trusted: Trusted, graph: Graph) -> None:
        super().__init__(chain, trusted)
        self.gates = Gates(graph)

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        if (event.seq == 1) != (event.kind == Kind.THREAD_STARTED):
            raise Unverified("a thread starts once, with its first event")
        if event.seq == 1:
            if event.data["fingerprint"] != self.gates.graph.fingerprint:
                raise Unverified("the flow's stored graph is not the one that the thread started with")
            self.ledger = Ledger(event, event.data["budget"], event.at)
        if event.kind == Kind.THREAD_ERASED and (self.ledger.hold or not self.ledger.has_ended):
            raise Unverified("the thread was live or on hold")
        self.ledger.follow(event)
        self.gates.follow(event, statement)
