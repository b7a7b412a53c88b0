"""One attempt at a visit: what it wrote, its error, and each call's request and reply."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe
from pydantic_core import from_json

from workflow.engine import content
from workflow.errors import Unverified
from workflow.models import Call, Step
from workflow.rules.patches import unpack
from workflow.web import slots
from workflow.web.remarks import remarks
from workflow.web.roles import THREAD_READERS, requires


@requires(*THREAD_READERS)
@require_safe
def step(request: HttpRequest, thread_id: UUID, number: int) -> HttpResponse:
    step = get_object_or_404(Step.objects.select_related("thread"), thread_id=thread_id, number=number)
    calls = list(step.thread.calls.filter(step=number).order_by("number"))
    texts = remarks(step.thread, [step.error_ref, *(ref for call in calls for ref in _refs(call).values())])
    context: dict[str, Any] = {
        "thread": step.thread,
        "step": step,
        "error": texts.get(step.error_ref),
        "calls": [(call, _sections(call, texts)) for call in calls],
        "panels": slots.step_panels.render(request, step),
    }
    try:
        context["changes"] = unpack(content.read(thread_id, step.output_ref)) if step.output_ref else []
    except Unverified as fault:
        context["fault"] = str(fault)
    return render(request, "vidima/threads/step.html", context)


def _refs(call: Call) -> dict[str, str | None]:
    return {"Raw request": call.request_ref, "Reply": call.reply_ref, "Error": call.error_ref}


def _sections(call: Call, texts: dict[str | None, str]) -> list[tuple[str, str]]:
    """A model's prompt as it read it, then everything exactly as it is stored."""
    stored = [(name, texts[ref]) for name, ref in _refs(call).items() if ref]
    try:
        messages = from_json(texts[call.request_ref])["messages"] if call.kind == "model" else []
    except ValueError:  # the request is erased or damaged, as its own section says
        messages = []
    return [*((f"Prompt ({message['role']})", message["text"]) for message in messages), *stored]
