"""A doubt's page, and what is posted to it."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from review.reconcile import actions
from review.reconcile.findings import Findings, side_by_side
from review.reconcile.models import Doubt
from review.reconcile.output import OutputForm
from workflow.engine.code import code_of
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.rules.words import Answer
from workflow.running.discrepancies import DiffersFromApproval
from workflow.web.htmx import from_htmx
from workflow.web.roles import ADMIN, person_in, requires
from workflow.web.signing_in import signed_in_by
from workflow.web.typed_text import typed_text

# The names of this page's own controls start with an underscore, as no field's can.


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def doubt_page(request: HttpRequest, doubt_id: UUID) -> HttpResponse:
    doubt = _doubt(doubt_id)
    if request.method != "POST" or _adds_or_removes_a_row(request):
        return _show(request, doubt)
    seen = request.POST.get("_late_results", "")
    try:
        actions.refuse_if_settled(doubt)
        actions.settle(
            doubt,
            by=person_in(request),
            authenticated=signed_in_by(request),
            answer=request.POST.get("_answer", ""),
            reason=typed_text(request, "_reason"),
            output=_output(request, doubt),
            acknowledged="_acknowledged" in request.POST,
            differs=request.POST.get("_differs", ""),
            late_results_seen=int(seen) if seen.isdecimal() and len(seen) < 10 else 0,
        )
    except Refused as refusal:
        return _show(request, doubt, refusal)
    return redirect("vidima_reconcile:doubt", doubt.id)


@requires(ADMIN)
@require_safe
def news(request: HttpRequest, doubt_id: UUID) -> HttpResponse:
    """Polled by an open page. The form is not part of it, so what is being typed stays as it is."""
    doubt = _doubt(doubt_id)
    return render(request, "vidima/reconcile/news.html", {"doubt": doubt, "findings": Findings(doubt), "polled": True})


@requires(ADMIN)
@require_POST
def probe(request: HttpRequest, doubt_id: UUID) -> HttpResponse:
    doubt = _doubt(doubt_id)
    try:
        actions.ask_probe(doubt, by=person_in(request))
    except Refused as refusal:
        if not from_htmx(request):
            return _show(request, doubt, refusal)
    return redirect("vidima_reconcile:news" if from_htmx(request) else "vidima_reconcile:doubt", doubt.id)


@requires(ADMIN)
@require_POST
def clear_alarm(request: HttpRequest, doubt_id: UUID) -> HttpResponse:
    doubt = _doubt(doubt_id)
    try:
        actions.clear_alarms(doubt, by=person_in(request), reason=typed_text(request, "_reason"))
    except Refused as refusal:
        return _show(request, doubt, refusal)
    return redirect("vidima_reconcile:doubt", doubt.id)


def _doubt(doubt_id: UUID) -> Doubt:
    return get_object_or_404(Doubt.objects.select_related("thread__definition"), id=doubt_id)


def _adds_or_removes_a_row(request: HttpRequest) -> bool:
    return "_add" in request.POST or "_remove" in request.POST


def _output(request: HttpRequest, doubt: Doubt) -> dict[str, Any] | None:
    writes = doubt.thread.definition.graph.nodes[doubt.node].writes
    if request.POST.get("_answer") != Answer.HAPPENED or not writes:
        return None
    fields = code_of(doubt.thread).fields
    form = OutputForm([fields[name] for name in writes], request.POST, None)
    if not form.is_valid():
        raise Refused("The output is not complete or not valid. See the notes beside its fields.")
    return form.values


def _show(request: HttpRequest, doubt: Doubt, refusal: Refused | None = None) -> HttpResponse:
    findings = Findings(doubt)
    answer = request.POST.get("_answer", "")
    overtaken = isinstance(refusal, actions.Overtaken)
    form = None
    if findings.flow and doubt.is_open:
        fields = [findings.flow.fields[name] for name in findings.node.writes]
        form = OutputForm(fields, request.POST if answer == Answer.HAPPENED else None, findings.reported)
    context = {
        "doubt": doubt,
        "findings": findings,
        "form": form,
        "answer": answer,
        "typed": typed_text(request, "_reason"),
        "refusal": refusal,
        "draft_key": f"reason:{Actor.of(request.user).id}:{doubt.id}",
        "next_doubt": None if doubt.is_open else Doubt.objects.waiting().order_by("opened_at", "id").first(),
    }
    if isinstance(refusal, DiffersFromApproval):
        context |= {"discrepancies": side_by_side(refusal.discrepancies), "confirmation": refusal.digest}
    return render(request, "vidima/reconcile/doubt.html", context, status=409 if overtaken else 422 if refusal else 200)
