"""`/review/`: what waits for this person's roles, in the order in which a look prevents most harm."""

from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from review.access import gates_by_name, requires_reviewer, visible_to
from review.models import Decision, Request
from review.pages import filters
from review.ranking import Stake
from workflow.rules.actors import Actor
from workflow.web.gists import gists
from workflow.web.htmx import page_or_part
from workflow.web.paging import paginate
from workflow.web.roles import has_role, person_in


@dataclass(frozen=True)
class Row:
    request: Request
    gist: str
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


def count_waiting(request: HttpRequest) -> int:
    """Counted once, though the sidebar and a tab both show it."""
    if "vidima_waiting" not in vars(request):
        vars(request)["vidima_waiting"] = visible_to(request).waiting().count()
    return int(vars(request)["vidima_waiting"])


@requires_reviewer
@require_safe
def queue(request: HttpRequest) -> HttpResponse:
    show = request.GET.get("show", "")
    matching = filters.filtered(request)
    me = Actor.of(request.user)
    order = ["-closed_at", "-id"] if show == "closed" else ["rank", "id"]
    page = paginate(request, matching.defer("search_text").prefetch_related("thread", "claimant", "decisions"), order)
    about = gists([each.thread for each in page.rows])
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
        "matches": matching.count() if filters.is_narrowed(request) else None,
        "gates": [name for name, gate in gates_by_name().items() if has_role(request, gate.role)],
        "only": filters.ONLY,
        "carried": filters.carried(request),
    }
    return page_or_part(request, "vidima/review/queue.html", "vidima/review/queue_live.html", context)
