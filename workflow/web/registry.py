"""The sidebar. Each app adds its entries when it is ready; an entry shows to whoever its view admits.

Places on a page that other apps fill, so that `workflow` need not import them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from uuid import UUID

from django.http import HttpRequest
from django.template.loader import render_to_string
from django.urls import NoReverseMatch, get_script_prefix, resolve, reverse

from workflow.web.permissions import access_of, may_read_content, roles_in


@dataclass(frozen=True)
class Entry:
    label: str
    url_name: str
    icon: str
    order: int
    count: Callable[[HttpRequest], int] | None = None  # how many things wait there for this visitor
    alarms: Callable[[HttpRequest], int] | None = None  # how many things there have gone wrong


@dataclass(frozen=True)
class Link:
    entry: Entry
    url: str
    count: int
    alarms: int
    is_current: bool


_entries = {"vidima_workflow:dashboard": Entry("Threads", "vidima_workflow:dashboard", "threads", order=10)}


def add(entry: Entry) -> None:
    _entries[entry.url_name] = entry


def links_for(request: HttpRequest) -> list[Link]:
    urls: dict[Entry, str] = {}
    for entry in sorted(_entries.values(), key=lambda entry: entry.order):
        try:
            url = reverse(entry.url_name)
        except NoReverseMatch:  # a host site may install an app and leave out its pages
            continue
        access = access_of(resolve("/" + url.removeprefix(get_script_prefix())).func)
        if access and access.admits(roles_in(request)):
            urls[entry] = url
    current = max(filter(request.path.startswith, urls.values()), key=len, default=None)
    return [
        Link(entry, url, _ask(entry.count, request), _ask(entry.alarms, request), url == current)
        for entry, url in urls.items()
    ]


def _ask(count: Callable[[HttpRequest], int] | None, request: HttpRequest) -> int:
    return count(request) if count else 0


if TYPE_CHECKING:
    from workflow.models import Step, Thread

T = TypeVar("T")
Filler = Callable[[HttpRequest, T], Mapping[str, Any] | None]


class Slot(Generic[T]):
    def __init__(self) -> None:
        self._fillers: dict[str, tuple[int, Filler[T]]] = {}

    def add(self, template: str, context: Filler[T], *, order: int = 50, content_free: bool = False) -> None:
        """Show `template` here whenever `context` returns one. Checking the visitor's role is up to `context`.

        Someone who may not read content gets it only if it is `content_free` for them.
        """

        def guarded(request: HttpRequest, subject: T) -> Mapping[str, Any] | None:
            return context(request, subject) if content_free or may_read_content(request) else None

        self._fillers[template] = (order, guarded)

    def render(self, request: HttpRequest, subject: T) -> list[str]:
        ordered = sorted(self._fillers.items(), key=lambda item: item[1][0])
        contexts = ((template, filler(request, subject)) for template, (_, filler) in ordered)
        return [render_to_string(template, context, request) for template, context in contexts if context is not None]


# These are redrawn while a thread moves, so an action that needs typing should link to a page of its own.
thread_actions: "Slot[Thread]" = Slot()  # buttons beside the title
thread_panels: "Slot[Thread]" = Slot()  # cards above the steps
thread_tabs: "Slot[Thread]" = Slot()  # links to other pages about the thread
gone_threads: "Slot[UUID]" = Slot()  # a whole page, in place of a 404
step_panels: "Slot[Step]" = Slot()
