"""Decisions with their comments, which are content and so live in blobs."""

from collections.abc import Iterable

from django.http import HttpRequest

from review.models import Decision
from workflow.models import Thread
from workflow.web.remarks import remarks


def with_comments(thread: Thread, decisions: Iterable[Decision]) -> list[tuple[Decision, str]]:
    decisions = list(decisions)
    comments = remarks(thread, [decision.comment_ref for decision in decisions])
    return [(decision, comments.get(decision.comment_ref, "")) for decision in decisions]


def typed_comment(request: HttpRequest, name: str = "comment") -> str:
    return request.POST.get(name, "").replace("\r\n", "\n")
