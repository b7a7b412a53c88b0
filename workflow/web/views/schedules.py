"""The form that pauses or resumes a schedule."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.models import StoredSchedule
from workflow.schedules import pause_schedule, resume_schedule
from workflow.web.http import typed_text
from workflow.web.permissions import OPERATOR, requires


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def switch_schedule(request: HttpRequest, flow: str, name: str, verb: str) -> HttpResponse:
    schedule = get_object_or_404(StoredSchedule, flow=flow, name=name)
    reason, refusal = typed_text(request, "reason"), ""
    if request.method == "POST":
        try:
            switch = pause_schedule if verb == "pause" else resume_schedule
            switch(flow, name, by=Actor.of(request.user), reason=reason)
        except Refused as refused:
            refusal = str(refused)
        else:
            messages.success(request, f"The schedule {name} is {verb}d.")
            return redirect("vidima_workflow:dashboard")
    context = {"schedule": schedule, "verb": verb, "reason": reason, "refusal": refusal}
    return render(request, "vidima/operations/switch_schedule.html", context, status=422 if refusal else 200)
