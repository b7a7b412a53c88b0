"""Cancelling and retrying from a thread's page. Each asks for its reason on a page of its own."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from workflow.engine.controls import cancel_thread, retry_thread
from workflow.engine.reading import records
from workflow.errors import Refused
from workflow.models import Event, Thread
from workflow.rules.actors import Actor
from workflow.rules.control import why_no_retry
from workflow.rules.records import ThreadRecord
from workflow.rules.words import Kind, Status
from workflow.web import slots
from workflow.web.remarks import remarks
from workflow.web.roles import OPERATOR, has_role, requires
from workflow.web.typed_text import typed_text

_DID = {Kind.THREAD_CANCELLED: "Cancelled", Kind.THREAD_RETRIED: "Retried"}
_ACTS_SHOWN = 20


def add_to_thread_page() -> None:
    slots.thread_actions.add("vidima/threads/controls.html", _buttons, order=10)
    slots.thread_panels.add("vidima/threads/controls_panel.html", _acts, order=30)


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def cancel(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    return _ask_and_act(request, thread_id, "cancel", cancel_thread)


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def retry(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    return _ask_and_act(request, thread_id, "retry", retry_thread)


def _ask_and_act(request: HttpRequest, thread_id: UUID, verb: str, act: Callable[..., None]) -> HttpResponse:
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
    context = {"thread": thread, "verb": verb, "possible": verb in _possible(thread), "reason": reason}
    return render(
        request, "vidima/threads/control.html", {**context, "refusal": refusal}, status=422 if refusal else 200
    )


def _possible(thread: Thread) -> list[str]:
    if not thread.has_ended:
        return [] if thread.ending == Status.CANCELLED else ["cancel"]
    (record,) = records(ThreadRecord, Thread.objects.filter(id=thread.id))
    return [] if why_no_retry(record) else ["retry"]


def _buttons(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    return {"thread": thread, "possible": _possible(thread)} if has_role(request, OPERATOR) else None


def _acts(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    events = list(Event.objects.filter(chain=thread.id, kind__in=_DID).order_by("-seq")[:_ACTS_SHOWN])[::-1]
    reasons = remarks(thread, [event.data["reason_ref"] for event in events])
    acts = [(_DID[Kind(event.kind)], event, reasons[event.data["reason_ref"]]) for event in events]
    return {"acts": acts} if acts else None
