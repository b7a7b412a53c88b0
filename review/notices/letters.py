"""What a mail says: counts, the names of flows and gates, and links to pages that need a sign-in."""

import contextlib
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlencode, urljoin
from uuid import UUID

from django.urls import NoReverseMatch, reverse

from review.models import Notice
from workflow.config import config

# For one and for several, the most pressing first.
_NEWS: dict[str, tuple[str, str]] = {
    Notice.Kind.UNKNOWN_EFFECT: ("effect needs reconciling", "effects need reconciling"),
    Notice.Kind.EXPIRING: ("request is about to expire", "requests are about to expire"),
    Notice.Kind.HANDED_OVER: ("request was handed to you", "requests were handed to you"),
    Notice.Kind.OPENED: ("request waits for review", "requests wait for review"),
}
_FOOT = "These links only open pages. Nothing is decided until you sign in and decide."


class Line(NamedTuple):
    kind: str
    flow: str
    gate: str | None
    number: int
    request: UUID | None  # where it is about just one


def letter(lines: list[Line]) -> tuple[str, str]:
    """Subject and body."""
    lines = sorted(lines, key=lambda line: (list(_NEWS).index(line.kind), line.flow, line.gate or ""))
    totals: Counter[str] = Counter()
    paragraphs = []
    for line in lines:
        totals[line.kind] += line.number
        where = f"{line.flow}, at {line.gate}" if line.gate else line.flow
        paragraphs.append(f"{_news(line.kind, line.number)} in {where}:\n{urljoin(config().url, _path(line))}")
    subject = "Vidima: " + ", ".join(_news(kind, number) for kind, number in totals.items())
    return subject, "\n\n".join([*paragraphs, _FOOT]) + "\n"


def _news(kind: str, number: int) -> str:
    return f"{number:,} {_NEWS[kind][number != 1]}"


def _path(line: Line) -> str:
    with contextlib.suppress(NoReverseMatch):  # a host site may leave pages out
        if line.request:
            return reverse("vidima_review:request", args=[line.request])
        if line.gate:
            return f"{reverse('vidima_review:queue')}?{urlencode({'gate': f'{line.flow}/{line.gate}'})}"
        return reverse("vidima_reconcile:queue")
    return ""
