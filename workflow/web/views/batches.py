"""`/batches/`: upload a file, preview how it will be read, start it, and follow its progress and results."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse, QueryDict, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_GET, require_http_methods, require_safe
from pydantic_core import to_jsonable_python

from workflow.batches.actions import SECONDS_IN_REQUEST, cancel_batch, keep_upload, run_bulk_action, start_upload
from workflow.batches.readers.locales import COMMA, DAY_FIRST, MONTH_FIRST, POINT, YEAR_FIRST
from workflow.batches.readers.table import AmbiguousFormat, Conventions
from workflow.batches.repeats import ChoiceNeeded, find_repeats
from workflow.batches.results import EXPIRED, STANDINGS, export_results, standing, why_not_started
from workflow.batches.rows import CheckedFile, check_file
from workflow.config import config
from workflow.errors import FlowError, Refused
from workflow.health import check_health
from workflow.machine.enums import Actor
from workflow.models import Batch, Pause, Thread, Upload
from workflow.models.operations import RepeatChoice, RowState
from workflow.runtime.flow import Flow
from workflow.runtime.registry import flow_named, newest_flows
from workflow.store.outages import current_outages
from workflow.text import label
from workflow.web.http import page_or_part, typed_text
from workflow.web.pagination import paginate
from workflow.web.permissions import OPERATOR, THREAD_READERS, has_role, has_role_anywhere, open_content, requires
from workflow.web.views import dashboard
from workflow.web.views.dashboard import cached_progress, previews, with_stand_in

MEDIA_TYPES = {
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv; charset=utf-8",
    "jsonl": "application/jsonl",
}

COLUMN = "column."
ENCODINGS = [
    ("", "UTF-8"),
    ("cp1252", "Western (Windows-1252)"),
    ("utf-16", "UTF-16"),
    ("cp1250", "Central European (Windows-1250)"),
    ("cp1251", "Cyrillic (Windows-1251)"),
    ("cp1254", "Turkish (Windows-1254)"),
    ("mac-roman", "Western (old Mac)"),
    ("cp932", "Japanese (Shift JIS)"),
    ("gb18030", "Chinese (GB 18030)"),
    ("cp949", "Korean (Windows-949)"),
]

ROWS_SHOWN = 5
PROBLEMS_SHOWN = 50


@requires(*THREAD_READERS)
@require_safe
def batch_list(request: HttpRequest) -> HttpResponse:
    open_content(request, "batches")  # a file's name is content
    page = paginate(request, Batch.objects.all(), ["-created_at", "-id"], size=20)
    context = {"page": page, "batches": cached_progress(page.rows), "may_start": has_role_anywhere(request, OPERATOR)}
    return page_or_part(request, "vidima/batches/list.html", "vidima/batches/list_live.html", context)


@requires(*THREAD_READERS)
@require_safe
def batch_page(request: HttpRequest, batch_id: UUID) -> HttpResponse:
    batch = get_object_or_404(Batch, id=batch_id)
    status = request.GET.get("status", "")
    open_content(request, "batch", batch=str(batch.id), flow=batch.flow)
    rows = batch.rows.select_related("thread").defer("held")
    if status in STANDINGS:
        state = RowState.STARTED if status == EXPIRED else status
        shown = Q(thread__status=status, state=RowState.STARTED) | Q(thread=None, state=state)
        rows = rows.filter(Q(state=state) if state == RowState.REPEATED else shown)
    page = paginate(request, rows, ["line"])
    threads = [row.thread for row in page.rows if row.thread]
    about = previews(threads)
    (progress,) = cached_progress([batch])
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
        "provider_outages": current_outages() if progress.is_open else [],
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
            run_bulk_action(cancel_batch(batch, by=Actor.of(request.user), reason=reason), seconds=SECONDS_IN_REQUEST)
        except Refused as refused:
            refusal = str(refused)
        dashboard.clear_cache()
        batch.refresh_from_db()
    if batch.cancelled_at:
        return redirect("vidima_workflow:batch", batch.id)
    open_content(request, "batch", batch=str(batch.id), flow=batch.flow)
    context = {"batch": batch, "reason": reason, "refusal": refusal}
    return render(request, "vidima/batches/cancel.html", context, status=422 if refusal else 200)


def batch_link(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    row = thread.batch_rows.order_by("batch__created_at").first() if thread.bulk else None
    return {"row": row} if row else None


def _choice(title: str, choices: Sequence[tuple[str, str]]) -> forms.ChoiceField:
    return forms.ChoiceField(label=title, choices=choices, required=False)


class FormatForm(forms.Form):
    """How to read an uploaded file. Its values are in the URL of the preview, so that Back and reload work."""

    encoding = _choice("Encoding", ENCODINGS)
    decimal = _choice("Numbers", [("", "As the file shows"), (POINT, "1,234.56"), (COMMA, "1.234,56")])
    dates = _choice(
        "Dates",
        [
            ("", "As the file shows"),
            (DAY_FIRST, "Day first: 31/12"),
            (MONTH_FIRST, "Month first: 12/31"),
            (YEAR_FIRST, "Year first: 99/12/31"),
        ],
    )

    def __init__(self, inputs: Sequence[str], query: QueryDict) -> None:
        super().__init__(query, label_suffix="")
        self._inputs = inputs

    def conventions(self) -> Conventions:
        self.full_clean()
        named: dict[str, Any] = {
            name: self.cleaned_data[name] for name in self.base_fields if self.cleaned_data.get(name)
        }
        columns = {name: heading for name in self._inputs if (heading := self.data.get(COLUMN + name))}
        return Conventions(sheet=self.data.get("sheet") or None, columns=columns, **named)

    def offer(self, *, sheets: Sequence[str], headings: Sequence[str], found: dict[str, str]) -> None:
        """Add the choices that depend on the file, after it has been read."""
        if sheets := sheets or list(filter(None, [self.data.get("sheet")])):
            self.fields["sheet"] = _choice(
                "Sheet", [("", "The one with the columns"), *((each, each) for each in sheets)]
            )
        for name in self._inputs:
            by_name = found.get(name) if not self.data.get(COLUMN + name) else None
            others = dict.fromkeys(filter(None, [*headings, self.data.get(COLUMN + name)]))
            choices = [("", by_name or "No column"), *((each, each[:60]) for each in others if each != by_name)]
            self.fields[COLUMN + name] = _choice(label(name), choices)

    def settings(self) -> list[forms.BoundField]:
        return [field for field in self if not field.name.startswith(COLUMN)]

    def column(self, name: str) -> forms.BoundField:
        return self[COLUMN + name]


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def upload(request: HttpRequest) -> HttpResponse:
    name = request.POST.get("flow") or request.GET.get("flow", "")
    refusal = ""
    if request.method == "POST":
        try:
            if not (file := request.FILES.get("file")):
                raise Refused("Choose a file.")
            kept = keep_upload(flow_named(name), file, name=file.name or "", by=Actor.of(request.user))
            return redirect("vidima_workflow:preview", kept.id)
        except Refused as refused:
            refusal = str(refused)
    graphs = [flow.graph for flow in newest_flows().values() if flow.graph.inputs]
    context = {"graphs": graphs, "chosen": name, "refusal": refusal, "limits": config()}
    return render(request, "vidima/batches/upload.html", context, status=422 if refusal else 200)


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def preview(request: HttpRequest, upload_id: UUID) -> HttpResponse:
    by = Actor.of(request.user)
    kept = Upload.objects.filter(id=upload_id, by=by.id, flow__in=newest_flows()).first()
    if kept is None:
        return _upload_is_gone(request, upload_id)
    if "discard" in request.POST:
        kept.delete()
        return redirect("vidima_workflow:batches")

    flow = flow_named(kept.flow)
    form = FormatForm(flow.graph.inputs, request.GET)
    context: dict[str, Any] = {"upload": kept, "flow": flow, "form": form, "key": request.POST.get("key", "")}
    choice = next((each for each in RepeatChoice if each == request.POST.get("repeats")), None)
    checked = ambiguity = None
    try:
        checked = check_file(flow, bytes(kept.body), form.conventions())
        if (repeats := find_repeats(flow, checked)).earlier:
            context |= {"repeats": repeats, "choice": choice}
        if request.method == "POST":
            checked.refuse_if_bad(skip_bad_rows="skip_bad_rows" in request.POST)
            batch = start_upload(kept, flow, checked, by=by, key=context["key"].strip() or None, choice=choice)
            return redirect("vidima_workflow:batch", batch.id) if batch else _upload_is_gone(request, upload_id)
    except ChoiceNeeded as needed:
        context["repeats"] = needed.repeats
        context["refusal"] = "Nothing was started. Say what to do with the rows that were already started."
    except AmbiguousFormat as error:
        ambiguity = error
        context["refusal"] = error.finding
    except (Refused, FlowError) as refusal:
        context["refusal"] = str(refusal).partition("\n")[0] if checked and checked.problems else str(refusal)
    if "repeats" in context:
        open_content(request, "batches")  # it names the files of earlier ones
    context |= _file_context(flow, form, checked) if checked else _ambiguity_context(flow, form, ambiguity)
    return render(request, "vidima/batches/preview.html", context, status=422 if request.method == "POST" else 200)


def _file_context(flow: Flow[Any], form: FormatForm, checked: CheckedFile) -> dict[str, Any]:
    table = checked.table
    form.offer(sheets=table.sheets, headings=[*table.columns.values(), *table.ignored_columns], found=table.columns)
    names = list(table.columns)
    first_rows = [(row.line, [_cell_text(row.values, name) for name in names]) for row in checked.rows[:ROWS_SHOWN]]
    problems = sorted(checked.problems, key=lambda problem: not problem.convention)[:PROBLEMS_SHOWN]
    return {
        "checked": checked,
        "columns": _columns(flow, form),
        "names": names,
        "first_rows": first_rows,
        "problems": [(problem, table.columns.get(problem.input, "")) for problem in problems],
        "ignored": ", ".join(table.ignored_columns),
        "worst_usd": None if flow.budget.usd is None else flow.budget.usd * len(checked.rows),
        "more_problems": len(checked.problems) - len(problems),
        "ambiguities": checked.ambiguities,
    }


def _ambiguity_context(flow: Flow[Any], form: FormatForm, ambiguity: AmbiguousFormat | None) -> dict[str, Any]:
    choices = {ambiguity.convention: ambiguity.choices} if ambiguity else {}
    form.offer(sheets=choices.get("sheet", ()), headings=choices.get("columns", ()), found={})
    has_columns = "columns" in choices or form.conventions().columns
    return {"columns": _columns(flow, form) if has_columns else [], "ambiguities": set(choices)}


def _columns(flow: Flow[Any], form: FormatForm) -> list[tuple[Any, Any]]:
    return [(flow.fields[name], form.column(name)) for name in flow.graph.inputs]


def _cell_text(values: dict[str, Any], name: str) -> str | None:
    return str(to_jsonable_python(values[name], bytes_mode="base64"))[:300] if name in values else None


def _upload_is_gone(request: HttpRequest, upload_id: UUID) -> HttpResponse:
    if Batch.objects.filter(id=upload_id).exists():
        return redirect("vidima_workflow:batch", upload_id)
    messages.info(request, "That upload is no longer kept. Unless its batch is listed here, upload the file again.")
    return redirect("vidima_workflow:batches")
