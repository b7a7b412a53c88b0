"""Opening a gate on a frozen manifest, and the ways in which it closes without a person."""

from datetime import timedelta
from decimal import Decimal

from workflow.config import config
from workflow.definition.graph import GateSpec
from workflow.rules import edits, places, repeats
from workflow.rules.actors import POLICY, SWEEPER, WORKER, Actor
from workflow.rules.jobs import Shown, Terms
from workflow.rules.manifest import Exhibit, Manifest, RiskFigures, Unlock
from workflow.rules.memory import OpenRequest, Verdict, Vote
from workflow.rules.movement import fail, move
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.steps import close_step
from workflow.rules.words import Cause, Kind, Outcome, Phase, StepStatus
from workflow.signing.canonical import timestamp
from workflow.signing.envelopes import sign


def open_gate(run: Run, branch: BranchRecord, terms: Terms) -> None:
    gate, step, thread = run.graph.gate(branch.node), run.current_step(branch), run.thread
    counters, lifetime = branch.memory.counters, run.node(branch).limits.expires_after_seconds
    afresh = run.now + timedelta(seconds=lifetime) if lifetime else None
    expires_at = edits.deadline(run.graph, counters, branch.node, afresh)
    kept = edits.binding(run.graph, counters, branch.node)
    quorum = max(terms.quorum, edits.least_quorum(run.graph, counters, branch.node))
    independent = gate.independent or any(edit.independent for edit in kept)
    editors = counters.editors.get(gate.subject, [])
    given_up = repeats.given_up(run, branch.node)
    low_risk = not given_up and _may_pass_alone(run, branch, terms)
    spot_check = low_risk and _drawn_for_spot_check(run, branch)
    manifest = Manifest(
        thread=str(thread.id),
        flow=thread.flow,
        version=thread.version,
        fingerprint=thread.definition_id,
        gate=branch.node,
        visit=step.visit,
        place=branch.place,
        step=step.number,
        inputs_ref=thread.input_ref,
        subject=_exhibit(run, terms.subject),
        evidence=tuple(_exhibit(run, shown) for shown in terms.evidence),
        unlocks=_unlocks(run, branch.node, gate),
        role=gate.role,
        quorum=quorum,
        passkey=gate.passkey or any(edit.passkey for edit in kept),
        independent=independent and not gate.independent,
        against_policy=terms.against_policy,
        edited_by=tuple(editors),
        risk=terms.risk,
        spot_check=spot_check,
        given_up=given_up,
        expires_at=timestamp(expires_at) if expires_at else None,
    )
    digest = manifest.digest
    event = run.journal.append(Kind.GATE_OPENED, WORKER, {"digest": digest, "manifest": manifest.as_data()})
    barred = {thread.started_by: "started this thread"} | dict.fromkeys(editors, "edited this subject")
    branch.memory.visit.request = OpenRequest(
        seq=event.seq,
        digest=digest,
        given_up=given_up,
        quorum=quorum,
        passkey=manifest.passkey,
        against_policy=terms.against_policy,
        barred=barred if independent else {},
    )
    counters.verdicts.pop(branch.node, None)
    thread.facts |= terms.facts
    step.status = StepStatus.WAITING
    run.save_step(step)
    run.set_phase(branch, Phase.REVIEW, expires_at)
    if low_risk and not spot_check and terms.risk and not thread.ending:
        _approve_by_policy(run, branch, terms.risk)


def request_of(branch: BranchRecord) -> OpenRequest:
    request = branch.memory.visit.request
    assert request is not None
    return request


def close_gate(
    run: Run, branch: BranchRecord, outcome: Outcome, votes: list[Vote], comment_ref: str | None, *, by: Actor
) -> None:
    verdict = Verdict(outcome=outcome, opened=request_of(branch).seq, votes=votes, comment_ref=comment_ref)
    verdict.given_up = request_of(branch).given_up
    branch.memory.counters.verdicts[branch.node] = verdict
    branch.memory.visit.request = None
    if outcome != Outcome.EDITED:
        edits.note_closing(run.graph, branch.memory.counters, branch.node, outcome)
    reason = "changes were requested" if outcome == Outcome.CHANGES else str(outcome)
    ran_out = outcome == Outcome.EXPIRED and outcome not in run.node(branch).edges
    close_step(run, run.current_step(branch), StepStatus.FAILED if ran_out else StepStatus.COMPLETED, reason, by=by)


def expire(run: Run, branch: BranchRecord) -> None:
    data = {"opened": request_of(branch).seq, "gate": branch.node, "outcome": Outcome.EXPIRED, "comment_ref": None}
    run.journal.append(Kind.GATE_DECIDED, SWEEPER, {**data, "envelope": None})
    close_gate(run, branch, Outcome.EXPIRED, [], None, by=SWEEPER)
    if target := run.node(branch).edges.get(Outcome.EXPIRED):
        move(run, branch, Outcome.EXPIRED, target, "nobody decided in time", by=SWEEPER)
    else:
        fail(run, branch, Cause.EXPIRED, f"Nobody decided at {branch.node} in time.")


def withdraw(run: Run, branch: BranchRecord, *, by: Actor) -> None:
    data = {"opened": request_of(branch).seq, "gate": branch.node, "ending": run.thread.ending}
    run.journal.append(Kind.GATE_WITHDRAWN, by, data)
    branch.memory.visit.request = None


def _exhibit(run: Run, shown: Shown) -> Exhibit:
    ref = None if shown.value is None else run.journal.keep(shown.value)
    return Exhibit(field=shown.field, ref=ref, origins=shown.origins)


def _unlocks(run: Run, name: str, gate: GateSpec) -> tuple[Unlock, ...]:
    covered = {*run.graph.inputs, gate.subject, *gate.evidence}
    return tuple(
        Unlock(
            node=node.name,
            kind=node.kind,
            approval=node.approval,
            not_covered=tuple(field for field in node.reads or () if field not in covered),
        )
        for node in run.graph.unlocked_by(name)
    )


def _may_pass_alone(run: Run, branch: BranchRecord, terms: Terms) -> bool:
    gate, counters, risk = run.graph.gate(branch.node), branch.memory.counters, terms.risk
    last = counters.verdicts.get(branch.node)
    a_person_objected = gate.subject in counters.editors or (last is not None and last.outcome != Outcome.APPROVED)
    if not gate.auto_approve_low_risk or risk is None or terms.against_policy or a_person_objected:
        return False
    return Decimal(risk.review_usd) >= Decimal(risk.p_error) * Decimal(risk.harm_usd)


def _drawn_for_spot_check(run: Run, branch: BranchRecord) -> bool:
    """Drawn from the visit's identity, so that no retry can draw again."""
    return int(places.visit_key(run.thread.id, branch.place)[:8], 16) / 16**8 < config().spot_check_share


def _approve_by_policy(run: Run, branch: BranchRecord, risk: RiskFigures) -> None:
    request, outcome = request_of(branch), Outcome.APPROVED
    statement = run.journal.statement(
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
    event = run.journal.append(Kind.GATE_DECIDED, POLICY, {**data, "envelope": sign(statement, run.keys())})
    close_gate(run, branch, outcome, [Vote(actor=POLICY.id, name=POLICY.id, seq=event.seq)], None, by=POLICY)
    because = (
        f"approved by policy, with no person: a review (${risk.review_usd}) costs no less than "
        f"the expected harm ({risk.p_error} of ${risk.harm_usd})"
    )
    move(run, branch, outcome, run.node(branch).edges[outcome], because, by=POLICY)
