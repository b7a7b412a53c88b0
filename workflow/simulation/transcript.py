"""Every record of one thread, wherever it ran, and what can be read from them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json

from workflow.definition.values import Budget
from workflow.errors import Unverified
from workflow.money import from_nanos
from workflow.rules import places
from workflow.rules.jobs import Failed
from workflow.rules.manifest import Manifest
from workflow.rules.patches import Change, Fold, StoredPatch, unpack
from workflow.rules.records import CallRecord, EventRecord, StepRecord, ThreadRecord
from workflow.rules.words import Kind, StepStatus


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
    blobs: dict[str, bytes] = field(default_factory=dict)

    def blob(self, digest: str) -> bytes:
        if digest not in self.blobs:
            raise Unverified(f"blob {digest[:12]} is missing")
        return self.blobs[digest]

    def text(self, digest: str | None) -> str:
        return self.blob(digest).decode() if digest else ""

    def json(self, digest: str | None) -> Any:
        return from_json(self.blob(digest)) if digest else None

    def manifest(self, opened: int) -> Manifest:
        """Of the `gate.opened` event with this seq."""
        return Manifest.model_validate(self.events[opened - 1].data["manifest"])

    def changes(self, step: StepRecord) -> list[Change]:
        return unpack(self.blob(step.output_ref)) if step.output_ref and step.status == StepStatus.COMPLETED else []

    def error(self, step: StepRecord) -> str:
        """Its message, without the traceback."""
        return Failed.message_in(self.text(step.error_ref))

    def patches(self, *, seen_from: str = places.INPUTS) -> list[StoredPatch]:
        completed = [step for step in self.steps.values() if step.output_ref and step.status == StepStatus.COMPLETED]
        if len(slots := seen_from.split(".")) > 1:
            # Spares each item of a large map from folding all the others.
            split, own = f"{slots[0]}.", f"{slots[0]}.{slots[1]}."
            completed = [step for step in completed if step.place.startswith(own) or not step.place.startswith(split)]
        written = [
            StoredPatch(step.place, step.number, self.blob(ref)) for step in completed if (ref := step.output_ref)
        ]
        return [StoredPatch(places.INPUTS, 0, self.blob(self.thread.input_ref)), *written]

    def values(self) -> dict[str, Any]:
        """The state, as JSON values."""
        return Fold(places.ROOT, self.patches()).values

    def inputs(self) -> list[Change]:
        """The patch that the thread started from."""
        return unpack(self.blob(self.thread.input_ref))

    def starting_budget(self) -> Budget:
        return budget_of(self.events[0].data["budget"])

    def visits(self) -> dict[str, StepRecord]:
        """By place, the newest attempt of each visit, in the order in which the visits began."""
        return {step.place: step for step in self.steps.values()}

    def path(self) -> list[str]:
        """The nodes visited. Parallel branches stand in their declared order."""
        visits = self.visits()
        return [visits[place].node for place in sorted(visits, key=places.order)]

    def edges(self) -> list[Edge]:
        moves = (event.data for event in self.events if event.kind == Kind.MOVED)
        return [
            Edge(move["from"], move["label"], move["to"], self.text(move["because_ref"]), move["place"])
            for move in moves
        ]


def budget_of(ceilings: dict[str, Any]) -> Budget:
    """From its form in an event."""
    usd = None if ceilings["nanos"] is None else from_nanos(ceilings["nanos"])
    return Budget(usd=usd, tokens=ceilings["tokens"], tool_calls=ceilings["tool_calls"])
