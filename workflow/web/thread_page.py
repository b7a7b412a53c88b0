"""A thread's page: its status and why, its path, its steps and its state."""

from collections import defaultdict
from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from workflow.engine import history
from workflow.errors import Unverified
from workflow.models import Call, Step, Thread
from workflow.money import from_nanos
from workflow.web import slots
from workflow.web.htmx import page_or_part
from workflow.web.paging import paginate
from workflow.web.roles import THREAD_READERS, requires
from workflow.web.thread_path import path_of

_FOLDED_ABOVE = 700  # characters


@requires(*THREAD_READERS)
@require_safe
def thread(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread = get_object_or_404(Thread.objects.select_related("definition"), id=thread_id)
    revision = f"{thread.seq}.{thread.revision}"
    if request.headers.get("Vidima-Seen") == revision:
        return HttpResponse(status=204)
    page = paginate(request, thread.steps.all(), ["number"])
    context = {
        "thread": thread,
        "revision": revision,
        "budget": None if thread.budget_nanos is None else from_nanos(thread.budget_nanos),
        "stand_in": thread.calls.filter(stand_in=True).exists(),
        "page": page,
        "steps": _with_calls(thread, page.rows),
        "actions": slots.thread_actions.render(request, thread),
        "panels": slots.thread_panels.render(request, thread),
        **path_of(request, thread),
        **_state(thread),
    }
    return page_or_part(request, "vidima/threads/thread.html", "vidima/threads/thread_live.html", context)


def _with_calls(thread: Thread, steps: list[Step]) -> list[tuple[Step, list[Call]]]:
    calls = defaultdict(list)
    for call in thread.calls.filter(step__in=[step.number for step in steps]).order_by("number"):
        calls[call.step].append(call)
    return [(step, calls[step.number]) for step in steps]


def _state(thread: Thread) -> dict[str, Any]:
    try:
        state = history.state_of(thread)
    except Unverified as fault:
        return {"fault": str(fault)}
    graph = thread.definition.graph
    written = [name for name in graph.fields if name in state and name not in graph.inputs and state[name] != []]
    return {
        "inputs": [(name, state[name]) for name in graph.inputs if name in state],
        "raw_state": state,
        "state": [(name, state[name], _folded_as(state[name])) for name in written],
    }


def _folded_as(value: Any) -> str:
    """What a long value is called until it is opened. Empty for a short one."""
    if len(str(value)) <= _FOLDED_ABOVE:
        return ""
    return f"{len(value):,} items" if isinstance(value, list) and len(value) > 1 else "Show"
