"""`/audit/readings/`: which auditor read or exported content, and when."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from workflow.models import Event
from workflow.rules.chain import INSTALLATION
from workflow.web.content_access import CONTENT_EXPORTED, CONTENT_READ
from workflow.web.paging import paginate
from workflow.web.roles import AUDITORS, requires


@requires(*AUDITORS)
@require_safe
def readings(request: HttpRequest) -> HttpResponse:
    events = Event.objects.filter(chain=INSTALLATION, kind__in=[CONTENT_READ, CONTENT_EXPORTED])
    page = paginate(request, events, ["-seq"])
    rows = [(event, event.kind == CONTENT_EXPORTED, _threads_of(event)) for event in page.rows]
    return render(request, "vidima/audit/readings.html", {"page": page, "rows": rows})


def _threads_of(event: Event) -> list[str]:
    return [event.data["thread"]] if "thread" in event.data else event.data.get("threads", [])
