"""Each flow's periods, what is due, what is on hold, and what has expired."""

from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from audit.models import Hold, Tombstone
from audit.retention.enforcing import due_threads
from audit.retention.periods import periods_of_all_flows
from workflow.errors import Refused
from workflow.models import Event
from workflow.rules.chain import INSTALLATION
from workflow.web.paging import PAGE_SIZE, paginate
from workflow.web.roles import ADMIN, AUDITORS, requires


@requires(*AUDITORS, ADMIN)
@require_safe
def retention(request: HttpRequest) -> HttpResponse:
    tombstones = paginate(request, Tombstone.objects.all(), ["-seq"], name="tombstones")
    expiries = Event.objects.filter(chain=INSTALLATION, seq__in=[each.seq for each in tombstones.rows])
    context: dict[str, Any] = {
        "holds": paginate(request, Hold.objects.select_related("thread"), ["-since", "-thread_id"], name="holds"),
        "tombstones": tombstones,
        "expiries": expiries.order_by("-seq"),
    }
    try:
        context["periods"] = periods_of_all_flows()
        if "dry_run" in request.GET:
            due = list(islice(due_threads(), PAGE_SIZE + 1))
            context |= {"dry_run": True, "due": due[:PAGE_SIZE], "more_due": len(due) > PAGE_SIZE}
    except Refused as refusal:
        context["fault"] = str(refusal)
    return render(request, "vidima/audit/records/retention.html", context)
