"""A filtered, paged list of threads, for the dashboard and for other pages."""

from collections import Counter
from typing import Any

from django.db.models import Count, QuerySet
from django.http import HttpRequest

from workflow.models import Call, Definition, Thread
from workflow.rules.words import Status
from workflow.web.gists import gists
from workflow.web.paging import paginate
from workflow.web.stuck import STUCK, stuck


def flow_names() -> list[str]:
    return list(Definition.objects.order_by("flow").values_list("flow", flat=True).distinct())


def of_flow(flow: str) -> QuerySet[Thread]:
    """All threads, for no name."""
    if not flow:
        return Thread.objects.all()
    return Thread.objects.filter(flow=flow) if flow in flow_names() else Thread.objects.none()


def counts_by_version() -> dict[Definition, Counter[str]]:
    """Every stored version, with its threads by status. One index holds all that this reads."""
    versions = Definition.objects.defer("description").order_by("flow", "-version").in_bulk()
    counts = {version: Counter[str]() for version in versions.values()}
    for fingerprint, status, count in Thread.objects.values_list("definition", "status").annotate(count=Count("*")):
        if fingerprint in versions:
            counts[versions[fingerprint]][status] = count
    return counts


def thread_list(request: HttpRequest, *, flow: str | None = None) -> dict[str, Any]:
    """The context of `vidima/threads/list.html`, filtered by `?status=`, `?flow=` and `?version=`."""
    status, version = request.GET.get("status", ""), request.GET.get("version", "")
    flow = request.GET.get("flow", "") if flow is None else flow
    versions = counts_by_version()
    chosen = [each for each in versions if flow in ("", each.flow) and version in ("", str(each.version))]
    counts = sum((versions[each] for each in chosen), Counter[str]())

    threads = Thread.objects.all() if chosen else Thread.objects.none()
    if chosen and flow:
        threads = threads.filter(flow=flow)
    if chosen and version:
        threads = threads.filter(definition__in=chosen)
    if status == STUCK:
        threads = stuck(threads)
    elif status:
        threads = threads.filter(status=status) if counts[status] else threads.none()
    return rows_of(request, threads) | {
        "counts": [(each.value, counts[each]) for each in Status],
        "total": counts.total(),
        "versions": versions,
        "status": status,
        "version": version,
        "flow": flow,
        "flow_names": list(dict.fromkeys(each.flow for each in versions)),
    }


def rows_of(request: HttpRequest, threads: QuerySet[Thread]) -> dict[str, Any]:
    page = paginate(request, threads, ["-created_at", "-id"])
    about = gists(page.rows)
    nominal = with_stand_in(page.rows)
    return {"page": page, "rows": [(thread, about.get(thread.id, "")) for thread in page.rows], "stand_in": nominal}


def with_stand_in(threads: list[Thread]) -> set[Any]:
    """The ids of those whose cost is nominal."""
    return set(Call.objects.filter(thread__in=threads, stand_in=True).values_list("thread", flat=True))
