"""Pages for eval runs, comparisons, stored cases and suggested corrections."""

import json
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import OuterRef, Subquery
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import NoReverseMatch, reverse
from django.views.decorators.http import require_POST, require_safe

from audit.evals.cases import Case, add_thread, has_outcome, remove_case, suggested_corrections
from audit.evals.checks import Verdict
from audit.evals.reports import CHANGES, Comparison, by_case
from audit.models import EvalCase, EvalRun
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.models import Thread
from workflow.web.pagination import paginate, paginate_list
from workflow.web.permissions import ADMIN, OPERATOR, THREAD_READERS, has_role, open_content, requires

RUNS_TO_CHOOSE_FROM = 50
CASE_EDITORS = (OPERATOR, ADMIN)


def tab_counts(tab: str) -> dict[str, Any]:
    counts = {
        "runs": EvalRun.objects.count(),
        "cases": EvalCase.objects.count(),
        "offers": suggested_corrections().count(),
    }
    return {"tab": tab, "counts": counts}


@requires(*THREAD_READERS)
@require_safe
def runs(request: HttpRequest) -> HttpResponse:
    earlier = EvalRun.objects.filter(flow=OuterRef("flow"), id__lt=OuterRef("id")).order_by("-id")
    page = paginate(request, EvalRun.objects.annotate(previous=Subquery(earlier.values("id")[:1])), ["-id"])
    return render(request, "vidima/evals/runs.html", {"page": page, **tab_counts("runs")})


@requires(*THREAD_READERS)
@require_safe
def run(request: HttpRequest, run_id: int) -> HttpResponse:
    shown = get_object_or_404(EvalRun, pk=run_id)
    open_content(request, "eval_run", run=shown.id, flow=shown.flow)
    worst_first = list(reversed(Verdict))
    reports = sorted(
        by_case(shown, with_details=False).values(), key=lambda each: worst_first.index(Verdict(each.worst.verdict))
    )
    page = paginate_list(request, reports)
    others = [each for each in _runs_of(shown.flow) if each != shown]
    return render(request, "vidima/evals/run.html", {"run": shown, "page": page, "others": others})


@requires(*THREAD_READERS)
@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    before, after = (_run_in(request, side) for side in ("before", "after"))
    open_content(request, "eval_comparison", runs=[before.id, after.id], flow=after.flow)
    comparison = Comparison(before, after)
    only = request.GET["show"] if request.GET.get("show") in CHANGES else ""
    pairs = [pair for pair in comparison.pairs if only in ("", pair.change)]
    context = {
        "comparison": comparison,
        "page": paginate_list(request, pairs),
        "only": only,
        "choices": sorted({before, after, *_runs_of(after.flow)}, key=lambda each: -each.id),
    }
    return render(request, "vidima/evals/compare.html", context)


def _runs_of(flow: str) -> list[EvalRun]:
    return list(EvalRun.objects.filter(flow=flow).order_by("-id")[:RUNS_TO_CHOOSE_FROM])


def _run_in(request: HttpRequest, side: str) -> EvalRun:
    try:
        return get_object_or_404(EvalRun, pk=int(request.GET.get(side, "")))
    except ValueError:
        raise Http404 from None


@requires(*THREAD_READERS)
@require_safe
def cases(request: HttpRequest) -> HttpResponse:
    open_content(request, "eval_cases")
    page = paginate(request, EvalCase.objects.all(), ["-id"])
    rows = [(row, Case.model_validate_json(row.line)) for row in page.rows]
    return render(request, "vidima/evals/cases.html", {"page": page, "rows": rows, **tab_counts("cases")})


@requires(*THREAD_READERS)
@require_safe
def offers(request: HttpRequest) -> HttpResponse:
    open_content(request, "eval_offers")
    page = paginate(request, suggested_corrections(), ["-closed_at", "id"])
    return render(
        request,
        "vidima/evals/offers.html",
        {"page": page, "may_edit_cases": _may_edit_cases(request), **tab_counts("offers")},
    )


@requires(*THREAD_READERS)
@require_safe
def case(request: HttpRequest, case_id: int) -> HttpResponse:
    row = get_object_or_404(EvalCase, pk=case_id)
    open_content(request, "eval_case", case=row.id, flow=row.flow)
    context = {
        "row": row,
        "case": Case.model_validate_json(row.line),
        "raw": json.loads(row.line),
        "has_thread": row.thread_id and Thread.objects.filter(pk=row.thread_id).exists(),
        "may_edit_cases": _may_edit_cases(request),
    }
    return render(request, "vidima/evals/case.html", context)


@requires(*CASE_EDITORS)
@require_POST
def add(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread = get_object_or_404(Thread, pk=thread_id)
    try:
        row = add_thread(thread.id, by=Actor.of(request.user), correction="correction" in request.POST)
    except Refused as refusal:
        messages.warning(request, str(refusal))
        return redirect("vidima_workflow:thread", thread.id)
    messages.success(request, f"Saved. The next eval run of {row.flow} includes this case.")
    return redirect("vidima_evals:case", row.id)


@requires(*CASE_EDITORS)
@require_POST
def remove(request: HttpRequest, case_id: int) -> HttpResponse:
    remove_case(row := get_object_or_404(EvalCase, pk=case_id), by=Actor.of(request.user))
    messages.success(request, f"The case {row.name} was removed.")
    return redirect("vidima_evals:cases")


def thread_action(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if thread.erased_at or not has_outcome(thread.status, thread.cause) or not _may_edit_cases(request):
        return None
    try:
        address = reverse("vidima_evals:add", args=[thread.id])
    except NoReverseMatch:  # a host site may leave these pages out
        return None
    saved = EvalCase.objects.filter(thread_id=thread.id).values_list("id", flat=True).first()
    return {"address": address, "saved": saved, "is_offered": suggested_corrections().filter(thread=thread).exists()}


def _may_edit_cases(request: HttpRequest) -> bool:
    return has_role(request, *CASE_EDITORS)
