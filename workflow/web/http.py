"""Helpers for htmx responses and posted text, the error pages, and `/healthz`. No htmx middleware is needed."""

import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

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


def page_or_part(
    request: HttpRequest, page: str, part: str, context: Mapping[str, Any], *, status: int = 200
) -> HttpResponse:
    """Render the whole page, or only the fragment `part` for an htmx request."""
    template = "vidima/part.html" if from_htmx(request) else page
    response = render(request, template, {**context, "part_template": part}, status=status)
    patch_vary_headers(response, ["HX-Request"])
    return response


def go_to(request: HttpRequest, url: str) -> HttpResponse:
    """Redirect the whole page. htmx would follow a plain redirect and swap its response into the fragment."""
    return HttpResponseClientRedirect(url) if from_htmx(request) else redirect(url)


def drop_draft(response: HttpResponse, key: str) -> HttpResponse:
    """Have the next page drop the browser's drafts of the forms whose `data-keep` starts with `key`."""
    response.set_cookie("vidima_sent", quote(key, safe=""), max_age=300, samesite="Strict")
    return response


def from_htmx(request: HttpRequest) -> bool:
    return bool(HtmxDetails(request))


def typed_text(request: HttpRequest, name: str) -> str:
    return as_typed(request.POST.get(name, ""))


def as_typed(posted: str) -> str:
    """Browsers post every line break as CRLF."""
    return posted.replace("\r\n", "\n")


def server_error(request: HttpRequest) -> HttpResponse:
    """Rendered without the request, because its session and user need the database."""
    status = 507 if is_disk_full(sys.exception()) else 500
    return HttpResponse(render_to_string(f"{status}.html"), status=status)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """The CSRF failure page. The usual cause is that the session in which the form was opened has ended."""
    if from_htmx(request) and not request.user.is_authenticated:
        return to_sign_in(request)
    return render(request, "403_csrf.html", status=403)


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
