"""A request's page, and the answer that is posted to it."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from review import claims, passkeys
from review.access import own_request, requires_reviewer
from review.comments import with_comments
from review.decisions import decide, gate_of
from review.dossier import dossier_of
from review.models import Request
from review.pages import filters
from review.pages.turns import GOES_ON
from review.people.accounts import holding
from review.people.factors import passkeys_of
from review.ranking import Stake
from review.rounds import next_round, rounds_before
from workflow.engine.deciding import why_barred
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.rules.decisions import NotOpen
from workflow.rules.words import Outcome
from workflow.web.content_access import may_read_content
from workflow.web.htmx import from_htmx, go_to, page_or_part
from workflow.web.roles import has_role, person_in
from workflow.web.signing_in import signed_in_by
from workflow.web.statuses import look_of
from workflow.web.typed_text import typed_text


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def request_page(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    person = person_in(request)
    if request.method != "POST":
        return _show(request, review)
    goes_on = "go_on" in request.POST
    signed = request.POST.get("passkey")
    if request.session.get(GOES_ON, False) != goes_on:  # or every decision would write the session
        request.session[GOES_ON] = goes_on
    try:
        signature = passkeys.read_signature(signed, by=person) if signed else None
        decision = decide(
            review, by=person, authenticated=signed_in_by(request), passkey=signature, **_posted_answer(request)
        )
    except Refused as refusal:
        status = 409 if isinstance(refusal, NotOpen) else 422
        return _show(request, review, status=status, refusal=str(refusal), typed=typed_text(request, "comment"))
    if goes_on and (following := claims.take_next(filters.filtered(request), by=person)):
        messages.success(request, f"{look_of(decision.outcome).word}: {str(review.thread_id)[:8]}. Here is the next.")
        onward = go_to(request, filters.address(request, "request", following))
        onward["Vidima-Decided"] = "true"  # the page may now drop its copy of the comment
        return onward
    if from_htmx(request):
        return _show(request, review, answered=True)
    return redirect(filters.address(request, "request", review) + "#decision")


@requires_reviewer
@require_POST
def challenge(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Takes the answer's form before it is sent, and gives what a passkey is to sign for it."""
    review = own_request(request, request_id)
    try:
        return JsonResponse(passkeys.prepare(review, by=person_in(request), **_posted_answer(request)))
    except Refused as refusal:
        return JsonResponse({"refusal": str(refusal)}, status=422)


@requires_reviewer
@require_safe
def standing(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Polled by an open page. The form is not part of it, so a comment that is being typed stays as it is."""
    review = own_request(request, request_id)
    context = {"review": review, "decisions": with_comments(review.thread, review.decisions.all()), "at_desk": True}
    return render(request, "vidima/review/standing.html", context)


def _posted_answer(request: HttpRequest) -> dict[str, Any]:
    posted = {name: request.POST.get(name, "") for name in ("outcome", "manifest_digest")}
    return posted | {"comment": typed_text(request, "comment")}


def _show(request: HttpRequest, review: Request, *, status: int = 200, **outcome: Any) -> HttpResponse:
    person = person_in(request)
    thread = review.thread
    dossier = dossier_of(review)
    me = Actor.of(person)
    decisions = with_comments(thread, review.decisions.all())
    asks = review.is_open and all(decision.actor != me.id for decision, _ in decisions)
    later = None if review.is_open else next_round(review)
    context = {
        "review": review,
        "gate": gate_of(review),
        "dossier": dossier,
        "stake": Stake.of(review.manifest.risk),
        "decisions": decisions,
        "rounds": rounds_before(review, dossier),
        "later": later if later and has_role(request, later.role) else None,
        "asks": asks,
        "barred": why_barred(thread, review.gate, review.seq, me) if asks else None,
        "lacks_passkey": asks and review.manifest.passkey and not passkeys_of(person),
        "offers_changes": Outcome.CHANGES in thread.definition.graph.nodes[review.gate].edges,
        "colleagues": holding(review.role).exclude(pk=person.pk) if review.is_open else [],
        # htmx redraws the form alone, which must go on answering for the page that is on the screen around it.
        "shown_digest": request.POST.get("manifest_digest", "") if from_htmx(request) else review.manifest.digest,
        "draft_key": f"comment:{me.id}:{review.id}",
        "goes_on": request.session.get(GOES_ON, False),
        "carried": filters.carried(request),
        "may_read_thread": may_read_content(request),
        "at_desk": True,
        **outcome,
    }
    return page_or_part(request, "vidima/review/request.html", "vidima/review/decision.html", context, status=status)
