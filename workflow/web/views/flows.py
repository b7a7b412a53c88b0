"""`/flows/`: each flow with its graph, versions, budgets and threads, and the forms to pause, resume and move."""

from collections import Counter
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.safestring import mark_safe
from django.views.decorators.http import require_http_methods, require_safe

from workflow.actions import pause_flow, resume_flow
from workflow.definition.graph import Graph
from workflow.drawing import draw
from workflow.errors import FlowError, Refused, Unverified
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import LIVE, Actor, Phase, Status
from workflow.models import Branch, Definition, Pause
from workflow.money import from_nanos
from workflow.moves import THREADS_NAMED, Mover, Report
from workflow.runtime.registry import flow_with, flows, load_problems, newest_flows
from workflow.store import blobs, clock
from workflow.store.queries import DatabaseDayLedger, code_for, graph_with, refusal_of, thread_uuid
from workflow.text import count_of
from workflow.web.http import from_htmx, page_or_part, typed_text
from workflow.web.permissions import (
    ADMIN,
    OPERATOR,
    THREAD_READERS,
    grants_in,
    has_role,
    open_content,
    requires,
    signed_in_by,
)
from workflow.web.views import dashboard
from workflow.web.views.dashboard import counts_by_version, flow_names, overview, thread_list

THREADS_PER_REQUEST = 200  # previewed or moved

_PHASE_LABELS = {
    Phase.READY: "queued",
    Phase.QUEUED: "waiting for a place",
    Phase.RUNNING: "running",
    Phase.REVIEW: "in review",
    Phase.WAITING: "waiting",
    Phase.RECONCILE: "to be reconciled",
}


@dataclass(frozen=True)
class Version:
    number: int
    fingerprint: str
    counts: Counter[str]

    @property
    def live(self) -> int:
        return sum(self.counts[status] for status in LIVE)

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def is_loaded(self) -> bool:
        return code_for(self.fingerprint) is not None


@requires(*THREAD_READERS)
@require_safe
def flow_list(request: HttpRequest) -> HttpResponse:
    paused = set(Pause.objects.values_list("flow", flat=True))
    rows = []
    for name, versions in _versions(counts_by_version()).items():
        counts = sum((version.counts for version in versions), Counter[str]())
        shown = [version for version in versions if version.live or version is versions[0]]
        figures = {
            "live": sum(each.live for each in versions),
            "failed": counts[Status.FAILED],
            "total": counts.total(),
        }
        team = grants_in(request).flow_teams.get(name)
        rows.append({"name": name, "team": team, "versions": shown, "paused": name in paused, **figures})
    return render(request, "vidima/operations/flows.html", {"flows": rows, **_problems()})


@requires(*THREAD_READERS)
@require_safe
def flow_page(request: HttpRequest, name: str) -> HttpResponse:
    listed = thread_list(request, flow=name)
    if not (versions := _versions(listed["versions"]).get(name)):
        raise Http404
    open_content(request, "threads", flow=name)
    shown = next((each for each in versions if str(each.number) == listed["version"]), versions[0])
    graph = graph_with(shown.fingerprint)
    pause = Pause.objects.filter(flow=name).first()
    context = listed | overview(listed) | _budgets(graph) | {"flow_versions": versions, "shown": shown}
    context |= {"pause": pause, "pause_reason": _pause_reason(pause), "is_operator": has_role(request, OPERATOR)}
    context |= {"may_start": context["is_operator"] and name in newest_flows(), "one_flow": True}
    context["may_move"] = has_role(request, ADMIN) and name in newest_flows()
    context["whereabouts"] = dashboard.cached(
        ("where", shown.fingerprint), lambda: _branches_by_node(name, shown), rows=shown.live
    )
    if not from_htmx(request):
        context |= {"picture": mark_safe(draw(graph)), **_problems(name)}
    return page_or_part(request, "vidima/operations/flow.html", "vidima/operations/flow_live.html", context)


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def switch_flow(request: HttpRequest, name: str, verb: str) -> HttpResponse:
    if name not in flow_names() and name not in newest_flows():
        raise Http404
    reason = typed_text(request, "reason")
    refusal = ""
    if request.method == "POST":
        try:
            (pause_flow if verb == "pause" else resume_flow)(name, by=Actor.of(request.user), reason=reason)
        except Refused as refused:
            refusal = str(refused)
        else:
            dashboard.clear_cache()
            messages.success(request, f"{name} is {verb}d.")
            return redirect("vidima_workflow:flow", name)
    context = {"flow": name, "verb": verb, "reason": reason, "refusal": refusal}
    return render(request, "vidima/operations/switch.html", context, status=422 if refusal else 200)


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def move(request: HttpRequest, name: str, version: int) -> HttpResponse:
    """A request moves some of the threads, and its answer is a form that the browser sends at once for the next."""
    if name not in flow_names() or version >= 2**31:
        raise Http404
    given = request.POST if request.method == "POST" else request.GET
    context: dict[str, Any] = {"flow": name, "version": version, "with_failed": bool(given.get("failed"))}
    context["reason"] = typed_text(request, "reason")
    try:
        mover = Mover(name, version, with_failed=context["with_failed"])
    except (Refused, FlowError) as refused:
        return render(request, "vidima/operations/move.html", context | {"refusal": str(refused)}, status=422)
    context["target"] = mover.flow.graph
    if request.method == "POST":
        try:
            return _move_some(request, mover, context)
        except (Refused, FlowError) as refused:
            context["refusal"] = str(refused)
    previewed = list(mover.threads()[:THREADS_PER_REQUEST])
    context |= {"total": mover.threads().count(), "previewed": len(previewed), **_groups(mover.preview(previewed))}
    return render(request, "vidima/operations/move.html", context, status=422 if "refusal" in context else 200)


def _move_some(request: HttpRequest, mover: Mover, context: dict[str, Any]) -> HttpResponse:
    if request.POST.get("fingerprint") != mover.flow.graph.fingerprint:
        raise Refused("The flow has changed since this page was opened. Read the preview again.")
    threads, name = mover.threads(), mover.flow.name
    if after := request.POST.get("after"):
        threads = threads.filter(id__gt=thread_uuid(after))
    ids = list(threads[: THREADS_PER_REQUEST + 1])
    by, authenticated = Actor.of(request.user), signed_in_by(request)
    report = mover.move(ids[:THREADS_PER_REQUEST], by=by, authenticated=authenticated, reason=context["reason"])
    dashboard.clear_cache()
    earlier = request.POST.get("moved", "")
    moved = report.moved_count + (int(earlier) if earlier.isdecimal() and len(earlier) < 10 else 0)
    if len(ids) > THREADS_PER_REQUEST:
        progress = {"moved": moved, "after": ids[-2], "remaining": mover.threads().filter(id__gt=ids[-2]).count()}
        return render(request, "vidima/operations/move.html", context | progress)
    messages.success(request, f"Moved {count_of(moved, 'thread')} to version {mover.flow.version}.")
    preview = request.path + ("?failed=on" if context["with_failed"] else "")  # it says why any were left
    url = preview if mover.threads().exists() else reverse("vidima_workflow:flow", args=[name])
    return HttpResponse(headers={"HX-Redirect": url}) if from_htmx(request) else redirect(url)


def _groups(report: Report) -> dict[str, Any]:
    def listed(groups: dict[str, list[UUID]]) -> list[tuple[str, int, list[UUID]]]:
        return [(text, len(ids), ids[:THREADS_NAMED]) for text, ids in groups.items()]

    return {"movable": listed(report.moved), "left": listed(report.left)}


def _problems(name: str | None = None) -> dict[str, Any]:
    """An import's error may quote the code's own data, so only its file is named."""
    refusals = (refusal_of(flow) for flow in flows() if name in (None, flow.name))
    return {"refusals": [each.splitlines() for each in refusals if each], "unloaded": list(load_problems())}


def _versions(stored: dict[Definition, Counter[str]]) -> dict[str, list[Version]]:
    """Each flow's versions, newest first: the stored ones, and those that are only loaded in this process."""
    known = {(flow.name, flow.version): Version(flow.version, flow.graph.fingerprint, Counter()) for flow in flows()}
    totals: dict[tuple[str, int], Counter[str]] = {}
    for each in sorted(stored, key=lambda each: each.created_at):  # a version is drawn by its latest definition
        totals.setdefault(key := (each.flow, each.version), Counter()).update(stored[each])
        known[key] = Version(each.version, each.pk, totals[key])
    by_flow: dict[str, list[Version]] = {}
    for name, number in sorted(known):
        by_flow.setdefault(name, []).insert(0, known[name, number])
    return by_flow


def _branches_by_node(name: str, version: Version) -> list[tuple[str, str, int]]:
    definitions = Definition.objects.filter(flow=name, version=version.number)
    branches = Branch.objects.filter(
        thread__definition__in=definitions, thread__status__in=LIVE, phase__in=_PHASE_LABELS
    )
    counts = branches.values_list("node", "phase").annotate(count=Count("*")).order_by("-count", "node")
    return [(node, _PHASE_LABELS[Phase(phase)], count) for node, phase, count in counts]


def _budgets(graph: Graph) -> dict[str, Any]:
    code = flow_with(graph.fingerprint)
    budgets: dict[str, Any] = {"budget": code.budget if code else None}
    if graph.daily_nanos is not None:
        day = DatabaseDayLedger().read(graph.name, f"{clock.now():%Y-%m-%d}")
        budgets["daily"] = {"usd": from_nanos(graph.daily_nanos), "spent": from_nanos(day.spent_nanos)}
    return budgets


def _pause_reason(pause: Pause | None) -> str:
    try:
        return blobs.read_text(INSTALLATION, pause.reason_ref) if pause else ""
    except Unverified:
        return ""
