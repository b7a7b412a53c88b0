"""One attempt at a visit: what it was given, what it wrote, its error, and each call's request and reply."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Call, Step, Thread
from workflow.rules.patches import unpack
from workflow.web import slots
from workflow.web.call_texts import refs_of, sections_of
from workflow.web.content_access import open_content
from workflow.web.remarks import remarks
from workflow.web.roles import METADATA_AUDITOR, THREAD_READERS, requires
from workflow.web.step_input import input_of
from workflow.web.thread_state import state_card


@requires(*THREAD_READERS, METADATA_AUDITOR)
@require_safe
def step(request: HttpRequest, thread_id: UUID, number: int) -> HttpResponse:
    step = get_object_or_404(Step.objects.select_related("thread__definition"), thread_id=thread_id, number=number)
    thread = step.thread
    readable = open_content(request, "step", thread=str(thread_id), step=number)
    calls = list(thread.calls.filter(step=number).order_by("number"))
    context = {
        "thread": thread,
        "step": step,
        "readable": readable,
        "calls": [(call, []) for call in calls],
        "panels": slots.step_panels.render(request, step),
        **(_content(thread, step, calls) if readable and not thread.erased_at else {}),
    }
    return render(request, "vidima/threads/step.html", context)


def _content(thread: Thread, step: Step, calls: list[Call]) -> dict[str, Any]:
    texts = remarks(thread, [step.error_ref, *(ref for call in calls for ref in refs_of(call).values())])
    found: dict[str, Any] = {
        "error": texts.get(step.error_ref),
        "calls": [(call, sections_of(call, texts)) for call in calls],
    }
    try:
        found["changes"] = unpack(content.read(thread.id, step.output_ref)) if step.output_ref else []
        values, found["input_note"] = input_of(thread, step)
        found["input"] = state_card(thread.definition.graph, values)
    except Unverified as fault:
        found["fault"] = str(fault)
    return found
