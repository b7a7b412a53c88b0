"""What review adds to a thread's page and to a gate's step."""

from typing import Any

from django.http import HttpRequest

from review.comments import with_comments
from review.dossier import dossier_of
from review.models import Decision, Request
from workflow.models import Step, Thread
from workflow.web.roles import has_role

_ROUNDS_SHOWN = 20


def of_thread(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    newest = list(Request.objects.filter(thread=thread).order_by("-seq")[: _ROUNDS_SHOWN + 1])
    if not newest:
        return None
    shown = newest[:_ROUNDS_SHOWN][::-1]
    decisions = with_comments(thread, Decision.objects.filter(request__in=shown))
    rounds = [
        (each, [pair for pair in decisions if pair[0].request_id == each.id], has_role(request, each.role))
        for each in shown
    ]
    return {"rounds": rounds, "left_out": len(newest) > len(shown)}


def of_step(request: HttpRequest, step: Step) -> dict[str, Any] | None:
    review = Request.objects.filter(thread_id=step.thread_id, step=step.number).first()
    if review is None:
        return None
    decisions = with_comments(step.thread, review.decisions.all())
    return {"review": review, "decisions": decisions, "dossier": dossier_of(review)}
