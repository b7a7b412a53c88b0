"""The text that a thread's models are writing: the card on its page, and the stream that keeps that card current."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import Max, QuerySet
from django.http import Http404, HttpRequest, HttpResponseBase
from django.views.decorators.http import require_GET

from workflow.errors import Refused
from workflow.following import Follower
from workflow.machine.enums import CallStatus, Phase, Status
from workflow.machine.feed import Cursor, ThreadEvent
from workflow.models import Call, TextChunk, Thread
from workflow.web.event_stream import event_stream
from workflow.web.formatting import marked
from workflow.web.permissions import THREAD_READERS, may_read_thread, open_content, requires

MAX_SHOWN = 8  # replies at once, of a map that may have hundreds


@dataclass
class Reply:
    call: int
    node: str
    draft: bool
    text: str = ""


def _calls_shown(thread: Thread) -> QuerySet[Call, int]:
    steps = thread.branches.filter(phase=Phase.RUNNING).values("step")
    calls = thread.calls.filter(step__in=steps).exclude(status__in=[CallStatus.FAILED, CallStatus.LOST])
    begun = TextChunk.objects.filter(thread=thread, piece=1).values("call")
    return calls.filter(number__in=begun).order_by("number").values_list("number", flat=True)[:MAX_SHOWN]


def streaming_calls(thread: Thread) -> list[int]:
    """The page is drawn again when these change, since a chunk of text does not change the thread."""
    return list(_calls_shown(thread)) if thread.status == Status.RUNNING and thread.call_count else []


def card(thread: Thread, calls: list[int]) -> dict[str, Any] | None:
    chunks = TextChunk.objects.filter(thread=thread)
    if not calls or (last := chunks.aggregate(last=Max("number"))["last"]) is None:
        return None
    replies: dict[int, Reply] = {}
    for chunk in chunks.filter(call__in=calls, number__lte=last).order_by("number"):
        reply = replies.setdefault(chunk.call, Reply(chunk.call, chunk.node, chunk.draft))
        reply.text = reply.text + bytes(chunk.body).decode(errors="replace") if chunk.body else ""
    return {"replies": replies.values(), "cursor": str(Cursor(thread.seq, last))}


@requires(*THREAD_READERS)
@require_GET
def text_stream(request: HttpRequest, thread_id: UUID) -> HttpResponseBase:
    def may_read() -> bool:
        is_signed_in = bool(type(request.session)(request.session.session_key).load())
        return is_signed_in and may_read_thread(request.user, thread_id)

    try:
        follower = Follower(thread_id, request.headers.get("Last-Event-ID") or request.GET.get("after"))
    except Refused as refusal:
        raise Http404(str(refusal)) from None
    open_content(request, "summary", thread=str(thread_id))
    return event_stream(follower, may_read=may_read, render=_for_the_card)


def _for_the_card(event: ThreadEvent) -> dict[str, Any] | None:
    return {"call": event.call, "html": marked(event.text)} if event.kind in ("text", "reset") else None
