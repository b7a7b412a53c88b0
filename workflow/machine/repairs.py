"""An admin's patch of a thread's state.

A patch is a step of its own, and the branch then visits its node again. An approval does not cover a patched value, so
a branch whose effect could be given one goes back to the gate. If it cannot go back safely, the patch is refused.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from workflow.definition.graph import PATCH, Change, Graph, NodeKind, NodeSpec, Verb
from workflow.definition.reach import can_affect, gates_showing, reach, shown_at, targets, unreviewed_effect
from workflow.definition.stored_json import Json, plain
from workflow.errors import Refused
from workflow.machine import gates, patches
from workflow.machine.enums import (
    Actor,
    Answer,
    Cause,
    JobKind,
    Kind,
    Outcome,
    Phase,
    Status,
    StepStatus,
    checked_comment,
)
from workflow.machine.lifecycle import why_no_retry
from workflow.machine.reasons import Code, Explanation
from workflow.machine.state import BranchRecord, Counters, StepRecord, ThreadRecord, ThreadState
from workflow.machine.steps import close_step
from workflow.machine.transitions import move
from workflow.signing.envelopes import sign

LABEL = "patched"  # of the edge by which the branch goes on
STEP_KIND = "patch"
_SAFE_TO_REPEAT = (NodeKind.PURE, NodeKind.RECORDED, NodeKind.WAIT)


@dataclass(frozen=True)
class Plan:
    branch: BranchRecord
    changes: list[Change]
    node: str  # where the branch stands
    target: str  # where it goes on
    voided: list[str]  # the gates whose approvals no longer count
    is_local: bool  # some value holds only for this branch, until its join


def why_no_patch(thread: ThreadRecord) -> str | None:
    if thread.erased_at:
        return "This thread's content was erased."
    if thread.ending and thread.status != thread.ending:
        return "This thread is ending, so it cannot be patched now."
    if thread.ending and why_no_retry(thread):
        return "This thread has ended. Fork it to go on from one of its steps."
    return None


def branch_to_patch(state: ThreadState, path: str | None) -> BranchRecord:
    """Raises `Refused` unless the branch is at rest. `path` is needed only inside a fork or a map."""
    if refusal := why_no_patch(state.thread):
        raise Refused(refusal)
    branch = state.branch(path or patches.ROOT)
    if branch is None or branch.node not in state.graph.nodes:
        raise Refused("That branch has finished. Choose a step of one that has not.")
    visit, node = branch.state.visit, state.node(branch)
    if visit.split:
        raise Refused(f"This thread is in the branches after {node.name}. Choose a step of the branch to patch.")
    if visit.in_doubt or visit.held or visit.stopped_by == Cause.GAVE_UP:
        raise Refused(f"The outcome of {node.name} is unknown. Settle that first.")
    if visit.stopped_by == Cause.FAIL:
        raise Refused(f"This branch has gone from {node.name} to FAIL. Fork the thread to go on from one of its steps.")
    if branch.phase == Phase.RUNNING or (branch.task == JobKind.ROUTE and not state.thread.ending):
        raise Refused(f"This thread is running {node.name}. Try again once it waits, or pause its flow first.")
    if node.is_effect and visit.orphaned_steps and branch.task != JobKind.ROUTE:
        raise Refused(f"An earlier worker of {node.name} may still act, and a patch would give it a new key.")
    if visit.child and branch.task != JobKind.ROUTE:
        raise Refused(f"{node.name} has started thread {visit.child.id}. Patch that thread, or wait until it ends.")
    return branch


def plan_patch(state: ThreadState, branch: BranchRecord, values: Mapping[str, Json]) -> Plan:
    """`values` are whole, and in stored form. Raises `Refused`."""
    graph, results = state.graph, branch.state.counters.gate_results
    starts, fields = _starts(state, branch), set(values)
    if branch.state.visit.rechecking_for:
        fields |= set(state.node(branch).writes)
    approved = {gate for gate, result in results.items() if result.outcome == Outcome.APPROVED}
    voided = {gate for gate in approved if _is_voided(state, branch, gate, fields)}
    for field in sorted(fields):
        if effect := unreviewed_effect(graph, field, starts):
            if not (shown := approved & gates_showing(graph, field)):
                raise Refused(
                    f"{effect} could run on `{field}` without a review. Fork the thread from an earlier step instead."
                )
            voided |= shown
    in_order = sorted(voided, key=lambda gate: results[gate].opened)
    if in_order:
        _check_way_back(state, branch, in_order[0], values)
    changes = [Change(_verb(state, branch, name, starts), name, value) for name, value in values.items()]
    is_local = any(verb == Verb.SET_LOCAL and graph.fields[name].rule != "local" for verb, name, _ in changes)
    return Plan(branch, changes, branch.node, in_order[0] if in_order else branch.node, in_order, is_local)


def _starts(state: ThreadState, branch: BranchRecord) -> list[str]:
    """The nodes that can run next."""
    node = state.node(branch)
    if gate := branch.state.visit.rechecking_for:
        return [gate, *filter(state.graph.is_gate, node.edges.values())]
    return targets(node) if branch.task == JobKind.ROUTE else [node.name]


def _is_voided(state: ThreadState, branch: BranchRecord, gate: str, fields: Collection[str]) -> bool:
    used = branch.state.counters.gate_results[gate].used
    for effect in state.graph.unlocked_by(gate):
        is_here = used.get(effect.name) == branch.place and branch.task != JobKind.ROUTE
        if is_here and branch.step is not None:
            return True  # an approval unlocks one visit, and this one has tried
        is_unused = is_here or effect.name not in used
        if is_unused and can_affect(state.graph, fields, effect, _starts(state, branch), until=[gate]):
            return True
    return False


def _check_way_back(state: ThreadState, branch: BranchRecord, gate: str, fields: Collection[str]) -> None:
    """The steps since the gate will run again. They must repeat no effect, add nothing twice, and keep the patch."""
    manifest = gates.manifest_of(state, branch.state.counters.gate_results[gate].opened)
    refusal = f"This needs a new approval at {gate}, and the thread cannot go back there"
    advice = f"Fork it from step {manifest.step} instead."
    if patches.path_of(manifest.place) != branch.path:
        raise Refused(f"{refusal} from another branch. {advice}")
    for step in done_since(state, branch, manifest.place):
        node = state.graph.nodes.get(step.node)
        if node is None or node.kind not in _SAFE_TO_REPEAT or _accumulates(state.graph, node):
            raise Refused(f"{refusal}, because {step.node} would run a second time. {advice}")
        if overwritten := sorted(set(node.writes).intersection(fields)):
            raise Refused(f"{refusal}, because {step.node} would replace `{overwritten[0]}`. {advice}")


def _accumulates(graph: Graph, node: NodeSpec) -> bool:
    return any(graph.fields[name].rule in ("append", "sum") for name in node.writes)


def done_since(state: ThreadState, branch: BranchRecord, place: str) -> Iterable[StepRecord]:
    """The steps that would run again if the branch went back to the gate at `place`."""
    later = (step for step in _done_steps(state, branch) if patches.precedes(place, step.place))
    return (step for step in later if step.kind not in (NodeKind.GATE, STEP_KIND))


def _done_steps(state: ThreadState, branch: BranchRecord) -> Iterable[StepRecord]:
    """The steps of the branch and of its splits that completed, or that may have."""
    for data in (event.data for event in state.loader.events([Kind.STEP_FINISHED])):
        is_done = data["status"] == StepStatus.COMPLETED or data.get("settled_as") == Answer.GIVE_UP
        if is_done and patches.within(data["place"], branch.path):
            yield state.step(data["number"])


def _verb(state: ThreadState, branch: BranchRecord, field: str, starts: Collection[str]) -> Verb:
    """Siblings do not see a branch's patch. So it outlasts the join only for a field that this branch has replaced."""
    graph, rule = state.graph, state.graph.fields[field].rule
    if rule == "local" or branch.path == patches.ROOT:
        return Verb.SET_LOCAL if rule == "local" else Verb.SET
    writers = graph.writers[field] - {PATCH}
    if rule != "replace" or branch.state.items or not any(each.node in writers for each in _done_steps(state, branch)):
        return Verb.SET_LOCAL
    ahead = reach(graph, starts)
    for effect in (graph.nodes[name] for name in sorted(ahead) if graph.nodes[name].reads):
        if not effect.guards <= ahead and can_affect(graph, [field], effect, starts, until=effect.guards):
            raise Refused(f"{effect.name} could get `{field}` on an approval from another branch. Fork the thread.")
    return Verb.SET


def patch(
    state: ThreadState, plan: Plan, reason: str, *, facts: Collection[str], by: Actor, authenticated: str
) -> None:
    """`facts` are the flow's."""
    thread, changeset, branch = state.thread, state.changeset, plan.branch
    reason, fields = checked_comment(reason, needed_for="A patch"), [change.field for change in plan.changes]
    counters, was, phase = branch.state.counters, branch.state.visit, Phase(branch.phase)
    claims = {
        "step": thread.step_count + 1,
        "node": plan.node,
        "place": branch.place,
        "fields": fields,
        "voided": [counters.gate_results[gate].opened for gate in plan.voided],
        "patch_ref": (patch_ref := changeset.put_blob(patches.pack(plan.changes))),
        "reason_ref": changeset.put_blob(reason),
    }
    statement = changeset.statement("patch", by, role="admin", authenticated=authenticated, **claims)
    changeset.append(Kind.THREAD_PATCHED, by, {**claims, "envelope": sign(statement, state.keys())})

    reopened = _keep_rules(state, plan)
    note_change(state.graph, counters, fields, [by.id], reopened=reopened)
    if phase == Phase.REVIEW:
        gates.withdraw(state, branch, by=by)
    if phase in (Phase.REVIEW, Phase.WAITING):
        close_step(state, state.current_step(branch), StepStatus.WITHDRAWN, Code.THREAD_PATCHED(), by=by)
    for gate in plan.voided:
        del counters.gate_results[gate]
    if branch.step is None:  # a claim marks approvals as used, also when it then has to wait for a limit
        for result in counters.gate_results.values():
            result.used = {effect: place for effect, place in result.used.items() if place != branch.place}
    counters.person_decided()
    if thread.status != Status.FAILED:  # whose facts have been hashed; its next step reports them
        thread.facts |= {name: plain(value) for verb, name, value in plan.changes if name in facts and verb == Verb.SET}

    step, because = _add_step(state, branch, patch_ref, by), Explanation(Code.PATCHED_BY(str(by)), reason)
    if branch.task == JobKind.ROUTE and not plan.voided:
        # Its node has run. The edge is chosen from the patch's place, and so from the patched state.
        edge = {"from": plan.node, "to": plan.node, "label": LABEL, "place": step.place, "step": step.number}
        changeset.append(Kind.MOVED, by, {**edge, "because": because.reason, "because_ref": claims["reason_ref"]})
        state.save_branch(branch)
        return
    branch.step = step.number
    enter(state, branch, plan.target, LABEL, because, rechecked=to_recheck(state.graph, reopened, fields), by=by)
    if not plan.voided:
        visit = branch.state.visit
        visit.fallback_cause, visit.isolated = was.fallback_cause, was.isolated
        visit.rechecking_for = visit.rechecking_for or was.rechecking_for
    if phase == Phase.FAILED:  # it stays failed until someone retries it
        branch.state.visit.stopped_by = Cause.ERROR
        state.set_phase(branch, phase)


def _add_step(state: ThreadState, branch: BranchRecord, patch_ref: str, by: Actor) -> StepRecord:
    state.thread.step_count += 1
    branch.place = patches.extend(branch.path, patches.order(branch.place)[-1] + 1)
    step = StepRecord(
        thread_id=state.thread.id,
        number=state.thread.step_count,
        node=PATCH,
        kind=STEP_KIND,
        place=branch.place,
        visit=1,
        item=next(reversed(branch.state.items.values()), None),
        attempt=1,
        status=StepStatus.RUNNING,
        reason="",
        trigger="",
        policy="",
        source_digest="",
        worker="",
        output_ref=patch_ref,
        started_at=state.now,
    )
    close_step(state, step, StepStatus.COMPLETED, Code.PATCHED_BY(str(by)), by=by)
    return step


def _keep_rules(state: ThreadState, plan: Plan) -> list[str]:
    """As after an edit, a request that opens again is no weaker than before. Returns the gates of those requests."""
    branch, counters = plan.branch, plan.branch.state.counters
    requests: dict[str, tuple[int, datetime | None]] = {
        gate: (counters.gate_results[gate].opened, None) for gate in plan.voided
    }
    if request := branch.state.visit.request:
        requests[branch.node] = request.seq, branch.due_at
    for name, (opened, expires_at) in requests.items():
        gates.keep_rules(state.graph, counters, name, opened, gates.manifest_of(state, opened), expires_at=expires_at)
    return list(requests)


def note_change(
    graph: Graph, counters: Counters, fields: Collection[str], actors: Iterable[str], *, reopened: Collection[str] = ()
) -> None:
    """Count them as editors at each gate that covers a field. No policy approves there, nor they if independent."""
    actors = list(actors)
    counters.add_patchers(actors)
    for name in (name for name in graph.declared if graph.is_gate(name)):
        gate = graph.gate(name)
        covered = shown_at(graph, name).union(*(effect.reads or () for effect in graph.unlocked_by(name)))
        # A request that opens again gets a new draw for a spot check, and its risk may have been patched.
        if not covered.isdisjoint(fields) or (name in reopened and gate.auto_approve_low_risk):
            counters.add_editors(gate.subject, actors)
    gates.bar_policy(graph, counters)  # a risk may read any field


def to_recheck(graph: Graph, gates: Iterable[str], fields: Collection[str]) -> str | None:
    """The first of the gates whose subject is among the changed fields, and must go through its recheck."""
    return next((name for name in gates if graph.gate(name).recheck and graph.gate(name).subject in fields), None)


def enter(
    state: ThreadState,
    branch: BranchRecord,
    target: str,
    label: str,
    because: Explanation,
    *,
    rechecked: str | None,
    by: Actor,
) -> None:
    """Go to `target`, through the recheck of the gate `rechecked`, as after any edit."""
    recheck = state.graph.gate(rechecked).recheck if rechecked else None
    move(state, branch, label, recheck or target, because, by=by)
    if recheck:
        branch.state.visit.rechecking_for = target
