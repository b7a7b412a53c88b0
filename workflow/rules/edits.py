"""What an edit may change, and the rules of its request that later requests keep."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from workflow.definition.graph import Graph, Path
from workflow.definition.stored_json import Json, labelled
from workflow.errors import Refused
from workflow.rules import approvals
from workflow.rules.manifest import Manifest
from workflow.rules.memory import Counters, Edit
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.words import Kind, Outcome

_ABSENT: Any = object()


def subject_of(run: Run, opened: int) -> Json:
    """The stored subject of the request that the event with seq `opened` made."""
    event = next(event for event in run.archive.events([Kind.GATE_OPENED]) if event.seq == opened)
    ref = Manifest.model_validate(event.data["manifest"]).subject.ref
    assert ref is not None
    return from_json(run.archive.blob(ref))


def check_members(run: Run, gate: str, opened: int, edited: Json) -> None:
    paths = run.graph.editable_paths(gate)
    if paths and (outside := changed_outside(paths, subject_of(run, opened), edited)):
        changed = ".".join(outside[0]) or run.graph.gate(gate).subject
        allowed = ", ".join(f"`{'.'.join(path)}`" for path in paths)
        raise Refused(f"This edit would change `{changed}`, and {gate} takes edits only to {allowed}.")


def changed_outside(paths: Sequence[Path], before: Json, after: Json) -> list[Path]:
    """The members of two stored values that differ and lie under none of `paths`."""
    return list(_differences(paths, labelled(before), labelled(after), ()))


def _differences(paths: Sequence[Path], before: Json, after: Json, at: Path) -> Iterator[Path]:
    if () in paths:
        return
    if type(before) is not type(after):  # to Python, 1 equals both 1.0 and True
        yield at
    elif isinstance(before, dict | list):
        old, new = _members(before), _members(after)
        has_fixed_keys = isinstance(before, list) or any(path[0] == "*" for path in paths)
        if has_fixed_keys and old.keys() != new.keys():
            yield at
            return
        for key in old | new:
            inner = [path[1:] for path in paths if path[0] in (key, "*")]
            yield from _differences(inner, old.get(key, _ABSENT), new.get(key, _ABSENT), (*at, key))
    elif repr(before) != repr(after):  # and 0.0 equals -0.0
        yield at


def _members(value: dict[str, Json] | list[Json]) -> dict[str, Json]:
    return value if isinstance(value, dict) else {str(index): item for index, item in enumerate(value)}


def rules_of(run: Run, branch: BranchRecord, lapsed: Sequence[str]) -> Edit:
    """Of the branch's open request, which is being edited. `lapsed` are the partners that had approved."""
    request, gate, counters = branch.memory.visit.request, run.graph.gate(branch.node), branch.memory.counters
    assert request is not None
    return Edit(
        gate=branch.node,
        place=branch.place,
        quorums={name: len(counters.verdicts[name].votes) for name in lapsed} | {branch.node: request.quorum},
        passkey=gate.passkey or request.passkey,
        independent=gate.independent or bool(request.barred),
        against_policy=request.against_policy,
        expires_at=branch.due_at,
    )


def stands_in(graph: Graph, gate: str, *, edited: str) -> bool:
    """Whether a gate that an edited subject is led to must keep the rules of the gate where it was edited.

    A partner need not, since the edited gate is still to come. Nor need the gate that an expiry leads to, since the
    flow lets that one decide the unedited subject by its own rules.
    """
    exempt = {*approvals.partners(graph, edited), graph.nodes[edited].edges.get(Outcome.EXPIRED)}
    return graph.gate(gate).subject == graph.gate(edited).subject and gate not in exempt


def binding(graph: Graph, counters: Counters, gate: str) -> list[Edit]:
    """The edited requests whose rules a new request at `gate` keeps."""
    return [
        edit
        for edit in counters.edits_of(graph.gate(gate).subject)
        if edit.gate == gate or (edit.is_away and stands_in(graph, gate, edited=edit.gate))
    ]


def least_quorum(graph: Graph, counters: Counters, gate: str) -> int:
    own = (edit.quorums.get(gate, 1) for edit in counters.edits_of(graph.gate(gate).subject))
    kept = (edit.quorums[edit.gate] for edit in binding(graph, counters, gate))
    return max([*own, *kept], default=1)


def deadline(graph: Graph, counters: Counters, gate: str, afresh: datetime | None) -> datetime | None:
    kept = (edit.expires_at for edit in counters.edits_of(graph.gate(gate).subject) if edit.gate == gate)
    return afresh and min([afresh, *filter(None, kept)])


def note_closing(graph: Graph, counters: Counters, gate: str, outcome: Outcome) -> None:
    """A request at `gate` has ended in another way than by an edit."""
    for edit in counters.edits_of(graph.gate(gate).subject):
        if edit.gate == gate or (outcome == Outcome.APPROVED and gate not in approvals.partners(graph, edit.gate)):
            edit.is_away, edit.expires_at = False, None
