"""A person's answer to an open gate: who may give it, what is signed, and where it leads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workflow.definition.graph import EFFECTS, Change, NodeKind, Verb
from workflow.definition.reach import reach, targets_if_approved
from workflow.definition.stored_json import Json
from workflow.errors import Refused, Unverified
from workflow.machine import gates
from workflow.machine.blobs import BlobRecord
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Kind, Outcome, Phase, Priority, checked_comment
from workflow.machine.gates import close_gate, request_of
from workflow.machine.items import ItemChanges, always_asks_again, check_changes
from workflow.machine.patches import pack, path_of
from workflow.machine.reasons import Code, Explanation
from workflow.machine.repairs import done_since
from workflow.machine.state import BranchRecord, Counters, Edit, ThreadState, Vote
from workflow.machine.transitions import move
from workflow.machine.wording import sentence
from workflow.signing.canonical import sha256
from workflow.signing.envelopes import sign
from workflow.signing.passkeys import PASSKEY, check_statement

DECIDED_BY = {
    Outcome.APPROVED: Code.APPROVED_BY,
    Outcome.REJECTED: Code.REJECTED_BY,
    Outcome.CHANGES: Code.CHANGES_BY,
    Outcome.EDITED: Code.EDITED_BY,
}


class NotOpen(Refused):
    """The request was decided, withdrawn or expired before this answer came."""


@dataclass(frozen=True, kw_only=True)
class DecisionInput:
    by: Actor
    authenticated: str
    outcome: Outcome
    manifest_digest: str
    comment: str = ""
    comment_salt: bytes | None = None  # chosen beforehand where a passkey has signed the comment's digest
    edit: Any = None  # with EDITED: the new subject, which must be a stored JSON value by the time of `decide`
    items: ItemChanges = field(default_factory=ItemChanges)  # with APPROVED or EDITED, at a `per_item` gate
    claims: Mapping[str, Any] = field(default_factory=dict)  # further facts to sign


def decide(state: ThreadState, opened: int, decision_input: DecisionInput) -> EventRecord:
    """Answer the request that the `gate.opened` event with seq `opened` made."""
    branch = open_branch(state, opened)
    request, gate, changeset = request_of(branch), state.graph.gate(branch.node), state.changeset
    about_items: dict[str, Any] = {}
    if changes := decision_input.items:
        subject = gates.subject_of(state, opened)
        decision_input = _with_changed_items(state, branch, decision_input, subject)
    by, outcome, comment = decision_input.by, decision_input.outcome, _check_input(state, branch, decision_input)
    if changes:
        about_items["items"], edits = changes.claim(state.thread.id, subject, decision_input.comment_salt)
        changeset.blobs += filter(None, [edits])

    comment_ref = _put_comment(state, comment, decision_input.comment_salt) if comment else None
    patch = _patch(state, branch, decision_input)
    patch_ref = changeset.put_blob(pack([patch])) if patch else None
    edit_rules = (
        gates.rules_of(state, branch, _approvals_cancelled_by_edit(state, branch))
        if outcome == Outcome.EDITED or changes
        else None
    )
    statement = changeset.statement(
        "decision",
        by,
        role=request.role or gate.role or "",
        authenticated=decision_input.authenticated,
        manifest=request.digest,
        outcome=outcome,
        comment_ref=comment_ref,
        patch_ref=patch_ref,
        **({"quorums": edit_rules.quorums} if edit_rules and outcome == Outcome.EDITED else {}),
        **about_items,
        **decision_input.claims,
    )
    try:
        check_statement(statement)
    except Unverified as fault:
        raise Refused(f"Nothing was recorded: {fault}.") from None
    is_final = outcome != Outcome.APPROVED or len(request.votes) + 1 >= request.quorum
    data = {"opened": opened, "gate": branch.node, "outcome": outcome, "comment_ref": comment_ref, **about_items}
    kind = Kind.GATE_DECIDED if is_final else Kind.GATE_VOTED
    event = changeset.append(kind, by, {**data, "envelope": sign(statement, state.keys())})
    vote = Vote(actor=by.id, name=by.name, seq=event.seq)
    if not is_final:
        request.votes.append(vote)
        state.save_branch(branch)
        return event

    votes = [*request.votes, vote] if outcome == Outcome.APPROVED else [vote]
    state.current_step(branch).output_ref = patch_ref
    if edit_rules:
        _note_edit(branch.state.counters, gate.subject, opened, edit_rules, decision_input)
    close_gate(state, branch, outcome, votes, comment_ref, by=by)
    branch.state.counters.gate_results[branch.node].items = about_items.get("items")
    branch.state.counters.person_decided()
    branch.priority = Priority.URGENT
    because = Explanation(DECIDED_BY[outcome](*(each.name for each in votes)), comment)
    if outcome == Outcome.EDITED:
        _after_edit(state, branch, because, by=by)
    else:
        move(state, branch, outcome, state.node(branch).edges[outcome], because, by=by)
    return event


def open_branch(state: ThreadState, opened: int) -> BranchRecord:
    if (branch := branch_with_request(state, opened)) is None:
        raise NotOpen("This request is no longer open.")
    if state.is_due(branch):
        raise NotOpen("This request has expired.")
    return branch


def branch_with_request(state: ThreadState, opened: int) -> BranchRecord | None:
    for event in state.loader.events_at([opened]) if state.unloaded else ():
        if event.kind == Kind.GATE_OPENED:
            state.branch(path_of(event.data["manifest"]["place"]))
    return next((branch for branch in state.loaded(Phase.REVIEW) if request_of(branch).seq == opened), None)


def _with_changed_items(
    state: ThreadState, branch: BranchRecord, decision_input: DecisionInput, subject: Json
) -> DecisionInput:
    """The answer with the list that results. An approval becomes an edit if that list needs a new request."""
    changes = decision_input.items
    if decision_input.outcome not in (Outcome.APPROVED, Outcome.EDITED):
        raise Refused("Items are rejected or edited with an approval. Any other answer is about the whole request.")
    check_changes(state.graph, branch.node, subject, changes)
    decision_input = replace(decision_input, edit=changes.apply(subject))
    manifest = gates.manifest_of(state, request_of(branch).seq)
    asks_again = changes.changes_rules or always_asks_again(state.graph, manifest, has_edits=bool(changes.edited))
    if decision_input.outcome == Outcome.EDITED or not (asks_again or _approvals_cancelled_by_edit(state, branch)):
        return decision_input
    # A passkey has signed an approval, which this no longer is. An edit needs no passkey.
    claims = {name: claim for name, claim in decision_input.claims.items() if name != PASSKEY}
    authenticated = claims.pop("signed_in", decision_input.authenticated)
    return replace(decision_input, outcome=Outcome.EDITED, authenticated=authenticated, claims=claims)


def _check_input(state: ThreadState, branch: BranchRecord, decision_input: DecisionInput) -> str:
    """Refuse an answer that the gate cannot take, or return its comment."""
    request, gate, outcome = request_of(branch), state.graph.gate(branch.node), decision_input.outcome
    if decision_input.manifest_digest != request.digest:
        raise Refused("This answer was given for something other than what is now up for review. Read it again.")
    offered = (
        gate.editable or decision_input.items
        if outcome == Outcome.EDITED
        else outcome in DECIDED_BY and outcome in state.node(branch).edges
    )
    if not offered:
        raise Refused(f"{branch.node} does not take that answer.")
    if outcome == Outcome.EDITED and not decision_input.items:
        if gate.per_item and decision_input.edit is None:
            raise Refused("Nothing is changed yet.")
        gates.check_members(state, branch.node, request.seq, decision_input.edit)
    if outcome == Outcome.EDITED or decision_input.items:
        _check_partners_can_approve(state, branch)
    if outcome == Outcome.APPROVED:
        if (gate.passkey or request.passkey) and decision_input.authenticated != PASSKEY:
            raise Refused(f"Approving at {branch.node} takes a passkey.")
        if why := why_barred(state, branch, decision_input.by):
            raise Refused(f"You {sentence(why)}, so someone else must approve.")
    needed_for = {
        Outcome.REJECTED: "Rejecting",
        Outcome.CHANGES: "Requesting changes",
        Outcome.APPROVED: "Approving against policy" if request.against_policy else None,
    }.get(outcome) or ("Rejecting an item" if decision_input.items.rejected else None)
    return checked_comment(decision_input.comment, needed_for=needed_for, noun="comment")


def why_barred(state: ThreadState, branch: BranchRecord, actor: Actor) -> str | None:
    """The stored reason why this person may not approve, if there is one."""
    request = request_of(branch)
    if any(vote.actor == actor.id for vote in request.votes):
        return Code.ALREADY_APPROVED()
    for gate, vote in gates.partner_votes(state, branch):
        if vote.actor == actor.id:
            return Code.APPROVED_AT_PARTNER(gate)
    return request.barred.get(actor.id)


def _put_comment(state: ThreadState, comment: str, salt: bytes | None) -> str:
    if salt is None:
        return state.changeset.put_blob(comment)
    body = comment.encode()
    state.changeset.blobs.append(BlobRecord(chain=state.thread.id, digest=sha256(salt + body), salt=salt, body=body))
    return state.changeset.blobs[-1].digest


def _patch(state: ThreadState, branch: BranchRecord, decision_input: DecisionInput) -> Change | None:
    gate = state.graph.gate(branch.node)
    if decision_input.outcome == Outcome.EDITED or decision_input.items:
        is_local = state.graph.fields[gate.subject].rule == "local"
        return Change(Verb.SET_LOCAL if is_local else Verb.SET, gate.subject, decision_input.edit)
    if decision_input.outcome == Outcome.CHANGES and gate.feedback:
        return Change(Verb.APPEND, gate.feedback, [decision_input.comment])
    return None


def _approvals_cancelled_by_edit(state: ThreadState, branch: BranchRecord) -> list[str]:
    """The partner gates whose approvals an edit here would cancel, earliest first."""
    gate_results = branch.state.counters.gate_results
    standing = (
        name
        for name in gates.partners(state.graph, branch.node) & gate_results.keys()
        if gate_results[name].outcome == Outcome.APPROVED and not gate_results[name].used
    )
    return sorted(standing, key=lambda name: gate_results[name].opened)


def _check_partners_can_approve(state: ThreadState, branch: BranchRecord) -> None:
    """An edited subject needs their approval too. Going back for it must repeat no effect."""
    refusal = "{} would have to approve this change too, and {}."
    if partner := _partner_out_of_reach(state, branch):
        raise Refused(refusal.format(partner, "the thread cannot go there from here"))
    for partner in _approvals_cancelled_by_edit(state, branch)[:1]:
        place = gates.manifest_of(state, branch.state.counters.gate_results[partner].opened).place
        if acted := [step.node for step in done_since(state, branch, place) if step.kind in (*EFFECTS, NodeKind.CALL)]:
            raise Refused(refusal.format(partner, f"{acted[0]} would then run a second time"))


def _partner_out_of_reach(state: ThreadState, branch: BranchRecord) -> str | None:
    """A gate that an edited subject would not come to, if no effect ahead could then run.

    It is in a parallel branch, or another effect has used its approval.
    """
    graph, gate = state.graph, state.graph.gate(branch.node)
    starts = _approvals_cancelled_by_edit(state, branch)[:1] or [branch.node]
    starts += filter(graph.is_gate, graph.nodes[gate.recheck].edges.values() if gate.recheck else ())
    missed = []
    for effect in graph.unlocked_by(branch.node):
        ahead = reach(graph, starts, targets_if_approved, until=[effect.name])
        if any(effect.name in targets_if_approved(graph.nodes[name]) for name in ahead):
            missed += [set(together) - ahead for together in effect.approval]
    return min(set().union(*missed)) if missed and all(missed) else None


def _note_edit(counters: Counters, subject: str, opened: int, rules: Edit, decision_input: DecisionInput) -> None:
    """Whoever only rejects items is not an editor."""
    changes = decision_input.items
    rules.rejected_items = tuple(sorted(set(changes.rejected)))
    counters.note_edit(subject, opened, rules, [decision_input.by.id] if changes.edited or not changes else [])


def _after_edit(state: ThreadState, branch: BranchRecord, because: Explanation, *, by: Actor) -> None:
    gate, counters = state.graph.gate(branch.node), branch.state.counters
    del counters.gate_results[branch.node]

    # A partner gate approved the old subject, so the round starts again at the earliest of them.
    cancelled = _approvals_cancelled_by_edit(state, branch)
    for name in cancelled:
        del counters.gate_results[name]
    back_to = cancelled[0] if cancelled else branch.node
    move(state, branch, Outcome.EDITED, gate.recheck or back_to, because, by=by)
    if gate.recheck:
        branch.state.visit.rechecking_for = back_to
