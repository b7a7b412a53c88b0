from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from workflow.web.roles import AUDITOR, requires
from workflow.web.thread_lists import thread_list


@requires(AUDITOR)
@require_safe
def threads(request: HttpRequest) -> HttpResponse:
    return render(request, "vidima/audit/threads.html", thread_list(request))
