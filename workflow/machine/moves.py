"""Putting a thread under another graph: a move to a newer version, or an upgrade to changed code of its own version.

Neither is a step, and neither rewrites history. Each is a signed event, with a patch that lies between two visits of
the root branch. `workflow/runtime/moves.py` decides whether a thread can be moved, and where to.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from workflow.definition.graph import Change, Graph, NodeSpec
from workflow.machine import gates, transitions
from workflow.machine.enums import WORKER, Actor, Cause, JobKind, Kind, Phase, StepStatus, checked_comment
from workflow.machine.patches import ROOT, Movable, Move, current_inputs, moves_of, pack, unpack
from workflow.machine.reasons import Code, Explanation
from workflow.machine.state import BranchRecord, Counters, ThreadState
from workflow.machine.steps import close_step
from workflow.signing.canonical import compact
from workflow.signing.envelopes import sign

KINDS = (Kind.THREAD_MOVED, Kind.THREAD_UPGRADED)
LABEL = "moved"  # of the edge by which a move takes a branch to another visit
_VOID = "moved"  # in `GateResult.used`, where no place equals it


@dataclass(frozen=True, kw_only=True)
class Plan:
    graph: Graph
    changes: list[Change]
    changed: list[str]  # the fields that a reviewer might not recognise; a new one with its default is not among them
    renamed: dict[str, str]
    stays: dict[str, str]  # by path, the node of each branch whose visit goes on
    jumps: dict[str, str]  # by path, the node at which each other branch begins a new visit
    facts: dict[str, Any]
    unedited: dict[int, bytes]  # by the seq of each edited request, the content of its `Edit.unedited_ref`


class Position(msgspec.Struct):
    """Where a move left a thread. A replay starts here, since the code that led here may be gone."""

    format: Literal[1]
    branches: list[BranchRecord]
    ending: tuple[str, str, str]


def move_thread(state: ThreadState, plan: Plan, reason: str, *, by: Actor, authenticated: str) -> None:
    thread, old, new = state.thread, state.graph, plan.graph
    reason_ref = state.changeset.put_blob(checked_comment(reason, needed_for="Moving"))
    place, carried = place_of_move(state), carried_gates(old, new, plan.changed)
    branches = {branch.path: branch for branch in state.all_branches()}

    state.graph = new
    unedited_refs = {seq: state.changeset.put_blob(values) for seq, values in plan.unedited.items()}
    for branch in branches.values():
        for counters in branch.state.all_counters():
            for seq, edit in counters.all_edits().items():
                edit.unedited_ref = unedited_refs[seq]
            _carry_counters(counters, old, plan, carried)
    for path, node in plan.stays.items():
        _stay(state, branches[path], node)
    for path, node in plan.jumps.items():
        branch = branches[path]
        if branch.phase == Phase.REVIEW:
            gates.withdraw(state, branch, by=by)
        if branch.phase in (Phase.REVIEW, Phase.WAITING):
            close_step(state, state.current_step(branch), StepStatus.WITHDRAWN, Code.MOVED(new.version), by=by)
        transitions.move(state, branch, LABEL, node, Explanation(), by=by)

    thread.facts = plan.facts
    ending = (thread.ending, thread.ending_cause, thread.ending_reason)
    position = Position(format=1, branches=list(state.branches.values()), ending=ending)
    record(
        state,
        Kind.THREAD_MOVED,
        plan.changes,
        by=by,
        authenticated=authenticated,
        place=place,
        changed=plan.changed,
        carried=carried,
        renamed=plan.renamed,
        former_writers=_former_writers(old, new),
        reason_ref=reason_ref,
        unedited_refs=list(unedited_refs.values()),
        position_ref=state.changeset.put_blob(compact(position)),
    )


def upgrade(state: ThreadState, graph: Graph, defaults: Sequence[Change]) -> None:
    """The graphs differ in nothing that needs a new version, so no branch changes, and one may even be running."""
    old, state.graph = state.graph, graph
    record_upgrade(state, defaults, carried=carried_gates(old, graph, ()), former_writers=_former_writers(old, graph))


def record_upgrade(
    state: ThreadState, defaults: Sequence[Change], *, carried: list[str], former_writers: list[str]
) -> None:
    record(
        state,
        Kind.THREAD_UPGRADED,
        defaults,
        by=WORKER,
        authenticated="deploy",
        place=place_of_move(state),
        changed=[],
        carried=carried,
        renamed={},
        former_writers=former_writers,
    )


def record(
    state: ThreadState, kind: Kind, changes: Sequence[Change], *, by: Actor, authenticated: str, **details: Any
) -> None:
    """Pin the thread to `state.graph`."""
    thread, graph, changeset = state.thread, state.graph, state.changeset
    claims = {
        "from_version": thread.version,
        "from_fingerprint": thread.definition_id,
        "version": graph.version,
        "fingerprint": graph.fingerprint,
        "steps": thread.step_count,
        "patch_ref": changeset.put_blob(pack(changes)) if changes else None,
        "inputs_ref": _inputs_after(state, changes),
        **details,
    }
    role = "admin" if kind == Kind.THREAD_MOVED else "worker"
    statement = changeset.statement("move", by, role=role, authenticated=authenticated, **claims)
    event = changeset.append(kind, by, {**claims, "envelope": sign(statement, state.keys())})
    thread.version, thread.definition_id = graph.version, graph.fingerprint
    thread.moves = [*(thread.moves or ()), Move.of(event.seq, claims)._asdict()]


def place_of_move(state: ThreadState) -> str:
    root = state.branches[ROOT]
    return root.place + ("+" if has_run(root) else "-")


def has_run(branch: BranchRecord) -> bool:
    """Whether the branch has finished the node where it stands, and has yet to leave it."""
    return branch.task == JobKind.ROUTE or branch.state.visit.split is not None


def carried_gates(old: Graph, new: Graph, changed: Collection[str]) -> list[str]:
    """The gates whose requests and approvals stay valid: nothing has changed that they cover."""

    def is_unchanged(name: str) -> bool:
        gate = old.gate(name)
        if not new.is_gate(name) or new.gate(name) != gate or _unlocks(old, name) != _unlocks(new, name):
            return False
        if gate.role is None and changed:
            return False  # the function that chose the role may read any field
        reads = (field for effect in new.unlocked_by(name) for field in effect.reads or ())
        return {*old.inputs, *new.inputs, gate.subject, *gate.evidence, *reads}.isdisjoint(changed)

    return sorted(name for name in old.nodes if old.is_gate(name) and is_unchanged(name))


def current_name(thread: Movable, node: str, step: int) -> str:
    """What the node of that step is called after the moves since. The graph may no longer have it."""
    for move in moves_of(thread):
        if step <= move.steps:
            node = move.renamed.get(node, node)
    return node


def name_since(thread: Movable, node: str, seq: int) -> str:
    """As `current_name`, for the node that the event with this seq names."""
    for move in moves_of(thread):
        if seq < move.seq:
            node = move.renamed.get(node, node)
    return node


def _unlocks(graph: Graph, gate: str) -> dict[str, tuple[object, ...]]:
    effects: list[NodeSpec] = [graph.nodes[effect.name] for effect in graph.unlocked_by(gate)]
    return {effect.name: (effect.kind, effect.approval, effect.approval and effect.reads) for effect in effects}


def _former_writers(old: Graph, new: Graph) -> list[str]:
    """The old nodes whose patches a fold would miss if it went by the new graph alone."""
    writers = (old.writers[field] - new.writers[field] for field in old.fields.keys() & new.fields.keys())
    unsplit = (
        name for name, node in old.nodes.items() if name not in new.nodes or (node.split and not new.nodes[name].split)
    )
    return sorted(set(unsplit).union(*writers))


def _inputs_after(state: ThreadState, changes: Sequence[Change]) -> str:
    """The blob of the inputs that later requests show, and that their effects get."""
    before, inputs = current_inputs(state.thread.input_ref, moves_of(state.thread)), state.graph.inputs
    if not (given := {change.field: change for change in changes if change.field in inputs}):
        return before
    kept = {change.field: change for change in unpack(state.loader.blob(before)) if change.field in inputs}
    return state.changeset.put_blob(pack((kept | given).values()))


def _stay(state: ThreadState, branch: BranchRecord, node: str) -> None:
    branch.node, branch.state.visit.limit_keys = node, {}
    if branch.phase == Phase.READY:
        branch.queue = state.node(branch).limits.queue
        lacked_code = state.thread.cause == Cause.NO_DEFINITION and not branch.state.visit.deferred
        awaits_limit = branch.due_at is None  # which the new code may not have
        if lacked_code or awaits_limit:
            branch.due_at = state.now
    state.save_branch(branch)


def _carry_counters(counters: Counters, old: Graph, plan: Plan, carried: Collection[str]) -> None:
    new = plan.graph

    def renamed(by_node: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for node, value in by_node.items() if (name := plan.renamed.get(node, node)) in new.nodes}

    if counters.gate_results.keys() - set(carried):
        gates.bar_policy(new, counters)  # what was decided no longer counts, and a person decides again
    counters.visits, counters.rounds = renamed(counters.visits), renamed(counters.rounds)
    counters.gate_results = {gate: each for gate, each in renamed(counters.gate_results).items() if new.is_gate(gate)}
    for gate, result in counters.gate_results.items():
        if gate not in carried:  # the result is kept for `ctx.decision`, and unlocks nothing
            result.used |= {effect.name: _VOID for effect in new.unlocked_by(gate)}
    carry_edits(counters, old, new, plan.renamed)


def carry_edits(counters: Counters, old: Graph, new: Graph, renamed: Mapping[str, str]) -> None:
    """Whoever edited a subject stays barred, and the rules of an edited request stay in force, under the new names."""
    heirs = {name: _heirs(name, old, new, renamed) for name in old.nodes if old.is_gate(name)}
    editors = {subject: list(actors) for subject, actors in counters.editors.items()}
    for gate in (gate for gate in heirs if old.gate(gate).subject in editors):
        for heir in heirs[gate]:
            counters.add_editors(new.gate(heir).subject, editors[old.gate(gate).subject])

    edits, counters.edits = counters.all_edits(), {}
    for seq, edit in edits.items():
        quorums = sorted((heir, quorum) for gate, quorum in edit.quorums.items() for heir in heirs[gate])
        if heirs[edit.gate] != [renamed.get(edit.gate, edit.gate)]:
            edit.rejected_items = ()
        if not (keepers := heirs[edit.gate]):
            # Its gate's own rules end. The other gates over its subject still ask for what they did.
            others = (gate for gate in heirs if old.gate(gate).subject == old.gate(edit.gate).subject)
            keepers = [heir for gate in others for heir in heirs[gate]]
            edit.passkey = edit.independent = edit.against_policy = edit.is_away = False
            edit.expires_at = None
        for gate in reversed(keepers):  # of several over one subject, the first declared stays
            kept = msgspec.structs.replace(edit, gate=gate, quorums={gate: 1} | dict(quorums))
            counters.edits.setdefault(new.gate(gate).subject, {})[seq] = kept


def _heirs(gate: str, old: Graph, new: Graph, renamed: Mapping[str, str]) -> list[str]:
    """The gate itself. If it is gone and was not renamed, any new gate over its subject may have taken its place."""
    if new.is_gate(name := renamed.get(gate, gate)):
        return [name]
    subject = old.gate(gate).subject
    subjects = {subject} if subject in new.fields else new.fields.keys() - old.fields.keys()
    added = (name for name in new.declared if not old.is_gate(name) and name not in renamed.values())
    return [name for name in added if new.is_gate(name) and new.gate(name).subject in subjects]
