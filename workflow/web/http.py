"""Error pages that need more than a template.

`/healthz`, for load balancers and supervisors.

One view serves both a whole page and the part of it that htmx asks for. No middleware is needed.

Text as its writer typed it. A browser posts every line break as CRLF.
"""

import sys
from collections.abc import Mapping
from typing import Any

from django.db import DatabaseError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.utils.cache import patch_vary_headers
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from workflow.errors import is_disk_full
from workflow.web.permissions import public, to_sign_in


@public
@never_cache
@require_safe
def healthz(request: HttpRequest) -> JsonResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        return JsonResponse({"status": "the database does not answer"}, status=503)
    return JsonResponse({"status": "ok"})


def from_htmx(request: HttpRequest) -> bool:
    return bool(HtmxDetails(request))


def page_or_part(
    request: HttpRequest, page: str, part: str, context: Mapping[str, Any], *, status: int = 200
) -> HttpResponse:
    template = "vidima/part.html" if from_htmx(request) else page
    response = render(request, template, {**context, "part_template": part}, status=status)
    patch_vary_headers(response, ["HX-Request"])
    return response


def go_to(request: HttpRequest, url: str) -> HttpResponse:
    """A redirect of the whole page. htmx would follow a plain one, and put its answer inside the part."""
    return HttpResponseClientRedirect(url) if from_htmx(request) else redirect(url)


def server_error(request: HttpRequest) -> HttpResponse:
    """Drawn without the request, whose session and user need the database."""
    status = 507 if is_disk_full(sys.exception()) else 500
    return HttpResponse(render_to_string(f"{status}.html"), status=status)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """A form failed the CSRF check, usually because the sign-in that it was made under has ended."""
    if from_htmx(request) and not request.user.is_authenticated:
        return to_sign_in(request)
    return render(request, "403_csrf.html", status=403)


def as_typed(posted: str) -> str:
    return posted.replace("\r\n", "\n")


def typed_text(request: HttpRequest, name: str) -> str:
    return as_typed(request.POST.get(name, ""))
