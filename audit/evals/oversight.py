"""Which effects a thread reached with no person's decision behind them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from audit.evals.shapes import policies_in
from workflow.definition.graph import EFFECTS
from workflow.rules import places
from workflow.rules.actors import Actor
from workflow.rules.patches import Verb
from workflow.rules.words import Kind, Outcome
from workflow.simulation.transcript import Transcript


class Unreviewed(NamedTuple):
    node: str
    objection: str | None  # of a policy that did not allow it


def unreviewed_effects(transcript: Transcript) -> Iterator[Unreviewed]:
    visits = transcript.visits()
    decided = _decided_by_people(transcript)
    in_order = [visits[place] for place in sorted(visits, key=places.order)]
    written = {step.place: transcript.changes(step) for step in in_order}
    for effect in (step for step in in_order if step.kind in EFFECTS):
        is_reviewed = False
        refusals: dict[str, list[dict[str, Any]]] = {}  # by field
        for step in (step for step in in_order if places.precedes(step.place, effect.place)):
            if step.place in decided:
                is_reviewed = decided[step.place] in (Outcome.APPROVED, Outcome.REJECTED)
            for verb, field, value in written[step.place]:
                found = [policy for policy in policies_in(value) if not policy["allowed"]]
                refusals[field] = [*refusals.get(field, ()), *found] if verb == Verb.APPEND else found
                is_reviewed &= not found
        if not is_reviewed:
            yield Unreviewed(effect.node, next((found[0]["reason"] for found in refusals.values() if found), None))


def _decided_by_people(transcript: Transcript) -> dict[str, str]:
    decisions = (event for event in transcript.events if event.kind == Kind.GATE_DECIDED)
    return {
        transcript.manifest(event.data["opened"]).place: event.data["outcome"]
        for event in decisions
        if Actor(event.actor).is_person
    }
