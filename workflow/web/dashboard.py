"""`/`: what runs, what waits and what has ended."""

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_safe

from workflow.health import check_health
from workflow.web import navigation
from workflow.web.content_access import open_content
from workflow.web.htmx import page_or_part
from workflow.web.overview import overview
from workflow.web.roles import OPERATOR, THREAD_READERS, has_role, requires
from workflow.web.thread_lists import thread_list


def _to_own_pages(request: HttpRequest) -> HttpResponse:
    """Everyone lands here after signing in, so those who may not read threads go on to where they work."""
    links = navigation.links_for(request)
    if not links:
        raise PermissionDenied("Your account has no role that opens any page.")
    return redirect(links[0].url)


@requires(*THREAD_READERS, otherwise=_to_own_pages)
@require_safe
def dashboard(request: HttpRequest) -> HttpResponse:
    open_content(request, "threads")
    listed = thread_list(request)
    context = listed | overview(listed) | {"health": check_health(), "may_start": has_role(request, OPERATOR)}
    return page_or_part(request, "vidima/threads/dashboard.html", "vidima/threads/dashboard_live.html", context)
