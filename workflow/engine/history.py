"""A thread's past, read back: its state at any place, and the edges that it took."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from workflow.engine import content
from workflow.engine.tables import query, table
from workflow.models import Event, Step, Thread
from workflow.rules import places
from workflow.rules.patches import Fold, StoredPatch, fold_before
from workflow.rules.words import Kind


@dataclass(frozen=True)
class Move:
    seq: int
    at: datetime
    actor: str
    actor_name: str
    source: str
    target: str
    label: str
    place: str  # of the visit that it left; it was chosen from the state after that visit
    step: int | None  # that visit's last step, whose calls are behind it
    because: str | None  # None where there is no reason, or it was erased


def stored_patches(thread_id: UUID, input_ref: str, *, seen_from: str = places.INPUTS) -> list[StoredPatch]:
    sql = f"SELECT place, number, output_ref FROM {table(Step).name} WHERE thread_id = %s AND status = 'completed'"
    if len(slots := seen_from.split(".")) > 1:
        # Spares each item of a large map from reading all the others.
        split, own_branch = f"{slots[0]}.%", f"{slots[0]}.{slots[1]}.%"
        steps = query(f"{sql} AND (place NOT LIKE %s OR place LIKE %s)", thread_id, split, own_branch)
    else:
        steps = query(sql, thread_id)
    refs = [(places.INPUTS, 0, input_ref), *(step for step in steps if step[2])]
    bodies = content.read_all(thread_id, (ref for _, _, ref in refs))
    return [StoredPatch(place, step, bodies[ref]) for place, step, ref in refs]


def state_of(thread: Thread) -> dict[str, Any]:
    """As JSON values, with what its unfinished branches have written so far. Empty once erased."""
    return {} if thread.erased_at else Fold(places.ROOT, stored_patches(thread.id, thread.input_ref)).values


def state_before(thread: Thread, place: str) -> dict[str, Any]:
    """The exact state that the visit at `place` was given."""
    return {} if thread.erased_at else fold_before(place, stored_patches(thread.id, thread.input_ref)).values


def moves_of(thread: Thread, *, after: int = 0, limit: int | None = None) -> list[Move]:
    events = list(Event.objects.filter(chain=thread.id, kind=Kind.MOVED, seq__gt=after).order_by("seq")[:limit])
    reasons = content.read_many(thread.id, (event.data["because_ref"] for event in events))
    return [
        Move(
            seq=event.seq,
            at=event.at,
            actor=event.actor,
            actor_name=event.actor_name,
            source=event.data["from"],
            target=event.data["to"],
            label=event.data["label"],
            place=event.data["place"],
            step=event.data["step"],
            because=reasons[ref].decode() if (ref := event.data["because_ref"]) in reasons else None,
        )
        for event in events
    ]
