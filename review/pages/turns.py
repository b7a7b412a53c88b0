"""Who is on what: claiming, releasing, handing over, and taking the next request."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from review import claims
from review.access import own_request, requires_reviewer
from review.models import Request
from review.pages import filters
from review.people.accounts import holding
from workflow.errors import Refused
from workflow.web.roles import person_in

GOES_ON = "vidima_goes_on_after_deciding"  # in the session: whether deciding opens the next request


@requires_reviewer
@require_POST
def take_next(request: HttpRequest, request_id: UUID | None = None) -> HttpResponse:
    past = own_request(request, request_id) if request_id else None
    skipping = past if past and past.is_open else None
    if following := claims.take_next(filters.filtered(request), by=person_in(request), past=skipping):
        request.session.setdefault(GOES_ON, True)  # this person is working through the queue
        return redirect(filters.address(request, "request", following))
    messages.info(request, "No other request here is free for you to approve.")
    return redirect(filters.address(request, "queue"))


@requires_reviewer
@require_POST
def claim(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    person = person_in(request)
    try:
        if "release" in request.POST:
            claims.release(review, by=person)
        elif "to" in request.POST:
            claims.hand_over(review, by=person, to=_colleague(review, request.POST["to"]))
            messages.success(request, f"Handed {str(review.thread_id)[:8]} to {request.POST['to']}.")
            return redirect(filters.address(request, "queue"))
        else:
            seen = review.holder if review.holder and str(review.holder.pk) == request.POST.get("from") else None
            claims.claim(review, by=person, taking_from=seen)
    except Refused as refusal:
        messages.warning(request, str(refusal))
    return redirect(filters.address(request, "request", review))


def _colleague(review: Request, name: str) -> Any:
    for person in holding(review.role):
        if person.get_username() == name:
            return person
    raise Refused(f"Choose someone who has the role {review.role}.")
