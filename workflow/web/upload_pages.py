"""Starting a batch: upload a file, see how it will be read, and only then start it."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods
from pydantic_core import to_jsonable_python

from workflow.batches.checking import CheckedFile, check_file
from workflow.batches.readers.table import Unclear
from workflow.batches.repeats import ChoiceNeeded, find_repeats
from workflow.batches.uploads import keep_upload, start_upload
from workflow.config import config
from workflow.definition.flow import Flow
from workflow.definition.loading import flow_named, newest_flows
from workflow.errors import FlowError, Refused
from workflow.models import Batch, Upload
from workflow.models.batch import RepeatChoice
from workflow.rules.actors import Actor
from workflow.web.forms.reading import ReadingForm
from workflow.web.roles import OPERATOR, requires

ROWS_SHOWN = 5
PROBLEMS_SHOWN = 50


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
        return _gone(request, upload_id)
    if "discard" in request.POST:
        kept.delete()
        return redirect("vidima_workflow:batches")

    flow = flow_named(kept.flow)
    form = ReadingForm(flow.graph.inputs, request.GET)
    context: dict[str, Any] = {"upload": kept, "flow": flow, "form": form, "key": request.POST.get("key", "")}
    choice = next((each for each in RepeatChoice if each == request.POST.get("repeats")), None)
    checked = unclear = None
    try:
        checked = check_file(flow, bytes(kept.body), form.conventions())
        if (repeats := find_repeats(flow, checked)).earlier:
            context |= {"repeats": repeats, "choice": choice}
        if request.method == "POST":
            checked.refuse_if_bad(skip_bad_rows="skip_bad_rows" in request.POST)
            batch = start_upload(kept, flow, checked, by=by, key=context["key"].strip() or None, choice=choice)
            return redirect("vidima_workflow:batch", batch.id) if batch else _gone(request, upload_id)
    except ChoiceNeeded as needed:
        context["repeats"] = needed.repeats
        context["refusal"] = "Nothing was started. Say what to do with the rows that were already started."
    except Unclear as error:
        unclear = error
        context["refusal"] = error.finding
    except (Refused, FlowError) as refusal:
        context["refusal"] = str(refusal).partition("\n")[0] if checked and checked.problems else str(refusal)
    context |= _as_read(flow, form, checked) if checked else _as_unclear(flow, form, unclear)
    return render(request, "vidima/batches/preview.html", context, status=422 if request.method == "POST" else 200)


def _as_read(flow: Flow[Any], form: ReadingForm, checked: CheckedFile) -> dict[str, Any]:
    table = checked.table
    form.offer(sheets=table.sheets, headings=[*table.columns.values(), *table.ignored_columns], found=table.columns)
    names = list(table.columns)
    first_rows = [(row.line, [_shown(row.values, name) for name in names]) for row in checked.rows[:ROWS_SHOWN]]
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
        "doubts": checked.doubts,
    }


def _as_unclear(flow: Flow[Any], form: ReadingForm, unclear: Unclear | None) -> dict[str, Any]:
    choices = {unclear.convention: unclear.choices} if unclear else {}
    form.offer(sheets=choices.get("sheet", ()), headings=choices.get("columns", ()), found={})
    has_columns = "columns" in choices or form.conventions().columns
    return {"columns": _columns(flow, form) if has_columns else [], "doubts": set(choices)}


def _columns(flow: Flow[Any], form: ReadingForm) -> list[tuple[Any, Any]]:
    return [(flow.fields[name], form.column(name)) for name in flow.graph.inputs]


def _shown(values: dict[str, Any], name: str) -> str | None:
    return str(to_jsonable_python(values[name], bytes_mode="base64"))[:300] if name in values else None


def _gone(request: HttpRequest, upload_id: UUID) -> HttpResponse:
    if Batch.objects.filter(id=upload_id).exists():
        return redirect("vidima_workflow:batch", upload_id)
    messages.info(request, "That upload is no longer kept. Unless its batch is listed here, upload the file again.")
    return redirect("vidima_workflow:batches")
