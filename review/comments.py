"""Decisions with their comments, which are content and so live in blobs."""

from collections.abc import Iterable

from review.models import Decision
from workflow.models import Thread
from workflow.web.remarks import remarks


def with_comments(thread: Thread, decisions: Iterable[Decision]) -> list[tuple[Decision, str]]:
    decisions = list(decisions)
    comments = remarks(thread, [decision.comment_ref for decision in decisions])
    return [(decision, comments.get(decision.comment_ref, "")) for decision in decisions]
