"""What every page about one thread begins with."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest
from django.shortcuts import get_object_or_404

from workflow.models import Thread
from workflow.rules.words import Cause
from workflow.web import slots
from workflow.web.content_access import open_content
from workflow.web.formats import label

# In place of the thread's reason, which is content.
_CAUSES: dict[str, str] = {
    Cause.WORKING: "At work.",
    Cause.BACKING_OFF: "A step failed, and will be tried again.",
    Cause.PAUSED: "Its flow is paused.",
    Cause.NO_DEFINITION: "No worker has its version of the flow.",
    Cause.ENDING: "It will end once its running steps have.",
    Cause.GATE: "Waiting for a decision.",
    Cause.WAIT: "Waiting for a value, or for its time.",
    Cause.UNKNOWN_OUTCOME: "It is unknown whether an effect took place.",
    Cause.END: "It reached the end of its flow.",
    Cause.CANCEL: "It was cancelled.",
    Cause.FAIL: "Its flow led to failure.",
    Cause.ERROR: "A step failed for good.",
    Cause.ROUTE: "An edge could not be chosen.",
    Cause.VISITS: "A node reached its cap of visits.",
    Cause.BUDGET: "Its budget ran out.",
    Cause.STEPS: "It reached the cap on steps.",
    Cause.UNVERIFIED: "Part of its record did not verify.",
    Cause.EXPIRED: "Nobody decided in time.",
    Cause.GAVE_UP: "An admin gave up on an effect.",
}


def open_thread(request: HttpRequest, thread_id: UUID, page: str, **where: Any) -> tuple[Thread, dict[str, Any]]:
    """The thread, and the context of `vidima/threads/thread_head.html`. Its `readable` says whether to show content."""
    thread = get_object_or_404(Thread.objects.select_related("definition"), id=thread_id)
    readable = open_content(request, page, thread=str(thread.id), **where)
    return thread, {
        "thread": thread,
        "readable": readable,
        "standing": standing_of(thread, readable=readable),
        "stand_in": thread.calls.filter(stand_in=True).exists(),
        "actions": slots.thread_actions.render(request, thread),
        "tabs": slots.thread_tabs.render(request, thread),
    }


def standing_of(thread: Thread, *, readable: bool) -> str:
    return (readable and thread.reason) or _CAUSES.get(thread.cause) or label(thread.cause)
