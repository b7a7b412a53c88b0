"""Runs, their reports and comparisons."""

from typing import Any

from django.core.paginator import Paginator
from django.db.models import OuterRef, Subquery
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from audit.evals.judging import Verdict
from audit.evals.library import offered
from audit.evals.reports import CHANGES, Comparison, by_case
from audit.models import EvalCase, EvalRun
from workflow.web.content_access import open_content
from workflow.web.paging import PAGE_SIZE, paginate
from workflow.web.roles import THREAD_READERS, requires

RUNS_TO_CHOOSE_FROM = 50


def tab_counts(tab: str) -> dict[str, Any]:
    counts = {"runs": EvalRun.objects.count(), "cases": EvalCase.objects.count(), "offers": offered().count()}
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
    open_content(request, "eval_run", run=shown.id)
    worst_first = list(reversed(Verdict))
    reports = sorted(
        by_case(shown, with_details=False).values(), key=lambda each: worst_first.index(Verdict(each.worst.verdict))
    )
    page = Paginator(reports, PAGE_SIZE).get_page(request.GET.get("page"))
    others = [each for each in _runs_of(shown.flow) if each != shown]
    return render(request, "vidima/evals/run.html", {"run": shown, "page": page, "others": others})


@requires(*THREAD_READERS)
@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    before, after = (_run_in(request, side) for side in ("before", "after"))
    open_content(request, "eval_comparison", runs=[before.id, after.id])
    comparison = Comparison(before, after)
    only = request.GET["show"] if request.GET.get("show") in CHANGES else ""
    pairs = [pair for pair in comparison.pairs if only in ("", pair.change)]
    context = {
        "comparison": comparison,
        "page": Paginator(pairs, PAGE_SIZE).get_page(request.GET.get("page")),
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
