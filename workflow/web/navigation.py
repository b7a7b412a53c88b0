"""The sidebar. Each app adds its entries when it is ready; an entry shows to whoever its view admits."""

from collections.abc import Callable
from dataclasses import dataclass

from django.http import HttpRequest
from django.urls import NoReverseMatch, get_script_prefix, resolve, reverse

from workflow.web.roles import access_of, roles_in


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
