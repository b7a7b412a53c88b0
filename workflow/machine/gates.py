"""Gates: opening a request, closing it without a person, the approvals that unlock an effect, and the rules of edits.

`decisions.py` handles a person's answer. A worker verifies the signatures of approvals before it runs an effect.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

from workflow.config import config
from workflow.definition.graph import GateSpec, Graph, NodeSpec, Path
from workflow.definition.stored_json import Json, labelled
from workflow.errors import Refused
from workflow.machine import patches
from workflow.machine.enums import POLICY, SWEEPER, WORKER, Actor, Cause, Kind, Outcome, Phase, StepStatus
from workflow.machine.manifest import EvidenceItem, Manifest, RiskFigures, Unlock
from workflow.machine.reasons import Code, Explanation
from workflow.machine.state import BranchRecord, BranchState, Counters, Edit, GateResult, OpenRequest, ThreadState, Vote
from workflow.machine.steps import GateInput, Shown, close_step
from workflow.machine.transitions import fail, move
from workflow.signing.canonical import timestamp
from workflow.signing.envelopes import sign

_ABSENT: Any = object()
_GIVEN_UP_LABEL = "given_up"


def open_gate(state: ThreadState, branch: BranchRecord, gate_input: GateInput) -> None:
    gate, step, thread = state.graph.gate(branch.node), state.current_step(branch), state.thread
    counters, lifetime = branch.state.counters, state.node(branch).limits.expires_after_seconds
    new_expiry = state.now + timedelta(seconds=lifetime) if lifetime else None
    expires_at = _expiry(state.graph, counters, branch.node, new_expiry)
    kept = binding(state.graph, counters, branch.node)
    quorum = max(gate_input.quorum, least_quorum(state.graph, counters, branch.node))
    independent = gate.independent or any(edit.independent for edit in kept)
    editors = counters.editors.get(gate.subject, [])
    given_up = given_up_steps(state, branch.node)
    low_risk = not given_up and _policy_may_approve(state, branch, gate_input)
    spot_check = low_risk and _drawn_for_spot_check(state, branch)
    risk = _with_signals(state, gate_input)
    manifest = Manifest(
        thread=str(thread.id),
        flow=thread.flow,
        version=thread.version,
        fingerprint=thread.definition_id,
        gate=branch.node,
        visit=step.visit,
        place=branch.place,
        step=step.number,
        inputs_ref=patches.current_inputs(thread.input_ref, patches.moves_of(thread)),
        subject=_evidence_item(state, gate_input.subject),
        evidence=tuple(_evidence_item(state, shown) for shown in gate_input.evidence),
        unlocks=_unlocks(state, branch.node, gate, gate_input.descriptions),
        role=gate_input.role,
        title_ref=state.changeset.put_blob(gate_input.title) if gate_input.title else None,
        quorum=quorum,
        passkey=gate.passkey or any(edit.passkey for edit in kept),
        independent=independent and not gate.independent,
        against_policy=gate_input.against_policy,
        edited_by=tuple(editors),
        risk=risk,
        spot_check=spot_check,
        given_up=given_up,
        expires_at=timestamp(expires_at) if expires_at else None,
    )
    digest = manifest.digest
    event = state.changeset.append(Kind.GATE_OPENED, WORKER, {"digest": digest, "manifest": manifest.as_data()})
    barred = dict.fromkeys([thread.started_by, *counters.starters], Code.STARTED_THREAD())
    barred |= dict.fromkeys(editors, Code.EDITED_SUBJECT())
    branch.state.visit.request = OpenRequest(
        seq=event.seq,
        digest=digest,
        given_up=given_up,
        quorum=quorum,
        passkey=manifest.passkey,
        against_policy=gate_input.against_policy,
        barred=barred if independent else {},
        role=None if gate.role else gate_input.role,
    )
    counters.gate_results.pop(branch.node, None)
    thread.facts |= gate_input.facts
    step.status = StepStatus.WAITING
    state.save_step(step)
    state.set_phase(branch, Phase.REVIEW, expires_at)
    if low_risk and not spot_check and risk and not thread.ending:
        _approve_by_policy(state, branch, risk)


def bar_policy(graph: Graph, counters: Counters) -> None:
    """No policy approves a subject until a node has written it again. An empty list of editors bars nobody else."""
    for node in graph.nodes.values():
        if node.gate and node.gate.auto_approve_low_risk:
            counters.editors.setdefault(node.gate.subject, [])


def request_of(branch: BranchRecord) -> OpenRequest:
    request = branch.state.visit.request
    assert request is not None
    return request


def close_gate(
    state: ThreadState, branch: BranchRecord, outcome: Outcome, votes: list[Vote], comment_ref: str | None, *, by: Actor
) -> None:
    result = GateResult(outcome=outcome, opened=request_of(branch).seq, votes=votes, comment_ref=comment_ref)
    result.given_up = request_of(branch).given_up
    branch.state.counters.gate_results[branch.node] = result
    branch.state.visit.request = None
    if outcome != Outcome.EDITED:
        note_closed(state.graph, branch.state.counters, branch.node, outcome)
    reason = Code(outcome.value)()
    fails_thread = outcome == Outcome.EXPIRED and outcome not in state.node(branch).edges
    close_step(
        state, state.current_step(branch), StepStatus.FAILED if fails_thread else StepStatus.COMPLETED, reason, by=by
    )


def expire(state: ThreadState, branch: BranchRecord) -> None:
    data = {"opened": request_of(branch).seq, "gate": branch.node, "outcome": Outcome.EXPIRED, "comment_ref": None}
    state.changeset.append(Kind.GATE_DECIDED, SWEEPER, {**data, "envelope": None})
    close_gate(state, branch, Outcome.EXPIRED, [], None, by=SWEEPER)
    if target := state.node(branch).edges.get(Outcome.EXPIRED):
        move(state, branch, Outcome.EXPIRED, target, Explanation(Code.NOBODY_DECIDED()), by=SWEEPER)
    else:
        fail(state, branch, Cause.EXPIRED, Code.GATE_EXPIRED(branch.node))


def withdraw(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    data = {"opened": request_of(branch).seq, "gate": branch.node, "ending": state.thread.ending}
    state.changeset.append(Kind.GATE_WITHDRAWN, by, data)
    bar_policy(state.graph, branch.state.counters)  # a person has been asked, and may have objected before
    branch.state.visit.request = None


def held(branch_state: BranchState, node: NodeSpec, place: str) -> dict[str, GateResult]:
    """By gate, the newest set of approvals that unlocks this visit. Empty if there is none."""
    usable = {
        gate: result
        for gate, result in branch_state.counters.gate_results.items()
        if result.outcome == Outcome.APPROVED and result.used.get(node.name, place) == place
    }
    complete = [{gate: usable[gate] for gate in gates} for gates in node.approval if usable.keys() >= set(gates)]
    return max(complete, key=lambda found: sorted((each.opened for each in found.values()), reverse=True), default={})


def spend(branch: BranchRecord, node: NodeSpec) -> bool:
    """Mark as used by this visit every approval that could unlock the node."""
    if not held(branch.state, node, branch.place):
        return False
    gate_results = branch.state.counters.gate_results
    for gate in node.guards & gate_results.keys():
        gate_results[gate].used.setdefault(node.name, branch.place)
    return True


def partners(graph: Graph, gate: str) -> set[str]:
    """The gates that are joined to this one by `&`."""
    together = (gates for node in graph.unlocked_by(gate) for gates in node.approval if gate in gates)
    return {other for gates in together for other in gates} - {gate}


def partner_votes(state: ThreadState, branch: BranchRecord) -> Iterator[tuple[str, Vote]]:
    """Unused approvals at this gate's partners, in this branch and in forks around it."""
    gates = partners(state.graph, branch.node)
    # The items of a map share no approvals, so those that are parked are not needed.
    for other in list(state.branches.values()) if state.is_mapping else state.all_branches():
        branch_state = other.state
        if any(branch.state.items.get(over) != index for over, index in branch_state.items.items()):
            continue
        if branch_state.visit.request and other.node in gates:
            yield from ((other.node, vote) for vote in branch_state.visit.request.votes)
        counters = branch_state.visit.split.gathered if branch_state.visit.split else branch_state.counters
        for gate in gates & counters.gate_results.keys():
            result = counters.gate_results[gate]
            if result.outcome == Outcome.APPROVED and not _is_spent(state.graph, gate, result):
                yield from ((gate, vote) for vote in result.votes)


def _is_spent(graph: Graph, gate: str, result: GateResult) -> bool:
    return all(node.name in result.used for node in graph.unlocked_by(gate))


def manifest_of(state: ThreadState, opened: int) -> Manifest:
    """The manifest of the request that the event with seq `opened` made."""
    (event,) = state.loader.events_at([opened])
    return Manifest.model_validate(event.data["manifest"])


def subject_of(state: ThreadState, opened: int) -> Json:
    """That request's subject, as it is stored."""
    ref = manifest_of(state, opened).subject.ref
    assert ref is not None
    return from_json(state.loader.blob(ref))


def check_members(state: ThreadState, gate: str, opened: int, edited: Json) -> None:
    paths = state.graph.editable_paths(gate)
    if paths and (outside := changed_outside(paths, subject_of(state, opened), edited)):
        changed = ".".join(outside[0]) or state.graph.gate(gate).subject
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


def rules_of(state: ThreadState, branch: BranchRecord, cancelled: Sequence[str]) -> Edit:
    """The rules of the request that is being edited. `cancelled` are the partner gates that had approved."""
    request, gate, counters = branch.state.visit.request, state.graph.gate(branch.node), branch.state.counters
    assert request is not None
    return Edit(
        gate=branch.node,
        place=branch.place,
        quorums={name: len(counters.gate_results[name].votes) for name in cancelled} | {branch.node: request.quorum},
        passkey=gate.passkey or request.passkey,
        independent=gate.independent or bool(request.barred),
        against_policy=request.against_policy,
        expires_at=branch.due_at,
    )


def keep_rules(
    graph: Graph, counters: Counters, gate: str, opened: int, manifest: Manifest, *, expires_at: datetime | None
) -> Edit:
    """Bind later requests by the rules of that one, as an edit does. `gate` is what its gate is called now."""
    edit = Edit(
        gate=gate,
        place=manifest.place,
        quorums={gate: manifest.quorum},
        passkey=manifest.passkey,
        independent=graph.gate(gate).independent or manifest.independent,
        against_policy=manifest.against_policy,
        expires_at=expires_at,
    )
    edits = counters.edits.setdefault(graph.gate(gate).subject, {})
    if earlier := edits.get(opened):
        edit.rejected_items, edit.unedited_ref = earlier.rejected_items, earlier.unedited_ref
    edits[opened] = edit
    return edit


def stands_in(graph: Graph, gate: str, *, edited: str) -> bool:
    """Whether a gate that an edited subject is led to must keep the rules of the gate where it was edited.

    A partner need not, since the edited gate is still to come. Nor need the gate that an expiry leads to, since the
    flow lets that one decide the unedited subject by its own rules.
    """
    exempt = {*partners(graph, edited), graph.nodes[edited].edges.get(Outcome.EXPIRED)}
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


def _expiry(graph: Graph, counters: Counters, gate: str, new_expiry: datetime | None) -> datetime | None:
    kept = (edit.expires_at for edit in counters.edits_of(graph.gate(gate).subject) if edit.gate == gate)
    return new_expiry and min([new_expiry, *filter(None, kept)])


def note_closed(graph: Graph, counters: Counters, gate: str, outcome: Outcome) -> None:
    """A request at `gate` has ended in another way than by an edit."""
    for edit in counters.edits_of(graph.gate(gate).subject):
        if edit.gate == gate or (outcome == Outcome.APPROVED and gate not in partners(graph, edit.gate)):
            edit.is_away, edit.expires_at = False, None


def given_up_steps(state: ThreadState, node: str) -> tuple[int, ...]:
    """The steps, of any agent and branch, at which a call was given up on. `node` is the tool, or its gate."""
    graph = state.graph
    if (effect := node if node in graph.agent_effects else node.removesuffix(".approval")) not in graph.agent_effects:
        return ()
    given_up = (step for step in state.loader.given_up() if graph.may_run_same_tool(step.node, effect))
    last_attempts = {step.place: step.number for step in given_up}
    return tuple(sorted(last_attempts.values()))


def divert(state: ThreadState, branch: BranchRecord) -> bool:
    """Send an agent's call to its tool's gate, unless its approvers were told of every call that was given up on.

    A call that an admin gave up on may have happened, so each later call of that tool needs a person's approval.
    """
    visit = branch.state.visit
    if branch.node not in state.graph.agent_effects or visit.in_doubt or visit.cleared:
        return False  # the last two are further attempts at a call that was already sent
    gate = state.graph.tool_gate(branch.node)
    result = held(branch.state, state.graph.guarded(state.node(branch)), branch.place).get(gate)
    if set(given_up_steps(state, branch.node)) <= set(result.given_up if result else ()):
        return False
    because = Explanation(Code.TOOL_GIVEN_UP(state.graph.agent_effects[branch.node]))
    move(state, branch, _GIVEN_UP_LABEL, gate, because, by=WORKER)
    return True


def as_guarded(state: ThreadState, branch: BranchRecord) -> NodeSpec:
    """The branch's node. Once the branch has passed a tool's implied gate, that guards the tool as any gate would."""
    node = state.node(branch)
    if (
        node.name in state.graph.agent_effects
        and state.graph.tool_gate(node.name) in branch.state.counters.gate_results
    ):
        return state.graph.guarded(node)
    return node


def _evidence_item(state: ThreadState, shown: Shown) -> EvidenceItem:
    ref = None if shown.value is None else state.changeset.put_blob(shown.value)
    return EvidenceItem(field=shown.field, ref=ref, origins=shown.origins)


def _unlocks(state: ThreadState, name: str, gate: GateSpec, descriptions: Mapping[str, str]) -> tuple[Unlock, ...]:
    covered = {*state.graph.inputs, gate.subject, *gate.evidence}
    return tuple(
        Unlock(
            node=node.name,
            kind=node.kind,
            approval=node.approval,
            not_covered=tuple(field for field in node.reads or () if field not in covered),
            description=descriptions.get(node.name, ""),
        )
        for node in state.graph.unlocked_by(name)
    )


def _with_signals(state: ThreadState, gate_input: GateInput) -> RiskFigures | None:
    if gate_input.risk is None or gate_input.estimate is None:
        return gate_input.risk
    ref = state.changeset.put_blob(gate_input.estimate.model_dump_json())
    share = f"{Decimal(str(config().spot_check_share)):f}"
    return gate_input.risk.model_copy(update={"signals_ref": ref, "spot_check_share": share})


def _policy_may_approve(state: ThreadState, branch: BranchRecord, gate_input: GateInput) -> bool:
    gate, counters, risk = state.graph.gate(branch.node), branch.state.counters, gate_input.risk
    last = counters.gate_results.get(branch.node)
    a_person_objected = gate.subject in counters.editors or (last is not None and last.outcome != Outcome.APPROVED)
    if not gate.auto_approve_low_risk or risk is None or gate_input.against_policy or a_person_objected:
        return False
    if gate.learn_risk and not risk.fit:
        return False
    return Decimal(risk.review_usd) >= Decimal(risk.p_error) * Decimal(risk.harm_usd)


def _drawn_for_spot_check(state: ThreadState, branch: BranchRecord) -> bool:
    """Derived from the visit's key, so a retry gets the same result."""
    return int(patches.visit_key(state.thread.id, branch.place)[:8], 16) / 16**8 < config().spot_check_share


def _approve_by_policy(state: ThreadState, branch: BranchRecord, risk: RiskFigures) -> None:
    request, outcome = request_of(branch), Outcome.APPROVED
    statement = state.changeset.statement(
        "decision",
        POLICY,
        role="policy",
        authenticated="policy",
        manifest=request.digest,
        outcome=outcome,
        comment_ref=None,
        risk=risk.model_dump(),
    )
    data = {"opened": request.seq, "gate": branch.node, "outcome": outcome, "comment_ref": None}
    event = state.changeset.append(Kind.GATE_DECIDED, POLICY, {**data, "envelope": sign(statement, state.keys())})
    close_gate(state, branch, outcome, [Vote(actor=POLICY.id, name=POLICY.id, seq=event.seq)], None, by=POLICY)
    because = Explanation(Code.APPROVED_BY_POLICY(risk.review_usd, risk.p_error, risk.harm_usd))
    move(state, branch, outcome, state.node(branch).edges[outcome], because, by=POLICY)
