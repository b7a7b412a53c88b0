"""What the engine remembers about a branch, out of its nodes' reach."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from workflow.rules.words import Cause, Outcome


class Vote(BaseModel):
    actor: str
    name: str
    seq: int  # of the event that holds its signed statement


class OpenRequest(BaseModel):
    seq: int  # of the event that holds the manifest
    digest: str
    quorum: int
    against_policy: bool
    passkey: bool = False  # also where only an edit at another gate asks for one
    barred: dict[str, str]  # actor id to why they may not approve
    votes: list[Vote] = Field(default_factory=list)
    given_up: tuple[int, ...] = ()  # as in its manifest


class Verdict(BaseModel):
    """How a gate was last decided."""

    outcome: Outcome
    opened: int
    votes: list[Vote]
    comment_ref: str | None = None
    given_up: tuple[int, ...] = ()  # as in the request's manifest
    used: dict[str, str] = Field(default_factory=dict)  # effect to the place of the one visit that this unlocked


class Setback(BaseModel):
    """What sent a branch down a fallback."""

    node: str
    place: str
    reason_ref: str


class Edit(BaseModel):
    """The rules of a request that was closed by an edit. Later requests on that subject keep to them."""

    gate: str
    place: str
    quorums: dict[str, int]  # by gate: its own, and those of the partners whose approvals it lapsed
    passkey: bool
    independent: bool
    against_policy: bool
    expires_at: datetime | None  # None once the gate has been answered in another way, or has expired
    is_away: bool = True  # the subject has not come back to the gate, nor been approved in its place


class Counters(BaseModel):
    """The part of a branch's memory that its children inherit and its join merges."""

    visits: dict[str, int] = Field(default_factory=dict)
    rounds: dict[str, int] = Field(default_factory=dict)  # visits since a person last decided
    decisions: int = 0
    verdicts: dict[str, Verdict] = Field(default_factory=dict)
    editors: dict[str, list[str]] = Field(default_factory=dict)  # subject field to the actors who edited it
    edits: dict[str, dict[int, Edit]] = Field(default_factory=dict)  # by subject field and the request's seq

    def person_decided(self) -> None:
        self.decisions += 1
        self.rounds = {}

    def edits_of(self, subject: str) -> list[Edit]:
        return list(self.edits.get(subject, {}).values())

    def forget_edits(self, subject: str) -> None:
        """A node has written the subject anew."""
        self.editors.pop(subject, None)
        self.edits.pop(subject, None)

    def gather_edits(self, branch: "Counters") -> None:
        for subject, editors in branch.editors.items():
            self.editors[subject] = sorted({*editors, *self.editors.get(subject, ())})
        for subject, edits in branch.edits.items():
            for seq, edit in edits.items():
                known = self.edits.setdefault(subject, {}).setdefault(seq, edit)
                known.is_away &= edit.is_away
                known.expires_at = edit.expires_at and known.expires_at


class Split(BaseModel):
    total: int
    started: int = 0
    joined: int = 0
    ended: int = 0  # of those joined, the ones that reached END instead
    gathered: Counters


class Visit(BaseModel):
    number: int = 0
    attempts: int = 0
    forgiven: int = 0  # attempts made before a person last retried
    first_tried: datetime | None = None
    in_doubt: bool = False  # some attempt may have had its effect
    silent: list[int] = Field(default_factory=list)  # steps taken away from workers that have not been heard from
    succeeded_late: bool = False
    held: int | None = None  # seq of the event that put it up for reconciliation
    cleared: bool = False  # an admin let it run, after a restore
    lost_routes: int = 0
    setback: Setback | None = None
    rechecking_for: str | None = None
    request: OpenRequest | None = None
    split: Split | None = None
    stopped_by: Cause | None = None


class Memory(BaseModel):
    format: Literal[1]
    counters: Counters = Field(default_factory=Counters)
    visit: Visit = Field(default_factory=Visit)
    items: dict[str, int] = Field(default_factory=dict)  # field mapped over to this branch's index, innermost last
