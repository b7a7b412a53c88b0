"""A thread's page: its status and why, its path, its steps and its state."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from workflow.engine import history
from workflow.engine.sending import unread_values
from workflow.errors import Unverified
from workflow.models import Event, Thread
from workflow.money import from_nanos
from workflow.rules.words import Kind, Outcome
from workflow.web import slots
from workflow.web.htmx import page_or_part
from workflow.web.paging import paginate
from workflow.web.roles import METADATA_AUDITOR, THREAD_READERS, requires
from workflow.web.thread_head import open_thread
from workflow.web.thread_path import path_of
from workflow.web.thread_picture import picture_of
from workflow.web.thread_state import state_card
from workflow.web.thread_steps import with_calls


@requires(*THREAD_READERS, METADATA_AUDITOR)
@require_safe
def thread(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    if gone := slots.gone_threads.render(request, thread_id):
        return HttpResponse(gone[0], status=410)
    seen = request.headers.get("Vidima-Seen")
    if seen and seen in map(_revision, Thread.objects.filter(id=thread_id).only("seq", "revision")):
        return HttpResponse(status=204)
    thread, head = open_thread(request, thread_id, "summary")
    page = paginate(request, thread.steps.all(), ["number"])
    context = {
        **head,
        "revision": _revision(thread),
        "budget": None if thread.budget_nanos is None else from_nanos(thread.budget_nanos),
        "page": page,
        "steps": with_calls(thread, page.rows),
        "panels": slots.thread_panels.render(request, thread),
        "picture": picture_of(thread),
        **path_of(request, thread, with_reasons=head["readable"]),
        **(_state(thread) if head["readable"] else {"unread": unread_values(thread, with_content=False)}),
    }
    return page_or_part(request, "vidima/threads/thread.html", "vidima/threads/thread_live.html", context)


def _revision(thread: Thread) -> str:
    return f"{thread.seq}.{thread.revision}"


def _state(thread: Thread) -> dict[str, Any]:
    try:
        state, unread = history.state_of(thread), unread_values(thread)
    except Unverified as fault:
        return {"fault": str(fault)}
    graph = thread.definition.graph
    return {
        "inputs": [(name, state[name]) for name in graph.inputs if name in state],
        "state": state_card(graph, state, with_inputs=False),
        "unread": unread,
        "unapproved": _unapproved(thread),
    }


def _unapproved(thread: Thread) -> str | None:
    """The subject that the last gate turned down, unless a step has written it since."""
    events, graph = Event.objects.filter(chain=thread.id).order_by("seq"), thread.definition.graph
    turned_down = thread.outcome in (Outcome.REJECTED, Outcome.EXPIRED)
    if not (turned_down and (decided := events.filter(kind=Kind.GATE_DECIDED).last())):
        return None
    subject = graph.gate(decided.data["gate"]).subject
    later = events.filter(kind=Kind.STEP_FINISHED, seq__gt=decided.seq)
    nodes = {data["node"] for data in later.values_list("data", flat=True)} - {decided.data["gate"]}
    return None if any(subject in graph.nodes[node].writes for node in nodes) else subject
