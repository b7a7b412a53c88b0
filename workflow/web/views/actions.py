"""The forms that start, cancel or retry a thread, send it a value or raise its budget, and their buttons and panels."""

import uuid
from collections.abc import Callable
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_safe

from workflow.actions import cancel_thread, raise_budget, retry_thread, send_value, start_thread
from workflow.definition.values import Budget
from workflow.errors import FlowError, InvalidInput, Refused, Unverified
from workflow.machine.enums import PRIORITY_NAMES, Actor, Cause, Kind, Phase, Priority, Status
from workflow.machine.lifecycle import why_no_retry
from workflow.machine.patches import unpack
from workflow.machine.state import ThreadRecord
from workflow.models import Event, Thread
from workflow.money import MAX_DOLLARS, from_nanos, usd_text
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import KeyReused
from workflow.runtime.registry import newest_flows
from workflow.store import blobs
from workflow.store.queries import code_of, records
from workflow.text import label
from workflow.web.forms.patterns import without_pattern
from workflow.web.forms.typed import REQUIRED, Entry, SettingsForm, TypedForm
from workflow.web.http import as_typed, drop_draft, typed_text
from workflow.web.permissions import ADMIN, OPERATOR, has_role, record_reading, requires, signed_in_by
from workflow.web.views.children import undo_plan
from workflow.web.views.threads import explain, read_texts

_MAX_INTEGER = 2**31 - 1
_RAISES_SHOWN = 20

_CONTROL_LABELS = {Kind.THREAD_CANCELLED: "Cancelled", Kind.THREAD_RETRIED: "Retried"}
_CONTROLS_SHOWN = 20


@requires(OPERATOR)
@require_safe
def choose_flow(request: HttpRequest) -> HttpResponse:
    graphs = [flow.graph for flow in newest_flows().values()]
    if len(graphs) == 1:
        return redirect("vidima_workflow:start", graphs[0].name)
    return render(request, "vidima/threads/choose_flow.html", {"graphs": graphs})


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def start(request: HttpRequest, name: str) -> HttpResponse:
    flow = newest_flows().get(name)
    if flow is None:
        raise Http404
    earlier = _thread_to_copy(request, name)
    draft = f"start:{name}:{earlier.id if earlier else 'new'}"
    if earlier:
        record_reading(request, "start", thread=str(earlier.id))
    posted = request.POST if request.method == "POST" else None
    initial = _copied_inputs(earlier, flow) if earlier else {}
    form = TypedForm(_inputs_of(flow), posted, files=request.FILES, initial=initial)
    priority = request.POST.get("_priority", earlier.priority_name if earlier else "normal")
    if form.is_valid():
        by = Actor.of(request.user)
        # Each rendering of the form has its own `_key`, so a double click starts one thread.
        key = f"form:{by.id}:{request.POST.urlencode()}" if request.POST.get("_key") else None
        try:
            started = start_thread(flow, form.values, by=by, key=key, priority=Priority.named(priority), validated=True)
        except KeyReused:
            form.add_error(None, "This form was already sent, with another file. Send it again for a new thread.")
        except InvalidInput as invalid:
            for field, problem in invalid.problems.items():
                form.add_error(field if field in form.fields else None, f"{label(field)}: {without_pattern(problem)}")
        except (Refused, FlowError) as refusal:
            form.add_error(None, str(refusal))
        else:
            return drop_draft(redirect("vidima_workflow:thread", started.id), draft)
    context = {"flow": flow, "form": form, "key": uuid.uuid4().hex, "earlier": earlier}
    context |= {"priority": priority, "priorities": PRIORITY_NAMES, "draft": draft}
    return render(request, "vidima/threads/start.html", context, status=422 if form.errors else 200)


def run_again_button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    possible = has_role(request, OPERATOR) and not thread.erased_at and thread.flow in newest_flows()
    return {"thread": thread} if possible else None


def _thread_to_copy(request: HttpRequest, name: str) -> Thread | None:
    """The thread whose inputs `?like=` asks for."""
    try:
        return Thread.objects.filter(id=uuid.UUID(request.GET.get("like", "")), flow=name, erased_at=None).first()
    except ValueError:
        return None


def _copied_inputs(thread: Thread, flow: Flow[Any]) -> dict[str, Any]:
    """The thread's inputs that the flow's newest version still accepts."""
    try:
        changes = unpack(blobs.read(thread.id, thread.input_ref))
    except Unverified:  # the thread's page shows the fault, and the form starts empty
        return {}
    values = {}
    for _, name, stored in changes:
        if name in flow.graph.inputs:
            try:
                values[name] = flow.fields[name].decode(stored)
            except ValueError:  # its type has changed, so the user enters it again
                continue
    return values


def _inputs_of(flow: Flow[Any]) -> list[Entry]:
    inputs = (flow.fields[name] for name in flow.graph.inputs)
    return [
        Entry(each.name, each.annotation, each.default if each.has_default else REQUIRED, each.help) for each in inputs
    ]


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def cancel(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    return _confirm_action(request, thread_id, "cancel", cancel_thread)


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def retry(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    return _confirm_action(request, thread_id, "retry", retry_thread)


def control_buttons(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return {"thread": thread, "possible": _allowed_controls(thread)} if has_role(request, OPERATOR) else None


def controls_panel(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    events = list(Event.objects.filter(chain=thread.id, kind__in=_CONTROL_LABELS).order_by("-seq")[:_CONTROLS_SHOWN])[
        ::-1
    ]
    reasons = explain(thread, events, "reason_ref")
    acts = [(_CONTROL_LABELS[Kind(event.kind)], event, reasons[event.seq]) for event in events]
    return {"acts": acts} if acts else None


def _confirm_action(request: HttpRequest, thread_id: UUID, verb: str, act: Callable[..., None]) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    refusal = ""
    reason = typed_text(request, "reason")
    if request.method == "POST":
        try:
            act(thread.id, by=Actor.of(request.user), reason=reason)
        except Refused as refused:
            refusal = str(refused)
            thread.refresh_from_db()
        else:
            return redirect("vidima_workflow:thread", thread.id)
    record_reading(request, verb, thread=str(thread.id))  # its reason may quote content
    context = {"thread": thread, "verb": verb, "possible": verb in _allowed_controls(thread), "reason": reason}
    if verb == "cancel" and context["possible"]:
        context["plan"] = undo_plan(thread)
    return render(
        request, "vidima/threads/control.html", {**context, "refusal": refusal}, status=422 if refusal else 200
    )


def _allowed_controls(thread: Thread) -> list[str]:
    if not thread.has_ended:
        return [] if thread.ending == Status.CANCELLED else ["cancel"]
    if thread.status != Status.FAILED or thread.erased_at:
        return []
    (record,) = records(ThreadRecord, Thread.objects.filter(id=thread.id))
    return ["cancel"] if why_no_retry(record) else ["retry", "cancel"]


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def send(request: HttpRequest, thread_id: UUID, wait: str) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    if not (into := _waits_taking_values(thread).get(wait)):
        raise Http404
    form, refusal = None, ""
    try:
        entry = Entry(into, code_of(thread).fields[into].annotation)
        form = TypedForm([entry], request.POST if request.method == "POST" else None, files=request.FILES)
        if form.is_valid():
            # As on the start form, the key makes a double click send the value once.
            key = f"form:{request.POST.urlencode()}" if request.POST.get("_key") else None
            send_value(thread.id, wait, form.values[into], by=Actor.of(request.user), key=key, validated=True)
            kept = thread.deliveries.filter(wait=wait, step=None).exists()
            messages.success(
                request,
                f"The value is kept until the thread next waits at {wait}." if kept else f"{wait} has the value.",
            )
            return redirect("vidima_workflow:thread", thread.id)
    except KeyReused:
        refusal = "This form has already been sent, with another file. Send it again to bring one more value."
    except Refused as refused:
        refusal = str(refused)
    branch = thread.branches.filter(node=wait, phase=Phase.WAITING).first()
    context = {"thread": thread, "wait": wait, "form": form, "refusal": refusal, "branch": branch}
    status = 422 if request.method == "POST" and (refusal or (form and form.errors)) else 200
    return render(request, "vidima/operations/send.html", {**context, "key": uuid.uuid4().hex}, status=status)


def send_buttons(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if (
        not has_role(request, OPERATOR)
        or thread.has_ended
        or thread.ending
        or not (waits := _waits_taking_values(thread))
    ):
        return None
    # A value may be sent early to any wait. If the thread has reached one, offer only that.
    reached = [wait for wait in waits if wait in thread.current_nodes]
    return {"thread": thread, "waits": reached or list(waits), "reached": bool(reached)}


def _waits_taking_values(thread: Thread) -> dict[str, str]:
    """Each wait that takes a value, with the field that the value goes into."""
    nodes = thread.definition.graph.nodes.values()
    return {node.name: node.writes[0] for node in nodes if node.takes_values}


class BudgetForm(SettingsForm):
    """One field for each limit that the thread has."""

    usd = forms.DecimalField(label="Dollars", min_value=0, max_value=MAX_DOLLARS, decimal_places=9, required=False)
    tokens = forms.IntegerField(min_value=0, max_value=_MAX_INTEGER, required=False)
    tool_calls = forms.IntegerField(min_value=0, max_value=_MAX_INTEGER, required=False)
    reason = forms.CharField(widget=forms.Textarea({"rows": 3}), help_text="It is signed, and kept under your name.")

    def __init__(self, thread: Thread, data: Any) -> None:
        known = [f"${usd_text(thread.cost_nanos)}"] if thread.cost_nanos or not thread.unpriced_calls else []
        spent = " and ".join([*known, "an unknown amount"] if thread.unpriced_calls else known)
        limits = {
            "usd": (thread.budget_nanos, usd_text(thread.budget_nanos or 0), spent),
            "tokens": (thread.budget_tokens, thread.budget_tokens, f"{thread.input_tokens + thread.output_tokens:,}"),
            "tool_calls": (thread.budget_tool_calls, thread.budget_tool_calls, f"{thread.tool_calls:,}"),
        }
        super().__init__(data, initial={name: shown for name, (_, shown, _) in limits.items()}, label_suffix="")
        for name, (limit, _, used) in limits.items():
            if limit is None:
                del self.fields[name]
            else:
                self.fields[name].help_text = f"The new total. Used so far: {used}."


@requires(ADMIN)
@require_http_methods(["GET", "HEAD", "POST"])
def budget(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    form = BudgetForm(thread, request.POST if request.method == "POST" else None)
    if form.is_valid():
        reason = as_typed(form.cleaned_data.pop("reason"))
        try:
            raise_budget(
                thread.id,
                Budget(**form.changes),
                by=Actor.of(request.user),
                authenticated=signed_in_by(request),
                reason=reason,
            )
        except Refused as refusal:
            form.add_error(None, str(refusal))
        else:
            return redirect("vidima_workflow:thread", thread.id)
    record_reading(request, "budget", thread=str(thread.id))
    context = {"thread": thread, "form": form, "possible": _can_be_raised(thread), "stopped": _is_stopped(thread)}
    return render(request, "vidima/threads/budget.html", context, status=422 if form.errors else 200)


def budget_button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    offered = has_role(request, ADMIN) and _can_be_raised(thread)
    return {"thread": thread, "stopped": _is_stopped(thread)} if offered else None


def budget_panel(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    events = list(Event.objects.filter(chain=thread.id, kind=Kind.BUDGET_RAISED).order_by("-seq")[:_RAISES_SHOWN])[::-1]
    reasons = read_texts(thread, [event.data["reason_ref"] for event in events])
    raises = [
        (event, _describe_raise(event.data["was"], event.data["budget"]), reasons[event.data["reason_ref"]])
        for event in events
    ]
    return {"raises": raises} if raises else None


def _is_stopped(thread: Thread) -> bool:
    return thread.status == Status.FAILED and thread.cause == Cause.BUDGET


def _can_be_raised(thread: Thread) -> bool:
    has_budget = (thread.budget_nanos, thread.budget_tokens, thread.budget_tool_calls) != (None, None, None)
    is_undoing = not thread.has_ended and thread.definition.graph.may_undo
    may_spend = is_undoing or thread.ending not in (Status.COMPLETED, Status.CANCELLED)
    return has_budget and not thread.erased_at and may_spend


def _describe_raise(was: dict[str, int], now: dict[str, int]) -> str:
    def words(name: str) -> str:
        if name == "nanos":
            return f"from ${from_nanos(was[name]):f} to ${from_nanos(now[name]):f}"
        return f"from {was[name]:,} to {now[name]:,} {name.replace('_', ' ')}"

    return " and ".join(words(name) for name in now if now[name] != was[name])
