"""`/reconcile/`: the queue of effects of unknown outcome, the page for settling one, and the panel on thread pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from review.models import Alarm, UnknownOutcome
from review.reconcile import actions
from review.reconcile.actions import Findings, differing_settlements, side_by_side
from workflow.definition.graph import Change
from workflow.definition.state import Append, Field, Sum
from workflow.errors import Refused
from workflow.health import check_restore
from workflow.machine.enums import Answer, StepStatus
from workflow.machine.wording import sentence
from workflow.models import Step, Thread
from workflow.runtime.discrepancies import DiffersFromApproval
from workflow.store.queries import code_of
from workflow.text import label
from workflow.web import registry
from workflow.web.forms.typed import Entry, TypedForm
from workflow.web.http import from_htmx, page_or_part, typed_text
from workflow.web.pagination import PAGE_SIZE, paginate
from workflow.web.permissions import ADMIN, has_role, person_in, record_reading, requires, signed_in_by
from workflow.web.views.dashboard import previews
from workflow.web.views.threads import read_texts

_PANEL_ROWS = 20


@requires(ADMIN)
@require_safe
def queue(request: HttpRequest) -> HttpResponse:
    settled = request.GET.get("show") == "settled"
    effects = UnknownOutcome.objects.select_related("thread")
    if settled:
        page = paginate(request, effects.filter(settled_at__isnull=False), ["-settled_at", "-id"])
    else:
        page = paginate(request, effects.waiting(), ["opened_at", "id"])
    record_reading(request, "reconciliation_queue")
    about = previews([effect.thread for effect in page.rows])
    steps = Step.objects.filter(thread_id__in=[effect.thread_id for effect in page.rows], status=StepStatus.UNKNOWN)
    causes = {(step.thread_id, step.number): sentence(step.reason) for step in steps.only("reason")}
    context = {
        "page": page,
        "rows": [(row, about.get(row.thread_id, ""), causes.get((row.thread_id, row.step), "")) for row in page.rows],
        "alarms": Alarm.objects.sounding().select_related("doubt__thread")[:PAGE_SIZE],
        "health": check_restore(),
        "settled": settled,
        "waiting": count_waiting(request),
    }
    return page_or_part(request, "vidima/reconcile/queue.html", "vidima/reconcile/queue_live.html", context)


def count_waiting(request: HttpRequest) -> int:
    return UnknownOutcome.objects.waiting().count()


def count_alarms(request: HttpRequest) -> int:
    return Alarm.objects.sounding().count()


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def effect_page(request: HttpRequest, effect_id: UUID) -> HttpResponse:
    effect = _get_effect(effect_id)
    if request.method != "POST" or _adds_or_removes_a_row(request):
        return _show(request, effect)
    seen = request.POST.get("_late_results", "")
    try:
        actions.refuse_if_settled(effect)
        actions.settle(
            effect,
            by=person_in(request),
            authenticated=signed_in_by(request),
            answer=request.POST.get("_answer", ""),
            reason=typed_text(request, "_reason"),
            output=_output(request, effect),
            acknowledged="_acknowledged" in request.POST,
            differs=request.POST.get("_differs", ""),
            late_results_seen=int(seen) if seen.isdecimal() and len(seen) < 10 else 0,
        )
    except Refused as refusal:
        return _show(request, effect, refusal)
    return redirect("vidima_reconcile:effect", effect.id)


@requires(ADMIN)
@require_safe
def news(request: HttpRequest, effect_id: UUID) -> HttpResponse:
    """Polled by an open page. The form is not part of it, so what is being typed stays as it is."""
    effect = _get_effect(effect_id)
    record_reading(request, "reconciliation", thread=str(effect.thread_id))
    return render(
        request, "vidima/reconcile/news.html", {"effect": effect, "findings": Findings(effect), "polled": True}
    )


@requires(ADMIN)
@require_POST
def probe(request: HttpRequest, effect_id: UUID) -> HttpResponse:
    effect = _get_effect(effect_id)
    try:
        actions.ask_probe(effect, by=person_in(request))
    except Refused as refusal:
        if not from_htmx(request):
            return _show(request, effect, refusal)
    return redirect("vidima_reconcile:news" if from_htmx(request) else "vidima_reconcile:effect", effect.id)


@requires(ADMIN)
@require_POST
def clear_alarm(request: HttpRequest, effect_id: UUID) -> HttpResponse:
    effect = _get_effect(effect_id)
    try:
        actions.clear_alarms(effect, by=person_in(request), reason=typed_text(request, "_reason"))
    except Refused as refusal:
        return _show(request, effect, refusal)
    return redirect("vidima_reconcile:effect", effect.id)


def _get_effect(effect_id: UUID) -> UnknownOutcome:
    return get_object_or_404(UnknownOutcome.objects.select_related("thread__definition"), id=effect_id)


def _adds_or_removes_a_row(request: HttpRequest) -> bool:
    return "_add" in request.POST or "_remove" in request.POST


def _output(request: HttpRequest, effect: UnknownOutcome) -> dict[str, Any] | None:
    writes = effect.thread.graph_at(step=effect.step).nodes[effect.node].writes
    if request.POST.get("_answer") != Answer.HAPPENED or not writes:
        return None
    fields = code_of(effect.thread).fields
    form = OutputForm([fields[name] for name in writes], request, Findings(effect).reported)
    if not form.is_valid():
        raise Refused("The output is not complete or not valid. See the notes beside its fields.")
    return form.values


def _show(request: HttpRequest, effect: UnknownOutcome, refusal: Refused | None = None) -> HttpResponse:
    record_reading(request, "reconciliation", thread=str(effect.thread_id))
    findings = Findings(effect)
    answer = request.POST.get("_answer", "")
    overtaken = isinstance(refusal, actions.Overtaken)
    form = None
    if findings.flow and effect.is_open:
        fields = [findings.flow.fields[name] for name in findings.node.writes]
        form = OutputForm(fields, request if answer == Answer.HAPPENED else None, findings.reported)
    context = {
        "effect": effect,
        "findings": findings,
        "form": form,
        "answer": answer,
        "typed": typed_text(request, "_reason"),
        "refusal": refusal,
        "next_effect": None if effect.is_open else UnknownOutcome.objects.waiting().order_by("opened_at", "id").first(),
    }
    if isinstance(refusal, DiffersFromApproval):
        context |= {"discrepancies": side_by_side(refusal.discrepancies), "confirmation": refusal.digest}
    return render(
        request, "vidima/reconcile/effect.html", context, status=409 if overtaken else 422 if refusal else 200
    )


@dataclass(frozen=True)
class Part:
    name: str
    form: TypedForm
    replaces: bool  # False for an Append or a Sum, which an empty value leaves unchanged
    unchanged: bool


class OutputForm:
    """The output that an admin enters for a node: one form per field, since a node need not write every field.

    `reported` is a late result's patch. The page's own controls start with an underscore, which no field name can.
    """

    def __init__(
        self, fields: Sequence[Field[Any]], posted: HttpRequest | None, reported: Sequence[Change] | None
    ) -> None:
        data, files = (posted.POST, posted.FILES) if posted else (None, None)
        initial = {field.name: value for field in fields if (value := _written(field, reported or ()))}
        if data is not None:
            unchanged = set(data.getlist("_unchanged"))
        else:
            unchanged = set() if reported is None else {field.name for field in fields} - initial.keys()
        self.parts = []
        for field in fields:
            replaces = not isinstance(field, Append | Sum)
            left = replaces and field.name in unchanged
            given = {field.name: initial[field.name][0]} if field.name in initial else {}
            form = TypedForm([_entry(field)], None if left else data, files=files, initial=given)
            self.parts.append(Part(field.name, form, replaces, left))

    def is_valid(self) -> bool:
        return all(part.unchanged or part.form.is_valid() for part in self.parts)

    @property
    def values(self) -> dict[str, Any]:
        given = ((part, part.form.values[part.name]) for part in self.parts if not part.unchanged)
        return {part.name: value for part, value in given if part.replaces or value}


def _entry(field: Field[Any]) -> Entry:
    if isinstance(field, Append):
        items: Any = list
        return Entry(field.name, items[field.annotation], [], title=f"{label(field.name)} to add")
    if isinstance(field, Sum):
        return Entry(field.name, field.annotation, field.default, title=f"{label(field.name)} to add")
    return Entry(field.name, field.annotation)


def _written(field: Field[Any], changes: Sequence[Change]) -> tuple[Any] | None:
    """The combined value of the changes to one field, in a tuple because the value may be None."""
    values = [field.decode(change.value) for change in changes if change.field == field.name]
    if not values:
        return None
    if isinstance(field, Append):
        return ([item for items in values for item in items],)
    return (sum(values),) if isinstance(field, Sum) else (values[-1],)


def _thread_panel(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return _panel(request, thread, UnknownOutcome.objects.filter(thread=thread))


def _step_panel(request: HttpRequest, step: Step) -> dict[str, Any] | None:
    return _panel(request, step.thread, UnknownOutcome.objects.filter(thread_id=step.thread_id, step=step.number))


def _panel(request: HttpRequest, thread: Thread, effects: QuerySet[UnknownOutcome]) -> dict[str, Any] | None:
    newest = list(effects.order_by("-seq")[:_PANEL_ROWS])[::-1]
    if not newest:
        return None
    reasons = read_texts(thread, [effect.reason_ref for effect in newest])
    differing = differing_settlements(thread)
    return {
        "effects": [(effect, reasons.get(effect.reason_ref, ""), differing.get(effect.seq)) for effect in newest],
        "alarms": Alarm.objects.sounding().filter(doubt__in=effects).select_related("doubt__thread"),
        "is_admin": has_role(request, ADMIN),
    }


app_name = "vidima_reconcile"

urlpatterns = [
    path("", queue, name="queue"),
    path("<uuid:effect_id>/", effect_page, name="effect"),
    path("<uuid:effect_id>/news/", news, name="news"),
    path("<uuid:effect_id>/probe/", probe, name="probe"),
    path("<uuid:effect_id>/alarm/", clear_alarm, name="clear_alarm"),
]

registry.add(
    registry.Entry("Reconcile", "vidima_reconcile:queue", "alert", 25, count=count_waiting, alarms=count_alarms)
)
registry.thread_panels.add("vidima/reconcile/panel.html", _thread_panel, order=10)
registry.step_panels.add("vidima/reconcile/panel.html", _step_panel, order=10)
