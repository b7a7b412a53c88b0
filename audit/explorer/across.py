"""What every page across threads begins with, and the rows of threads that they list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from audit.explorer.filters import Filters
from audit.explorer.index import tags
from audit.explorer.index.updating import catch_up_briefly
from audit.explorer.selection import MOST_ADDED_UP, Selection
from audit.models.index import ThreadCost, ThreadEntry
from workflow.models import Thread
from workflow.web.content_access import open_content
from workflow.web.gists import gists
from workflow.web.thread_head import standing_of

_FACTS_LISTED = 4


class Listed(NamedTuple):
    thread: Thread
    gist: str
    standing: str
    facts: list[tuple[str, str]]
    stand_in: bool
    had: list[str]


@dataclass
class Across:
    request: HttpRequest

    def __post_init__(self) -> None:
        self.is_current = catch_up_briefly()
        self.filters = Filters(self.request)
        self.selection = Selection(self.filters, patient="all" in self.request.GET)

    def render(self, template: str, context: dict[str, Any]) -> HttpResponse:
        self.filters.offer_choices()
        shared = {"filters": self.filters, "is_behind": not self.is_current, "most_added_up": MOST_ADDED_UP}
        return render(self.request, template, shared | context, status=400 if self.filters.errors else 200)

    def listing(self, entries: Sequence[ThreadEntry]) -> dict[str, Any]:
        """The context of `vidima/audit/rows.html`."""
        found = Thread.objects.in_bulk([entry.id for entry in entries])
        threads = [found[entry.id] for entry in entries if entry.id in found]
        readable = bool(threads) and open_content(self.request, "list", threads=[str(each.id) for each in threads])
        about = gists(threads) if readable else {}
        lines = set(ThreadCost.objects.filter(thread_id__in=found).values_list("thread_id", "purpose", "stand_in"))
        purposes = {line[:2] for line in lines}
        nominal = {line[0] for line in lines if line[2]}
        rows = [
            Listed(
                thread,
                about.get(thread.id, ""),
                standing_of(thread, readable=readable),
                list(tags.fact_values(thread.facts))[:_FACTS_LISTED] if readable else [],
                thread.id in nominal,
                [purpose for purpose in (tags.RETRY, tags.LOST) if (thread.id, purpose) in purposes],
            )
            for thread in threads
        ]
        return {"rows": rows, "readable": readable, "stand_in": bool(nominal)}
