"""An operator brings a value to a thread's wait."""

import uuid
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from workflow.engine.code import code_of
from workflow.engine.sending import send_value
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.rules.words import Phase
from workflow.running.idempotency import KeyReused
from workflow.web.forms import Entry, TypedForm
from workflow.web.roles import OPERATOR, has_role, requires


def send_buttons(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    if not has_role(request, OPERATOR) or thread.has_ended or thread.ending or not (waits := _takers(thread)):
        return None
    # It may be sent early to any, but where the thread already waits, that is the one to offer.
    reached = [wait for wait in waits if wait in thread.current_nodes]
    return {"thread": thread, "waits": reached or list(waits), "reached": bool(reached)}


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def send(request: HttpRequest, thread_id: UUID, wait: str) -> HttpResponse:
    thread = get_object_or_404(Thread, id=thread_id)
    if not (into := _takers(thread).get(wait)):
        raise Http404
    form, refusal = None, ""
    try:
        entry = Entry(into, code_of(thread).fields[into].annotation)
        form = TypedForm([entry], request.POST if request.method == "POST" else None, files=request.FILES)
        if form.is_valid():
            # As on the start form, only a double click sends the same thing twice.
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


def _takers(thread: Thread) -> dict[str, str]:
    """Each wait that takes a value, with the field that the value goes into."""
    nodes = thread.definition.graph.nodes.values()
    return {node.name: node.writes[0] for node in nodes if node.takes_values}
