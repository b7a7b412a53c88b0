"""The exact state that a step's node was handed."""

from typing import Any

from workflow.engine import content, history
from workflow.models import Event, Step, Thread
from workflow.rules.manifest import Manifest
from workflow.rules.words import Kind


def input_of(thread: Thread, step: Step) -> tuple[dict[str, Any], str]:
    """The values, and a note on which they are. Raises `Unverified`."""
    graph = thread.definition.graph
    node = graph.nodes[step.node]
    state = history.state_before(thread, step.place)
    if not node.approval and node.reads is None:
        return state, "The whole state before this visit"
    visible = {*(node.reads or ()), *(graph.inputs if node.approval else ())}
    values = {name: value for name, value in state.items() if name in visible}
    if not node.approval:
        return values, "Just the fields that it reads"
    for manifest in _approved_for(thread, step):
        for exhibit in (*manifest.evidence, manifest.subject):
            if exhibit.ref:
                values[exhibit.field] = content.read_json(thread.id, exhibit.ref)
            else:
                values.pop(exhibit.field, None)
    return values, "The inputs, and the subject and evidence as they were approved"


def _approved_for(thread: Thread, step: Step) -> list[Manifest]:
    events = Event.objects.filter(chain=thread.id).order_by("seq")
    begun = events.filter(kind=Kind.STEP_STARTED, at=step.started_at)
    seqs = [seq for event in begun if event.data["number"] == step.number for seq in event.data["approvals"]]
    opened = events.filter(kind=Kind.GATE_OPENED, seq__in=seqs)
    return [Manifest.model_validate(event.data["manifest"]) for event in opened]
