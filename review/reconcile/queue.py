"""`/reconcile/`: alarms, then what waits for an admin, oldest first, and what has been settled."""

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from review.reconcile.models import Alarm, Doubt
from workflow.health import check_restore
from workflow.models import Step
from workflow.rules.words import StepStatus
from workflow.web.gists import gists
from workflow.web.htmx import page_or_part
from workflow.web.paging import PAGE_SIZE, paginate
from workflow.web.roles import ADMIN, requires


def count_waiting(request: HttpRequest) -> int:
    return Doubt.objects.waiting().count()


def count_alarms(request: HttpRequest) -> int:
    return Alarm.objects.sounding().count()


@requires(ADMIN)
@require_safe
def queue(request: HttpRequest) -> HttpResponse:
    settled = request.GET.get("show") == "settled"
    doubts = Doubt.objects.select_related("thread")
    if settled:
        page = paginate(request, doubts.filter(settled_at__isnull=False), ["-settled_at", "-id"])
    else:
        page = paginate(request, doubts.waiting(), ["opened_at", "id"])
    about = gists([doubt.thread for doubt in page.rows])
    steps = Step.objects.filter(thread_id__in=[doubt.thread_id for doubt in page.rows], status=StepStatus.UNKNOWN)
    causes = {(thread, number): reason for thread, number, reason in steps.values_list("thread", "number", "reason")}
    context = {
        "page": page,
        "rows": [(row, about.get(row.thread_id, ""), causes.get((row.thread_id, row.step), "")) for row in page.rows],
        "alarms": Alarm.objects.sounding().select_related("doubt__thread")[:PAGE_SIZE],
        "health": check_restore(),
        "settled": settled,
        "waiting": count_waiting(request),
    }
    return page_or_part(request, "vidima/reconcile/queue.html", "vidima/reconcile/queue_live.html", context)
