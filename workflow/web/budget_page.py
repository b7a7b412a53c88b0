"""Raising a thread's budget, and the record of each raise on the thread's page."""

from typing import Any
from uuid import UUID

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from workflow.definition.values import Budget
from workflow.engine.controls import raise_budget
from workflow.errors import Refused
from workflow.models import Event, Thread
from workflow.money import MAX_DOLLARS, from_nanos, usd_text
from workflow.rules.actors import Actor
from workflow.rules.words import Cause, Kind, Status
from workflow.web import slots
from workflow.web.forms.settings import SettingsForm
from workflow.web.remarks import remarks
from workflow.web.roles import ADMIN, has_role, requires
from workflow.web.signing_in import signed_in_by
from workflow.web.typed_text import as_typed

_MOST = 2**31 - 1
_RAISES_SHOWN = 20


class BudgetForm(SettingsForm):
    """It has a field for each ceiling that the thread has."""

    usd = forms.DecimalField(label="Dollars", min_value=0, max_value=MAX_DOLLARS, decimal_places=9, required=False)
    tokens = forms.IntegerField(min_value=0, max_value=_MOST, required=False)
    tool_calls = forms.IntegerField(min_value=0, max_value=_MOST, required=False)
    reason = forms.CharField(widget=forms.Textarea({"rows": 3}), help_text="It is signed, and kept under your name.")

    def __init__(self, thread: Thread, data: Any) -> None:
        ceilings = {
            "usd": (thread.budget_nanos, usd_text(thread.budget_nanos or 0), f"${usd_text(thread.cost_nanos)}"),
            "tokens": (thread.budget_tokens, thread.budget_tokens, f"{thread.input_tokens + thread.output_tokens:,}"),
            "tool_calls": (thread.budget_tool_calls, thread.budget_tool_calls, f"{thread.tool_calls:,}"),
        }
        super().__init__(data, initial={name: shown for name, (_, shown, _) in ceilings.items()}, label_suffix="")
        for name, (ceiling, _, used) in ceilings.items():
            if ceiling is None:
                del self.fields[name]
            else:
                self.fields[name].help_text = f"The new total. Used so far: {used}."


def add_to_thread_page() -> None:
    slots.thread_actions.add("vidima/threads/budget_button.html", _button, order=5)
    slots.thread_panels.add("vidima/threads/budget_panel.html", _raises, order=31)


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
    context = {"thread": thread, "form": form, "possible": _can_be_raised(thread), "stopped": _is_stopped(thread)}
    return render(request, "vidima/threads/budget.html", context, status=422 if form.errors else 200)


def _is_stopped(thread: Thread) -> bool:
    return thread.status == Status.FAILED and thread.cause == Cause.BUDGET


def _can_be_raised(thread: Thread) -> bool:
    has_budget = (thread.budget_nanos, thread.budget_tokens, thread.budget_tool_calls) != (None, None, None)
    return has_budget and not thread.erased_at and thread.ending not in (Status.COMPLETED, Status.CANCELLED)


def _button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    offered = has_role(request, ADMIN) and _can_be_raised(thread)
    return {"thread": thread, "stopped": _is_stopped(thread)} if offered else None


def _raises(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    events = list(Event.objects.filter(chain=thread.id, kind=Kind.BUDGET_RAISED).order_by("-seq")[:_RAISES_SHOWN])[::-1]
    reasons = remarks(thread, [event.data["reason_ref"] for event in events])
    raises = [
        (event, _changes(event.data["was"], event.data["budget"]), reasons[event.data["reason_ref"]])
        for event in events
    ]
    return {"raises": raises} if raises else None


def _changes(was: dict[str, int], now: dict[str, int]) -> str:
    def words(name: str) -> str:
        if name == "nanos":
            return f"from ${from_nanos(was[name]):f} to ${from_nanos(now[name]):f}"
        return f"from {was[name]:,} to {now[name]:,} {name.replace('_', ' ')}"

    return " and ".join(words(name) for name in now if now[name] != was[name])
