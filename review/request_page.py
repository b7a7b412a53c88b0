"""A request's page, and the answer that is posted to it."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_safe

from review.access import own_request, requires_reviewer, visible_to
from review.comments import with_comments
from review.decisions import decide
from review.dossier import dossier_of
from review.models import Decision, Request
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.rules.decisions import NotOpen
from workflow.rules.words import Outcome
from workflow.web.htmx import from_htmx, page_or_part
from workflow.web.roles import THREAD_READERS, person_in, roles_in
from workflow.web.signing_in import signed_in_by

_EARLIER_SHOWN = 5


@requires_reviewer
@require_http_methods(["GET", "HEAD", "POST"])
def request_page(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    if request.method != "POST":
        return _show(request, review)
    comment = request.POST.get("comment", "").replace("\r\n", "\n")
    try:
        decide(
            review,
            by=person_in(request),
            outcome=request.POST.get("outcome", ""),
            manifest_digest=request.POST.get("manifest_digest", ""),
            comment=comment,
            authenticated=signed_in_by(request),
        )
    except Refused as refusal:
        status = 409 if isinstance(refusal, NotOpen) else 422
        return _show(request, review, status=status, refusal=str(refusal), typed=comment)
    if from_htmx(request):
        return _show(request, review, answered=True)
    return redirect(reverse("vidima_review:request", args=[review.id]) + "#decision")


@requires_reviewer
@require_safe
def standing(request: HttpRequest, request_id: UUID) -> HttpResponse:
    """Polled by an open page. The form is not part of it, so a comment that is being typed stays as it is."""
    review = own_request(request, request_id)
    context = {"review": review, "decisions": with_comments(review.thread, review.decisions.all())}
    return render(request, "vidima/review/standing.html", context)


def _show(request: HttpRequest, review: Request, *, status: int = 200, **outcome: Any) -> HttpResponse:
    me, thread = Actor.of(request.user), review.thread
    decisions = with_comments(thread, review.decisions.all())
    asks = review.is_open and all(decision.actor != me.id for decision, _ in decisions)
    earlier = Decision.objects.filter(
        request__thread=thread, request__gate=review.gate, request__role=review.role, seq__lt=review.seq, final=True
    )
    waiting = visible_to(request).waiting().exclude(decisions__actor=me.id).order_by("opened_at", "id")
    context = {
        "review": review,
        "dossier": dossier_of(review),
        "decisions": decisions,
        "earlier": with_comments(thread, earlier.order_by("-seq")[:_EARLIER_SHOWN]),
        "asks": asks,
        "offers_changes": Outcome.CHANGES in thread.definition.graph.nodes[review.gate].edges,
        # htmx redraws the form alone, which must go on answering for the page that is on the screen around it.
        "shown_digest": request.POST.get("manifest_digest", "") if from_htmx(request) else review.manifest.digest,
        "draft_key": f"comment:{me.id}:{review.id}",
        "next_request": None if asks else waiting.first(),
        "may_read_thread": not roles_in(request).isdisjoint(THREAD_READERS),
        **outcome,
    }
    return page_or_part(request, "vidima/review/request.html", "vidima/review/decision.html", context, status=status)
