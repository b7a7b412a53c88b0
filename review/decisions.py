"""Deciding a request. Pages, commands and the API all come through here."""

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction

from review.dossier import dossier_of
from review.models import WITHDRAWN, Decision, Request
from workflow.engine.deciding import decide_gate
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.rules.decisions import DID, NotOpen
from workflow.rules.words import Outcome
from workflow.web.roles import roles_of

ANSWERS = (Outcome.APPROVED, Outcome.CHANGES, Outcome.REJECTED)


class NotAllowed(Refused):
    """The account is closed, or lacks the gate's role."""


def decide(
    request: Request,
    *,
    by: AbstractBaseUser,
    outcome: str,
    manifest_digest: str,
    comment: str = "",
    authenticated: str,
) -> Decision:
    """Sign `by`'s answer to the manifest that they saw, and move the thread. Raises `Refused` and changes nothing."""
    if outcome not in ANSWERS:
        raise Refused("Choose one of Approve, Request changes and Reject.")
    actor = Actor.of(by)
    with transaction.atomic():
        # Roles are read under the thread's lock, so that one taken away during the wait for it counts.
        Thread.objects.select_for_update().values("id").get(id=request.thread_id)
        if request.manifest.role not in roles_of(by):
            raise NotAllowed(f"Deciding this takes an active account with the role {request.manifest.role}.")
        request.refresh_from_db(fields=["status", "closed_at"])
        if not request.is_open:
            raise NotOpen(_how_it_closed(request, actor))
        if outcome == Outcome.APPROVED and (fault := dossier_of(request).fault):
            raise Refused(f"This cannot be approved: {fault}.")
        event = decide_gate(
            request.thread_id,
            request.seq,
            by=actor,
            outcome=outcome,
            manifest_digest=manifest_digest,
            authenticated=authenticated,
            comment=comment,
        )
        request.refresh_from_db(fields=["status", "closed_at"])
        return request.decisions.get(seq=event.seq)


def _how_it_closed(request: Request, asker: Actor) -> str:
    if request.status == WITHDRAWN:
        thread = Thread.objects.get(id=request.thread_id)
        return f"This request was withdrawn, so your answer was not recorded. {thread.ending_reason}".strip()
    if request.status == Outcome.EXPIRED:
        return "This request has expired, so your answer was not recorded."
    final = request.decisions.get(final=True)
    did = DID[Outcome(final.outcome)]
    if final.actor == asker.id:
        return f"You already {did}, and that decision stands."
    return f"{final.actor_name or final.actor} {did} first, so your answer was not recorded."
