"""One attempt at a visit: what it wrote, its error, and each call's request and reply."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Step
from workflow.rules.patches import unpack
from workflow.web import slots
from workflow.web.call_texts import refs_of, sections_of
from workflow.web.remarks import remarks
from workflow.web.roles import THREAD_READERS, requires


@requires(*THREAD_READERS)
@require_safe
def step(request: HttpRequest, thread_id: UUID, number: int) -> HttpResponse:
    step = get_object_or_404(Step.objects.select_related("thread"), thread_id=thread_id, number=number)
    calls = list(step.thread.calls.filter(step=number).order_by("number"))
    texts = remarks(step.thread, [step.error_ref, *(ref for call in calls for ref in refs_of(call).values())])
    context: dict[str, Any] = {
        "thread": step.thread,
        "step": step,
        "error": texts.get(step.error_ref),
        "calls": [(call, sections_of(call, texts)) for call in calls],
        "panels": slots.step_panels.render(request, step),
    }
    try:
        context["changes"] = unpack(content.read(thread_id, step.output_ref)) if step.output_ref else []
    except Unverified as fault:
        context["fault"] = str(fault)
    return render(request, "vidima/threads/step.html", context)
