"""A person's answer to an open gate: who may give it, what is signed, and where it leads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workflow.errors import Refused, Unverified
from workflow.rules import approvals, edits
from workflow.rules.actors import Actor
from workflow.rules.gates import close_gate, request_of
from workflow.rules.memory import Vote
from workflow.rules.movement import move
from workflow.rules.patches import Change, Verb, pack
from workflow.rules.records import BlobRecord, BranchRecord, EventRecord
from workflow.rules.remarks import checked_remark
from workflow.rules.run import Run
from workflow.rules.words import Kind, Outcome, Phase
from workflow.signing.canonical import sha256
from workflow.signing.envelopes import sign
from workflow.signing.passkeys import PASSKEY, check_statement

DID = {
    Outcome.APPROVED: "approved",
    Outcome.REJECTED: "rejected",
    Outcome.CHANGES: "requested changes",
    Outcome.EDITED: "edited the subject",
}


class NotOpen(Refused):
    """The request was decided, withdrawn or expired before this answer came."""


@dataclass(frozen=True, kw_only=True)
class Ballot:
    by: Actor
    authenticated: str
    outcome: Outcome
    manifest_digest: str
    comment: str = ""
    comment_salt: bytes | None = None  # chosen beforehand where a passkey has signed the comment's digest
    edit: Any = None  # with EDITED: the new subject, which must be a stored JSON value by the time of `decide`
    claims: Mapping[str, Any] = field(default_factory=dict)  # further facts to sign


def decide(run: Run, opened: int, ballot: Ballot) -> EventRecord:
    """Answer the request that the `gate.opened` event with seq `opened` made."""
    branch = open_branch(run, opened)
    request, gate, journal = request_of(branch), run.graph.gate(branch.node), run.journal
    by, outcome, comment = ballot.by, ballot.outcome, _check_ballot(run, branch, ballot)

    comment_ref = _keep_comment(run, comment, ballot.comment_salt) if comment else None
    patch = _patch(run, branch, ballot)
    patch_ref = journal.keep(pack([patch])) if patch else None
    kept = edits.rules_of(run, branch, _lapsing(run, branch)) if outcome == Outcome.EDITED else None
    statement = journal.statement(
        "decision",
        by,
        role=gate.role,
        authenticated=ballot.authenticated,
        manifest=request.digest,
        outcome=outcome,
        comment_ref=comment_ref,
        patch_ref=patch_ref,
        **({"quorums": kept.quorums} if kept else {}),
        **ballot.claims,
    )
    try:
        check_statement(statement)
    except Unverified as fault:
        raise Refused(f"Nothing was recorded: {fault}.") from None
    is_final = outcome != Outcome.APPROVED or len(request.votes) + 1 >= request.quorum
    data = {"opened": opened, "gate": branch.node, "outcome": outcome, "comment_ref": comment_ref}
    kind = Kind.GATE_DECIDED if is_final else Kind.GATE_VOTED
    event = journal.append(kind, by, {**data, "envelope": sign(statement, run.keys())})
    vote = Vote(actor=by.id, name=by.name, seq=event.seq)
    if not is_final:
        request.votes.append(vote)
        run.save_branch(branch)
        return event

    votes = [*request.votes, vote] if outcome == Outcome.APPROVED else [vote]
    run.current_step(branch).output_ref = patch_ref
    close_gate(run, branch, outcome, votes, comment_ref, by=by)
    branch.memory.counters.person_decided()
    branch.bulk = False  # what a person set off does not queue behind a batch
    because = f"{' and '.join(each.name for each in votes)} {DID[outcome]}" + (f": {comment}" if comment else "")
    if kept:
        branch.memory.counters.edits.setdefault(gate.subject, {})[opened] = kept
        _after_edit(run, branch, because, by=by)
    else:
        move(run, branch, outcome, run.node(branch).edges[outcome], because, by=by)
    return event


def open_branch(run: Run, opened: int) -> BranchRecord:
    for branch in run.in_phase(Phase.REVIEW):
        if request_of(branch).seq == opened:
            if run.is_due(branch):
                raise NotOpen("This request has expired.")
            return branch
    raise NotOpen("This request is no longer open.")


def _check_ballot(run: Run, branch: BranchRecord, ballot: Ballot) -> str:
    """Refuse an answer that the gate cannot take, or return its comment."""
    request, gate, outcome = request_of(branch), run.graph.gate(branch.node), ballot.outcome
    if ballot.manifest_digest != request.digest:
        raise Refused("This answer was given for something other than what is now up for review. Read it again.")
    offered = gate.editable if outcome == Outcome.EDITED else outcome in DID and outcome in run.node(branch).edges
    if not offered:
        raise Refused(f"{branch.node} does not take that answer.")
    if outcome == Outcome.EDITED:
        edits.check_members(run, branch.node, request.seq, ballot.edit)
    if outcome == Outcome.APPROVED:
        if (gate.passkey or request.passkey) and ballot.authenticated != PASSKEY:
            raise Refused(f"Approving at {branch.node} takes a passkey.")
        if why := why_barred(run, branch, ballot.by):
            raise Refused(f"You {why}, so someone else must approve.")
    needed_for = {
        Outcome.REJECTED: "Rejecting",
        Outcome.CHANGES: "Requesting changes",
        Outcome.APPROVED: "Approving against policy" if request.against_policy else None,
    }
    return checked_remark(ballot.comment, needed_for=needed_for.get(outcome), noun="comment")


def why_barred(run: Run, branch: BranchRecord, actor: Actor) -> str | None:
    """Why this person may not approve, as words that follow "You"."""
    request = request_of(branch)
    if any(vote.actor == actor.id for vote in request.votes):
        return "have already approved this"
    for gate, vote in approvals.partner_votes(run, branch):
        if vote.actor == actor.id:
            return f"approved this at {gate}"
    return request.barred.get(actor.id)


def _keep_comment(run: Run, comment: str, salt: bytes | None) -> str:
    if salt is None:
        return run.journal.keep(comment)
    body = comment.encode()
    run.journal.blobs.append(BlobRecord(chain=run.thread.id, digest=sha256(salt + body), salt=salt, body=body))
    return run.journal.blobs[-1].digest


def _patch(run: Run, branch: BranchRecord, ballot: Ballot) -> Change | None:
    gate = run.graph.gate(branch.node)
    if ballot.outcome == Outcome.EDITED:
        is_local = run.graph.fields[gate.subject].rule == "local"
        return Change(Verb.SET_LOCAL if is_local else Verb.SET, gate.subject, ballot.edit)
    if ballot.outcome == Outcome.CHANGES and gate.feedback:
        return Change(Verb.APPEND, gate.feedback, [ballot.comment])
    return None


def _lapsing(run: Run, branch: BranchRecord) -> list[str]:
    """The partner gates whose approvals an edit here would lapse, earliest first."""
    verdicts = branch.memory.counters.verdicts
    standing = (
        name
        for name in approvals.partners(run.graph, branch.node) & verdicts.keys()
        if verdicts[name].outcome == Outcome.APPROVED and not verdicts[name].used
    )
    return sorted(standing, key=lambda name: verdicts[name].opened)


def _after_edit(run: Run, branch: BranchRecord, because: str, *, by: Actor) -> None:
    gate, counters = run.graph.gate(branch.node), branch.memory.counters
    counters.editors[gate.subject] = sorted({by.id, *counters.editors.get(gate.subject, ())})
    del counters.verdicts[branch.node]

    # A partner gate approved the old subject, so the round starts again at the earliest of them.
    lapsed = _lapsing(run, branch)
    for name in lapsed:
        del counters.verdicts[name]
    back_to = lapsed[0] if lapsed else branch.node
    move(run, branch, Outcome.EDITED, gate.recheck or back_to, because, by=by)
    if gate.recheck:
        branch.memory.visit.rechecking_for = back_to
