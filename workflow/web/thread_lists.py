"""A filtered, paged list of threads, for the dashboard and for other apps' pages."""

from typing import Any

from django.db.models import Count, Exists, OuterRef
from django.http import HttpRequest

from workflow.models import Call, Definition, Thread
from workflow.rules.words import Status
from workflow.web.gists import gists
from workflow.web.paging import paginate


def thread_list(request: HttpRequest) -> dict[str, Any]:
    """The context of `vidima/threads/list.html`, filtered by `?status=` and `?flow=`."""
    flow_names = list(Definition.objects.order_by("flow").values_list("flow", flat=True).distinct())
    status, flow = request.GET.get("status", ""), request.GET.get("flow", "")

    threads = Thread.objects.all()
    if flow:
        threads = threads.filter(flow=flow) if flow in flow_names else threads.none()
    counts = dict(threads.values_list("status").annotate(count=Count("*")))
    if status:
        threads = threads.filter(status=status) if status in counts else threads.none()

    stand_in = Exists(Call.objects.filter(thread=OuterRef("pk"), stand_in=True))
    page = paginate(request, threads.annotate(stand_in=stand_in), ["-created_at", "-id"])
    about = gists(page.rows)
    return {
        "page": page,
        "rows": [(thread, about.get(thread.id, "")) for thread in page.rows],
        "stand_in": any(vars(thread)["stand_in"] for thread in page.rows),
        "counts": [(each.value, counts.get(each, 0)) for each in Status],
        "total": sum(counts.values()),
        "status": status,
        "flow": flow,
        "flow_names": flow_names,
    }
