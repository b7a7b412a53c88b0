"""`/review/`: what waits for this person's roles, oldest first, and what has been closed."""

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from review.access import requires_reviewer, visible_to
from workflow.web.gists import gists
from workflow.web.htmx import page_or_part
from workflow.web.paging import paginate


def count_waiting(request: HttpRequest) -> int:
    return visible_to(request).waiting().count()


@requires_reviewer
@require_safe
def queue(request: HttpRequest) -> HttpResponse:
    closed = request.GET.get("show") == "closed"
    requests = visible_to(request).select_related("thread")
    if closed:
        page = paginate(request, requests.filter(closed_at__isnull=False), ["-closed_at", "-id"])
    else:
        page = paginate(request, requests.waiting(), ["opened_at", "id"])
    about = gists([row.thread for row in page.rows])
    context = {
        "page": page,
        "rows": [(row, about.get(row.thread_id, "")) for row in page.rows],
        "stand_in": any(row.stand_in for row in page.rows),
        "closed": closed,
        "waiting": count_waiting(request),
    }
    return page_or_part(request, "vidima/review/queue.html", "vidima/review/queue_live.html", context)
