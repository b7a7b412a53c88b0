"""Error pages that need more than a template."""

import sys

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string

from workflow.disk import is_disk_full
from workflow.web.htmx import from_htmx
from workflow.web.signing_in import to_sign_in


def server_error(request: HttpRequest) -> HttpResponse:
    """Drawn without the request, whose session and user need the database."""
    status = 507 if is_disk_full(sys.exception()) else 500
    return HttpResponse(render_to_string(f"{status}.html"), status=status)


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """A form failed the CSRF check, usually because the sign-in that it was made under has ended."""
    if from_htmx(request) and not request.user.is_authenticated:
        return to_sign_in(request)
    return render(request, "403_csrf.html", status=403)
