"""The queue's filters. They travel in the address from page to page, so "next" stays among what was asked for."""

from urllib.parse import urlencode

from django.db.models import Q
from django.http import HttpRequest
from django.urls import reverse

from review.access import visible_to
from review.models import Request, RequestQuerySet
from review.wording import folded
from workflow.rules.remarks import one_line
from workflow.web.roles import person_in

ONLY = {"unclaimed": "Unclaimed", "against_policy": "Against policy", "later_round": "Later rounds"}
_NAMES = ("show", "q", "gate", "only")
_MAX_WORDS = 8


def filtered(request: HttpRequest) -> RequestQuerySet:
    rows = _tab(request)
    only = request.GET.get("only")
    if gate := one_line(request.GET.get("gate", "")):
        flow, _, name = gate.rpartition("/")
        rows = rows.filter(flow=flow, gate=name)
    for word in folded(request.GET.get("q", "")).split()[:_MAX_WORDS]:
        rows = rows.filter(search_text__contains=word)
    if only == "unclaimed":
        return rows.unclaimed()
    return rows.filter({"against_policy": Q(against_policy=True), "later_round": ~Q(follows=None)}.get(only or "", Q()))


def is_narrowed(request: HttpRequest) -> bool:
    return any(request.GET.get(name) for name in _NAMES if name != "show")


def carried(request: HttpRequest) -> str:
    query = urlencode({name: request.GET[name] for name in _NAMES if request.GET.get(name)})
    return f"?{query}" if query else ""


def address(request: HttpRequest, name: str, review: Request | None = None) -> str:
    return reverse(f"vidima_review:{name}", args=[review.id] if review else []) + carried(request)


def _tab(request: HttpRequest) -> RequestQuerySet:
    visible = visible_to(request)
    match request.GET.get("show"):
        case "closed":
            return visible.closed()
        case "mine":
            return visible.claimed_by(person_in(request))
        case "expiring":
            return visible.expiring()
    return visible.waiting()
