"""Sidebar entries, and the slots of thread pages that other apps fill, so that `workflow` need not import those apps.

Each app registers its own where its URLs are defined, so commands and workers do not load them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar
from uuid import UUID

from django.http import HttpRequest
from django.template.loader import render_to_string
from django.urls import NoReverseMatch, URLResolver, get_resolver, get_script_prefix, get_urlconf, reverse

from workflow.models import Step, Thread
from workflow.web.permissions import Access, access_of, acting_in, grants_in, may_read_content

T = TypeVar("T")
ContextBuilder = Callable[[HttpRequest, T], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Entry:
    label: str
    url_name: str
    icon: str
    order: int
    count: Callable[[HttpRequest], int] = lambda request: 0  # items that wait for this user
    alarms: Callable[[HttpRequest], int] = lambda request: 0  # items that have gone wrong
    if_any: bool = False  # shown only while its count is above zero


@dataclass(frozen=True)
class Link:
    entry: Entry
    url: str
    count: int
    alarms: int
    is_current: bool


@dataclass(frozen=True)
class Search:
    """A page that takes `?q=`. The search box leads to the first that its user may open."""

    label: str
    url_name: str
    order: int


_entries: dict[str, Entry] = {}
_searches: set[Search] = set()


def add(entry: Entry) -> None:
    _entries[entry.url_name] = entry


def add_search(search: Search) -> None:
    _searches.add(search)


def search_for(request: HttpRequest) -> Search | None:
    ordered = sorted(_searches, key=lambda search: search.order)
    return next((search for search in ordered if _way_to(request, search.url_name)[1]), None)


def links_for(request: HttpRequest) -> list[Link]:
    """The entries whose views this user may open."""
    urls: dict[Entry, str] = {}
    counts: dict[Entry, tuple[int, int]] = {}
    sections = []  # hidden ones too, so that their pages are not taken for the dashboard's
    for entry in sorted(_entries.values(), key=lambda entry: entry.order):
        url, teams = _way_to(request, entry.url_name)
        sections.append(url)
        if teams:
            urls[entry] = url
            with acting_in(request, teams):
                counts[entry] = entry.count(request), entry.alarms(request)
    urls = {entry: url for entry, url in urls.items() if counts[entry][0] or not entry.if_any or url == request.path}
    current = max(filter(request.path.startswith, sections), key=len, default=None)
    return [Link(entry, url, *counts[entry], url == current) for entry, url in urls.items()]


def _way_to(request: HttpRequest, url_name: str) -> tuple[str, list[str]]:
    """A page's URL, and the teams in which this user may open it."""
    try:
        url = reverse(url_name)
    except NoReverseMatch:  # a host site may leave out an app's pages
        return "", []
    access = _access_at(get_resolver(get_urlconf()), "/" + url.removeprefix(get_script_prefix()))
    return url, access.teams(grants_in(request)) if access else []


@lru_cache(maxsize=256)  # each page asks for every entry, and resolving tries each route in turn
def _access_at(resolver: URLResolver, path: str) -> Access | None:
    return access_of(resolver.resolve(path).func)


class Slot(Generic[T]):
    def __init__(self) -> None:
        self._templates: dict[str, tuple[int, ContextBuilder[T]]] = {}

    def add(self, template: str, context: ContextBuilder[T], *, order: int = 50, content_free: bool = False) -> None:
        """Show `template` here whenever `context` returns a context. `context` must check the user's role.

        A user who may not read content sees it only if it is `content_free`.
        """

        def guarded(request: HttpRequest, subject: T) -> Mapping[str, Any] | None:
            return context(request, subject) if content_free or may_read_content(request) else None

        self._templates[template] = (order, guarded)

    def render(self, request: HttpRequest, subject: T) -> list[str]:
        ordered = sorted(self._templates.items(), key=lambda item: item[1][0])
        contexts = ((template, build(request, subject)) for template, (_, build) in ordered)
        return [render_to_string(template, context, request) for template, context in contexts if context is not None]


# These are refreshed while a thread runs, so an action with a form should link to a page of its own.
thread_actions: Slot[Thread] = Slot()  # buttons beside the title
thread_panels: Slot[Thread] = Slot()  # cards above the steps
thread_tabs: Slot[Thread] = Slot()  # links to other pages about the thread
gone_threads: Slot[UUID] = Slot()  # a whole page, in place of a 404
step_panels: Slot[Step] = Slot()

# By app: each gives a thread that has the file with this SHA-256, if the app shows the file to this user.
file_holders: dict[str, Callable[[HttpRequest, str], UUID | None]] = {}
