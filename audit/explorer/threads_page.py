"""`/audit/`: the threads that match, newest or dearest first."""

from django.db.models import Sum
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from audit.explorer.across import Across
from workflow.web.paging import paginate
from workflow.web.roles import AUDITORS, requires

NEWEST, DEAREST = ["-created_at", "-id"], ["-cost_nanos", "-id"]


@requires(*AUDITORS)
@require_safe
def threads(request: HttpRequest) -> HttpResponse:
    across = Across(request)
    by_cost = request.GET.get("order") == "cost"
    page = paginate(request, across.selection.entries(), DEAREST if by_cost else NEWEST)
    context = {"page": page, "by_cost": by_cost, **across.listing(page.rows)}
    if (rows := across.selection.path_rows()) is not None:
        context["totals"] = rows.aggregate(
            count=Sum("threads", default=0),
            nanos=Sum("cost_nanos", default=0),
            unpriced=Sum("unpriced_calls", default=0),
        )
    return across.render("vidima/audit/threads.html", context)
