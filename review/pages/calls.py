"""The prompt and the raw reply behind a subject or a piece of evidence."""

from uuid import UUID

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from review.access import own_request, requires_reviewer
from workflow.web.call_texts import refs_of, sections_of
from workflow.web.htmx import page_or_part
from workflow.web.remarks import remarks


@requires_reviewer
@require_safe
def call(request: HttpRequest, request_id: UUID, number: int) -> HttpResponse:
    review = own_request(request, request_id)
    # A reviewer may not read threads, so only the calls that this request names are theirs to see.
    if all(origin.call != number for origin in review.origins):
        raise Http404
    made = get_object_or_404(review.thread.calls, number=number)
    context = {
        "review": review,
        "call": made,
        "sections": sections_of(made, remarks(review.thread, refs_of(made).values())),
    }
    return page_or_part(request, "vidima/review/call.html", "vidima/review/call_texts.html", context)
