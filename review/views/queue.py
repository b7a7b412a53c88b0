"""`/review/`: the queue with its filters, claiming and handing over requests, and the calibration page.

Filters are carried in the URL from page to page, so that "next" stays within them.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST, require_safe

from review import claims
from review.accounts.actions import holding
from review.evidence import folded
from review.learning import MIN_DECISIONS
from review.models import Absence, Decision, ReviewRequest, ReviewRequestQuerySet
from review.permissions import gates_by_name, named_by_a_gate, own_request, requires_reviewer, visible_to
from review.ranking import Stake, gate_records
from review.savings import savings_of
from workflow.config import config
from workflow.errors import Refused
from workflow.machine.enums import Actor, one_line
from workflow.store import clock
from workflow.web.http import page_or_part
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, AUDITORS, REVIEWER, grants_in, has_role, person_in, record_reading, requires
from workflow.web.views.dashboard import previews

_CALIBRATION_DAYS = ("7", "30", "90", "365")

ONLY = {"unclaimed": "Unclaimed", "against_policy": "Against policy", "later_round": "Later rounds"}
_FILTER_NAMES = ("show", "q", "gate", "only")
_MAX_WORDS = 8

GOES_ON = "vidima_goes_on_after_deciding"  # in the session: whether deciding opens the next request
_SKIPPED = "vidima_skipped"  # in the session: the time at which each request was skipped
SKIP = timedelta(hours=1)  # for which "next" passes over a skipped request
_MAX_SKIPPED = 500


@dataclass(frozen=True)
class Row:
    request: ReviewRequest
    preview: str
    decisions: list[Decision]
    me: Actor

    @property
    def stake(self) -> Stake | None:
        return Stake.of(self.request.manifest.risk)

    @property
    def final(self) -> Decision | None:
        return next((decision for decision in self.decisions if decision.final), None)

    @property
    def needs_another(self) -> bool:
        return self.request.bars(self.me)


@requires_reviewer
@require_safe
def queue(request: HttpRequest) -> HttpResponse:
    show = request.GET.get("show", "")
    matching = filtered(request)
    me = Actor.of(request.user)
    order = ["-closed_at", "-id"] if show == "closed" else ["rank", "id"]
    page = paginate(request, matching.defer("search_text").prefetch_related("thread", "claimant", "decisions"), order)
    record_reading(request, "review_queue")
    roles_for = grants_in(request).roles_for
    about = previews([each.thread for each in page.rows])
    context = {
        "page": page,
        "rows": [Row(each, about.get(each.thread_id, ""), list(each.decisions.all()), me) for each in page.rows],
        "stand_in": any(each.stand_in for each in page.rows),
        "show": show,
        "tabs": [
            ("", "Waiting", count_waiting(request)),
            ("mine", "Mine", visible_to(request).claimed_by(person_in(request)).count()),
            ("expiring", "Expiring soon", visible_to(request).expiring().count()),
            ("closed", "Closed", None),
        ],
        "matches": matching.count() if _has_filters(request) else None,
        "gates": [
            name
            for name, gate in gates_by_name().items()
            if gate.role is None or gate.role in roles_for(name.rpartition("/")[0])
        ],
        "only": ONLY,
        "absences": Absence.objects.current().filter(Q(user=request.user.pk) | Q(cover=request.user.pk)),
        "carried": carried(request),
    }
    return page_or_part(request, "vidima/review/queue.html", "vidima/review/queue_live.html", context)


def count_waiting(request: HttpRequest) -> int:
    """Counted once, though the sidebar and a tab both show it."""
    if "vidima_waiting" not in vars(request):
        vars(request)["vidima_waiting"] = visible_to(request).waiting().count()
    return int(vars(request)["vidima_waiting"])


def filtered(request: HttpRequest) -> ReviewRequestQuerySet:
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


def _tab(request: HttpRequest) -> ReviewRequestQuerySet:
    visible = visible_to(request)
    match request.GET.get("show"):
        case "closed":
            return visible.closed()
        case "mine":
            return visible.claimed_by(person_in(request))
        case "expiring":
            return visible.expiring()
    return visible.waiting()


def _has_filters(request: HttpRequest) -> bool:
    return any(request.GET.get(name) for name in _FILTER_NAMES if name != "show")


def carried(request: HttpRequest) -> str:
    query = urlencode({name: request.GET[name] for name in _FILTER_NAMES if request.GET.get(name)})
    return f"?{query}" if query else ""


def address(request: HttpRequest, name: str, review: ReviewRequest | None = None) -> str:
    return reverse(f"vidima_review:{name}", args=[review.id] if review else []) + carried(request)


def next_for(request: HttpRequest) -> ReviewRequest | None:
    return claims.take_next(filtered(request), by=person_in(request), skipped=_skipped(request))


def _skipped(request: HttpRequest) -> dict[str, float]:
    since = (clock.now() - SKIP).timestamp()
    return {key: at for key, at in request.session.get(_SKIPPED, {}).items() if at > since}


@requires_reviewer
@require_POST
def take_next(request: HttpRequest, request_id: UUID | None = None) -> HttpResponse:
    person = person_in(request)
    if request_id and (past := own_request(request, request_id)).is_open:
        claims.end_turn(past, by=person)
        latest = [*_skipped(request).items(), (str(past.id), clock.now().timestamp())]
        request.session[_SKIPPED] = dict(latest[-_MAX_SKIPPED:])
    if following := next_for(request):
        request.session.setdefault(GOES_ON, True)  # this person is working through the queue
        return redirect(address(request, "request", following))
    if Absence.objects.current().filter(user=person.pk).exists():
        messages.info(request, "End your absence to take requests.")
    elif filtered(request).waiting().filter(id__in=_skipped(request)).exists():
        messages.info(request, "No other request here is free for you. Open one that you skipped from the list.")
    else:
        messages.info(request, "No other request here is free for you to approve.")
    return redirect(address(request, "queue"))


@requires_reviewer
@require_POST
def claim(request: HttpRequest, request_id: UUID) -> HttpResponse:
    review = own_request(request, request_id)
    person = person_in(request)
    try:
        if "release" in request.POST:
            claims.release(review, by=person)
        elif "to" in request.POST:
            holder = claims.hand_over(review, by=person, to=_colleague(review, request.POST["to"]))
            messages.success(request, f"Handed {str(review.thread_id)[:8]} to {holder.get_username()}.")
            return redirect(address(request, "queue"))
        else:
            seen = review.holder if review.holder and str(review.holder.pk) == request.POST.get("from") else None
            claims.claim(review, by=person, taking_from=seen)
    except Refused as refusal:
        messages.warning(request, str(refusal))
    return redirect(address(request, "request", review))


def _colleague(review: ReviewRequest, name: str) -> Any:
    for person in holding(review.role, review.flow):
        if person.get_username() == name:
            return person
    raise Refused(f"Choose someone who has the role {review.role}.")


@requires(REVIEWER, ADMIN, *AUDITORS, also=named_by_a_gate)
@require_safe
def calibration(request: HttpRequest) -> HttpResponse:
    """The page shows no content, so auditors and admins see every gate. Reviewers see their own."""
    days = request.GET["days"] if request.GET.get("days") in _CALIBRATION_DAYS else "30"
    requests = ReviewRequest.objects.all() if has_role(request, ADMIN, *AUDITORS) else visible_to(request)
    context = {
        "gates": gate_records(recent := requests.filter(closed_at__gte=clock.now() - timedelta(days=int(days)))),
        "learning": list(savings_of(recent)),
        "needed": MIN_DECISIONS,
        "quarters": [(f"{percent}%", f"{100 - percent}%") for percent in range(0, 101, 25)],
        "days": days,
        "spans": _CALIBRATION_DAYS,
        "share": config().spot_check_share,
    }
    return render(request, "vidima/review/calibration.html", context)
