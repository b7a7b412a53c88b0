"""What reviewers do with a request: decide it, and edit its subject. Pages, commands and the API call these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from uuid import UUID

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction
from django.db.models import Subquery

from review.evidence import content_of
from review.learning import record_finding
from review.models import WITHDRAWN, Decision, Notice, ReviewRequest
from review.notifications import post
from review.passkeys import Signature
from review.ranking import rank_near_expiry
from workflow.actions import decide_gate
from workflow.definition.graph import GateSpec
from workflow.errors import Refused
from workflow.machine import gates
from workflow.machine.chain import EventRecord
from workflow.machine.decisions import DecisionInput, NotOpen
from workflow.machine.enums import Actor, Kind, Outcome
from workflow.machine.items import ItemChanges
from workflow.machine.wording import sentence
from workflow.models import Thread
from workflow.signing.envelopes import unverified_statement
from workflow.signing.passkeys import PASSKEY
from workflow.store import clock
from workflow.store.queries import graph_with
from workflow.store.transaction import lock_free_threads
from workflow.web.permissions import roles_of

_RAISED_PER_RUN = 2_000

UNCLAIMED: dict[str, Any] = {"claimant": None, "claimed_until": None}


ANSWERS = (Outcome.APPROVED, Outcome.CHANGES, Outcome.REJECTED)
TOKEN = "token"

_DID = {
    Outcome.APPROVED: "approved",
    Outcome.REJECTED: "rejected",
    Outcome.CHANGES: "requested changes",
    Outcome.EDITED: "edited the subject",
}


class NotAllowed(Refused):
    """The account is closed or lacks the gate's role, or the gate takes no answer from a program."""


def decide(
    request: ReviewRequest,
    *,
    by: AbstractBaseUser,
    outcome: str,
    manifest_digest: str,
    comment: str = "",
    authenticated: str,
    passkey: Signature | None = None,
    items: ItemChanges | None = None,
) -> Decision:
    """Sign `by`'s answer to the manifest that they saw, and move the thread. Raises `Refused` and changes nothing.

    An approval with changed `items` is recorded as an edit, if the gate's rules ask for a new request.
    """
    if outcome not in ANSWERS and not (items and outcome == Outcome.EDITED):
        raise Refused("Choose one of Approve, Request changes and Reject.")
    with _as_reviewer(request, by, authenticated) as actor:
        if (outcome == Outcome.APPROVED or items) and (fault := content_of(request).fault):
            raise Refused(f"This cannot be approved: {fault}.")
        decision_input = DecisionInput(
            by=actor,
            outcome=Outcome(outcome),
            manifest_digest=manifest_digest,
            comment=comment,
            authenticated=PASSKEY if passkey else authenticated,
            items=items or ItemChanges(),
            comment_salt=passkey.comment_salt if passkey else None,
            claims={PASSKEY: passkey.assertion.model_dump(), "signed_in": authenticated} if passkey else {},
        )
        event = decide_gate(request.thread_id, request.seq, decision_input)
        return record_decision(request, event)


def edit(
    request: ReviewRequest,
    *,
    by: AbstractBaseUser,
    subject: object,
    manifest_digest: str,
    comment: str = "",
    authenticated: str,
) -> Decision:
    """Replace the subject. This closes the request, and a new one opens once the new subject has been checked."""
    with _as_reviewer(request, by, authenticated) as actor:
        decision_input = DecisionInput(
            by=actor,
            outcome=Outcome.EDITED,
            manifest_digest=manifest_digest,
            comment=comment,
            authenticated=authenticated,
            edit=subject,
        )
        event = decide_gate(request.thread_id, request.seq, decision_input)
        return record_decision(request, event)


def record_decision(request: ReviewRequest, event: EventRecord) -> Decision:
    """Write the rows for a person's `gate.voted` or `gate.decided` event, in the transaction that wrote the event."""
    decision = decision_from(event, request.id)
    decision.save(force_insert=True)
    if decision.final:
        request.status, request.closed_at, request.rises_at = decision.outcome, event.at, None
        record_finding(request, event)
        request.changed_items = event.data.get("items")
    else:
        request.bar(event.actor)  # the next vote must come from someone else
    # An approval also bars its author at the gates that `&` joins to this one.
    partners = gates.partners(graph_with(request.manifest.fingerprint), request.gate)
    affected = {"thread_id": request.thread_id} if partners else {"id": request.id}
    ReviewRequest.objects.waiting().filter(roster_digest__isnull=False, **affected).update(roster_digest=None)
    request.claimant = request.claimed_until = None
    request.save(
        update_fields=["status", "closed_at", "changed_items", "rises_at", "barred", "claimant", "claimed_until"]
    )
    return decision


def decision_from(event: EventRecord, request_id: UUID | Subquery) -> Decision:
    envelope = event.data["envelope"]  # an expiry has none
    statement = unverified_statement(envelope) if envelope else {"authenticated": ""}
    return Decision(
        request_id=cast(UUID, request_id),
        seq=event.seq,
        outcome=event.data["outcome"],
        final=event.kind == Kind.GATE_DECIDED,
        actor=event.actor,
        actor_name=event.actor_name,
        authenticated=statement["authenticated"],
        signed_in=statement.get("signed_in") or statement["authenticated"],
        comment_ref=event.data["comment_ref"],
        decided_at=event.at,
    )


def gate_of(request: ReviewRequest) -> GateSpec:
    return graph_with(request.thread.definition_at(seq=request.seq).pk).gate(request.gate)


@contextmanager
def _as_reviewer(request: ReviewRequest, by: AbstractBaseUser, authenticated: str) -> Iterator[Actor]:
    """One transaction, in which `by` may answer and the request is open."""
    actor = Actor.of(by)
    with transaction.atomic():
        # Roles are read under the thread's lock, so a role that was removed while waiting for the lock counts.
        lock_thread(request.thread_id)
        gate = gate_of(request)
        if (role := gate.role or request.manifest.role) not in roles_of(by, request.flow):
            raise NotAllowed(f"Deciding this takes an active account with the role {role}.")
        if authenticated == TOKEN and not gate.allow_api:
            raise NotAllowed(f"{request.gate} is decided on the review page: its gate lacks allow_api=True.")
        request.refresh_from_db(fields=["status", "closed_at", "changed_items", "rises_at", "barred"])
        if not request.is_open:
            raise NotOpen(_how_it_closed(request, actor))
        yield actor


def _how_it_closed(request: ReviewRequest, asker: Actor) -> str:
    if request.status == WITHDRAWN:
        thread = Thread.objects.get(id=request.thread_id)
        if thread.version != request.manifest.version:
            return f"This request's thread was moved to version {thread.version}, so your answer was not recorded."
        return f"This request was withdrawn, so your answer was not recorded. {sentence(thread.ending_reason)}".strip()
    if request.status == Outcome.EXPIRED:
        return "This request has expired, so your answer was not recorded."
    final = request.decisions.get(final=True)
    did = _DID[Outcome(final.outcome)]
    if final.actor == asker.id:
        return f"You already {did}, and that decision stands."
    return f"{final.actor_name or final.actor} {did} first, so your answer was not recorded."


def raise_expiring() -> None:
    """Move requests that are near expiry to the head of the queue, and remind their reviewers."""
    due = ReviewRequest.objects.filter(rises_at__lte=clock.now())
    # One thread can have more requests than a run takes, so those of locked threads are left out first.
    free = lock_free_threads(due.order_by().values_list("thread_id", flat=True).distinct()[:_RAISED_PER_RUN])
    for request in due.filter(thread_id__in=free).defer("search_text")[:_RAISED_PER_RUN]:
        assert request.expires_at is not None
        # Another sweeper may have raised it, and closing a request clears the time too.
        still_due = ReviewRequest.objects.filter(id=request.id, rises_at__isnull=False)
        with transaction.atomic():
            is_ours = lock_free_threads([request.thread_id])
            if is_ours and still_due.update(rises_at=None, rank=rank_near_expiry(request.expires_at)):
                post(Notice.Kind.EXPIRING, request)


def lock_thread(thread_id: UUID) -> None:
    """Call first in a transaction. The engine locks a thread before its requests and unknown outcomes."""
    Thread.objects.select_for_update().values("id").get(id=thread_id)
