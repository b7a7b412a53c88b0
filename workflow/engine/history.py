"""A thread's past, read back: its state at any place."""

from typing import Any
from uuid import UUID

from workflow.definition.stored_json import plain
from workflow.engine import content
from workflow.engine.tables import query, table
from workflow.models import Step, Thread
from workflow.rules import places
from workflow.rules.patches import Fold, StoredPatch, fold_before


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
    """As plain JSON, with what its unfinished branches have written so far. Empty once erased."""
    return _plain({} if thread.erased_at else Fold(places.ROOT, stored_patches(thread.id, thread.input_ref)).values)


def state_before(thread: Thread, place: str) -> dict[str, Any]:
    """The exact state that the visit at `place` was given."""
    return _plain({} if thread.erased_at else fold_before(place, stored_patches(thread.id, thread.input_ref)).values)


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(value) for name, value in state.items()}
