"""Whether each edit changed only what its gate allows. This needs the content."""

from collections.abc import Callable

from pydantic_core import from_json

from audit.verifier.gates import Opening
from audit.verifier.naming import within
from audit.verifier.threads import ThreadHistory
from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.rules.edits import changed_outside
from workflow.rules.patches import unpack
from workflow.rules.words import Outcome

Read = Callable[[str], bytes]


def check_edits(history: ThreadHistory, read: Read) -> None:
    """Call it once the blobs have been checked against their digests."""
    graph = history.gates.graph
    for opening in history.gates.openings.values():
        is_limited = opening.outcome == Outcome.EDITED and graph.editable_paths(opening.manifest.gate)
        if is_limited and opening.manifest.subject.ref not in history.erased:
            event, _ = opening.answers[-1]
            with within(f"event {event.seq} ({event.kind})"):
                _check_edit(graph, opening, read)


def _check_edit(graph: Graph, opening: Opening, read: Read) -> None:
    gate, subject = opening.manifest.gate, opening.manifest.subject
    _, statement = opening.answers[-1]
    assert statement and subject.ref
    changes = unpack(read(statement["patch_ref"]))
    if [change.field for change in changes] != [subject.field]:
        raise Unverified(f"its edit does not write `{subject.field}` alone")
    outside = changed_outside(graph.editable_paths(gate), from_json(read(subject.ref)), changes[0].value)
    if graph.is_tool_gate(gate) and ("tool",) in outside:
        raise Unverified(f"its edit changed the name of the tool at {gate}")
    # An edit that signed no `quorums` was made when the id of a tool call could be changed.
    if outside and (graph.gate(gate).editable_paths or "quorums" in statement):
        raise Unverified(f"its edit changed a member that {gate} does not let people edit")
