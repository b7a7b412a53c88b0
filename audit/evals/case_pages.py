"""The stored cases, the corrections that offer themselves, and the button on a thread's page."""

import json
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import NoReverseMatch, reverse
from django.views.decorators.http import require_POST, require_safe

from audit.evals import library
from audit.evals.case import Case
from audit.evals.from_threads import AT_REST
from audit.evals.pages import tab_counts
from audit.models import EvalCase
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.web.content_access import open_content
from workflow.web.paging import paginate
from workflow.web.roles import ADMIN, OPERATOR, THREAD_READERS, has_role, requires

KEEPERS = (OPERATOR, ADMIN)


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
    page = paginate(request, library.offered(), ["-closed_at", "id"])
    return render(
        request, "vidima/evals/offers.html", {"page": page, "may_keep": _may_keep(request), **tab_counts("offers")}
    )


@requires(*THREAD_READERS)
@require_safe
def case(request: HttpRequest, case_id: int) -> HttpResponse:
    row = get_object_or_404(EvalCase, pk=case_id)
    open_content(request, "eval_case", case=row.id)
    context = {
        "row": row,
        "case": Case.model_validate_json(row.line),
        "raw": json.loads(row.line),
        "has_thread": row.thread_id and Thread.objects.filter(pk=row.thread_id).exists(),
        "may_keep": _may_keep(request),
    }
    return render(request, "vidima/evals/case.html", context)


@requires(*KEEPERS)
@require_POST
def add(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread = get_object_or_404(Thread, pk=thread_id)
    try:
        row = library.add_thread(thread.id, by=Actor.of(request.user), correction="correction" in request.POST)
    except Refused as refusal:
        messages.warning(request, str(refusal))
        return redirect("vidima_workflow:thread", thread.id)
    messages.success(request, f"Saved. The next eval run of {row.flow} includes this case.")
    return redirect("vidima_evals:case", row.id)


@requires(*KEEPERS)
@require_POST
def remove(request: HttpRequest, case_id: int) -> HttpResponse:
    library.remove_case(row := get_object_or_404(EvalCase, pk=case_id), by=Actor.of(request.user))
    messages.success(request, f"The case {row.name} was removed.")
    return redirect("vidima_evals:cases")


def thread_action(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if thread.erased_at or thread.status not in AT_REST or not _may_keep(request):
        return None
    try:
        address = reverse("vidima_evals:add", args=[thread.id])
    except NoReverseMatch:  # a host site may leave these pages out
        return None
    saved = EvalCase.objects.filter(thread_id=thread.id).values_list("id", flat=True).first()
    return {"address": address, "saved": saved, "is_offered": library.offered().filter(thread=thread).exists()}


def _may_keep(request: HttpRequest) -> bool:
    return has_role(request, *KEEPERS)
