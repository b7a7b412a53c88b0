"""Error pages that need more than a template."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from workflow.web.htmx import from_htmx
from workflow.web.signing_in import to_sign_in


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    """A form failed the CSRF check, usually because the sign-in that it was made under has ended."""
    if from_htmx(request) and not request.user.is_authenticated:
        return to_sign_in(request)
    return render(request, "403_csrf.html", status=403)
