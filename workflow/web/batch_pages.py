"""`/batches/`: their progress, cost, rows and results."""

from typing import Any
from uuid import UUID

from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_GET, require_http_methods, require_safe

from workflow.batches.cancelling import cancel_batch
from workflow.batches.orders import SECONDS_IN_REQUEST, carry_out
from workflow.batches.progress import EXPIRED, STANDINGS, standing
from workflow.batches.result_files import export_results
from workflow.batches.results import why_not_started
from workflow.errors import Refused
from workflow.health import check_health
from workflow.models import Batch, Pause
from workflow.models.batch import RowState
from workflow.rules.actors import Actor
from workflow.web import reuse
from workflow.web.content_access import open_content
from workflow.web.gists import gists
from workflow.web.htmx import page_or_part
from workflow.web.overview import progress_shown
from workflow.web.paging import paginate
from workflow.web.roles import OPERATOR, THREAD_READERS, has_role, requires
from workflow.web.thread_lists import with_stand_in
from workflow.web.typed_text import typed_text

MEDIA_TYPES = {
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv; charset=utf-8",
    "jsonl": "application/jsonl",
}


@requires(*THREAD_READERS)
@require_safe
def batch_list(request: HttpRequest) -> HttpResponse:
    open_content(request, "batches")  # a file's name is content
    page = paginate(request, Batch.objects.all(), ["-created_at", "-id"], size=20)
    context = {"page": page, "batches": progress_shown(page.rows), "may_start": has_role(request, OPERATOR)}
    return page_or_part(request, "vidima/batches/list.html", "vidima/batches/list_live.html", context)


@requires(*THREAD_READERS)
@require_safe
def batch_page(request: HttpRequest, batch_id: UUID) -> HttpResponse:
    batch = get_object_or_404(Batch, id=batch_id)
    status = request.GET.get("status", "")
    open_content(request, "batch", batch=str(batch.id))
    rows = batch.rows.select_related("thread").defer("held")
    if status in STANDINGS:
        state = RowState.STARTED if status == EXPIRED else status
        shown = Q(thread__status=status, state=RowState.STARTED) | Q(thread=None, state=state)
        rows = rows.filter(Q(state=state) if state == RowState.REPEATED else shown)
    page = paginate(request, rows, ["line"])
    threads = [row.thread for row in page.rows if row.thread]
    about = gists(threads)
    (progress,) = progress_shown([batch])
    context: dict[str, Any] = {
        "batch": batch,
        "progress": progress,
        "page": page,
        "rows": [
            (row, standing(row.state, row.thread.status), about.get(row.thread.id))
            if row.thread
            else (row, standing(row.state, None), why_not_started(row))
            for row in page.rows
        ],
        "stand_in": with_stand_in(threads),
        "status": status,
        "health": check_health() if progress.status in ("running", "cancelling") else [],
        "pauses": Pause.objects.filter(flow=batch.flow) if progress.is_open else [],
        "may_cancel": has_role(request, OPERATOR) and progress.is_open and not batch.cancelled_at,
    }
    return page_or_part(request, "vidima/batches/batch.html", "vidima/batches/batch_live.html", context)


@requires(*THREAD_READERS)
@require_GET
def batch_results(request: HttpRequest, batch_id: UUID, kind: str) -> StreamingHttpResponse:
    batch = get_object_or_404(Batch, id=batch_id)
    if kind not in MEDIA_TYPES:
        raise Http404
    disposition = content_disposition_header(True, f"{batch.flow}-{batch.id.hex[:8]}-results.{kind}")
    parts = export_results(batch, kind, by=Actor.of(request.user))
    return StreamingHttpResponse(parts, content_type=MEDIA_TYPES[kind], headers={"Content-Disposition": disposition})


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def batch_cancel(request: HttpRequest, batch_id: UUID) -> HttpResponse:
    batch = get_object_or_404(Batch, id=batch_id)
    refusal = ""
    reason = typed_text(request, "reason")
    if request.method == "POST" and not batch.cancelled_at:
        try:
            carry_out(cancel_batch(batch, by=Actor.of(request.user), reason=reason), seconds=SECONDS_IN_REQUEST)
        except Refused as refused:
            refusal = str(refused)
        reuse.forget()
        batch.refresh_from_db()
    if batch.cancelled_at:
        return redirect("vidima_workflow:batch", batch.id)
    context = {"batch": batch, "reason": reason, "refusal": refusal}
    return render(request, "vidima/batches/cancel.html", context, status=422 if refusal else 200)
