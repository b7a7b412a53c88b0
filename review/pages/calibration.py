"""`/review/calibration/`. It holds no content, so auditors and admins see every gate; reviewers see their own."""

from datetime import timedelta

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from review.access import named_by_a_gate, visible_to
from review.calibration import gate_records
from review.models import Request
from workflow.config import config
from workflow.engine import clock
from workflow.web.roles import ADMIN, AUDITORS, REVIEWER, has_role, requires

_SPANS = ("7", "30", "90", "365")


@requires(REVIEWER, ADMIN, *AUDITORS, also=named_by_a_gate)
@require_safe
def calibration(request: HttpRequest) -> HttpResponse:
    days = request.GET["days"] if request.GET.get("days") in _SPANS else "30"
    requests = Request.objects.all() if has_role(request, ADMIN, *AUDITORS) else visible_to(request)
    context = {
        "gates": gate_records(requests.filter(closed_at__gte=clock.now() - timedelta(days=int(days)))),
        "days": days,
        "spans": _SPANS,
        "share": config().spot_check_share,
    }
    return render(request, "vidima/review/calibration.html", context)
