"""Why a thread cost what it did, against its flow's median, and each call that it paid for."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from audit.explorer.story.causes import causes
from audit.explorer.story.median import median_of
from workflow.web.paging import paginate
from workflow.web.roles import AUDITORS, requires
from workflow.web.thread_head import open_thread


@requires(*AUDITORS)
@require_safe
def cost(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread, head = open_thread(request, thread_id, "cost")
    page = paginate(request, thread.calls.all(), ["number"])
    steps = {step.number: step for step in thread.steps.filter(number__in={call.step for call in page.rows})}
    context: dict[str, Any] = {"page": page, "calls": [(call, steps.get(call.step)) for call in page.rows]}
    if median := median_of(thread.flow):
        found = causes(thread, median.thread)
        usual = median.thread.cost_nanos
        largest = max((abs(cause.nanos) for cause in found), default=1)
        context |= {
            "median": median,
            "causes": [(cause, f"{abs(cause.nanos) / largest:.2%}") for cause in found],
            "difference": thread.cost_nanos - usual,
            "times": f"{thread.cost_nanos / usual:,.1f}" if usual else "",
        }
    return render(request, "vidima/audit/story/cost.html", head | context)
