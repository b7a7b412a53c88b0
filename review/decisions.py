"""Deciding a request. Pages, commands and the API all come through here."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction

from review.dossier import dossier_of
from review.locking import lock_thread
from review.models import WITHDRAWN, Decision, Request
from review.passkeys import Signature
from workflow.definition.graph import GateSpec
from workflow.engine.deciding import decide_gate
from workflow.engine.definitions import graph_with
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.rules.decisions import DID, Ballot, NotOpen
from workflow.rules.words import Outcome
from workflow.signing.passkeys import PASSKEY
from workflow.web.roles import roles_of

ANSWERS = (Outcome.APPROVED, Outcome.CHANGES, Outcome.REJECTED)
TOKEN = "token"


class NotAllowed(Refused):
    """The account is closed or lacks the gate's role, or the gate takes no answer from a program."""


def decide(
    request: Request,
    *,
    by: AbstractBaseUser,
    outcome: str,
    manifest_digest: str,
    comment: str = "",
    authenticated: str,
    passkey: Signature | None = None,
) -> Decision:
    """Sign `by`'s answer to the manifest that they saw, and move the thread. Raises `Refused` and changes nothing."""
    if outcome not in ANSWERS:
        raise Refused("Choose one of Approve, Request changes and Reject.")
    with _as_reviewer(request, by, authenticated) as actor:
        if outcome == Outcome.APPROVED and (fault := dossier_of(request).fault):
            raise Refused(f"This cannot be approved: {fault}.")
        ballot = Ballot(
            by=actor,
            outcome=Outcome(outcome),
            manifest_digest=manifest_digest,
            comment=comment,
            authenticated=PASSKEY if passkey else authenticated,
            comment_salt=passkey.comment_salt if passkey else None,
            claims={PASSKEY: passkey.assertion.model_dump(), "signed_in": authenticated} if passkey else {},
        )
        return request.decisions.get(seq=decide_gate(request.thread_id, request.seq, ballot).seq)


def edit(
    request: Request,
    *,
    by: AbstractBaseUser,
    subject: object,
    manifest_digest: str,
    comment: str = "",
    authenticated: str,
) -> Decision:
    """Put a new version in the subject's place. That closes this request; another opens once it has been checked."""
    with _as_reviewer(request, by, authenticated) as actor:
        ballot = Ballot(
            by=actor,
            outcome=Outcome.EDITED,
            manifest_digest=manifest_digest,
            comment=comment,
            authenticated=authenticated,
            edit=subject,
        )
        return request.decisions.get(seq=decide_gate(request.thread_id, request.seq, ballot).seq)


def gate_of(request: Request) -> GateSpec:
    return graph_with(request.thread.definition_id).gate(request.gate)


@contextmanager
def _as_reviewer(request: Request, by: AbstractBaseUser, authenticated: str) -> Iterator[Actor]:
    """One transaction, in which `by` may answer and the request is open. `review.announcements` writes the rows."""
    actor = Actor.of(by)
    with transaction.atomic():
        # Roles are read under the thread's lock, so that one taken away during the wait for it counts.
        lock_thread(request.thread_id)
        gate = gate_of(request)
        if gate.role not in roles_of(by):
            raise NotAllowed(f"Deciding this takes an active account with the role {gate.role}.")
        if authenticated == TOKEN and not gate.allow_api:
            raise NotAllowed(f"{request.gate} is decided on the review page: its gate lacks allow_api=True.")
        request.refresh_from_db(fields=["status", "closed_at"])
        if not request.is_open:
            raise NotOpen(_how_it_closed(request, actor))
        yield actor
        request.refresh_from_db(fields=["status", "closed_at", "claimant", "claimed_until"])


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
