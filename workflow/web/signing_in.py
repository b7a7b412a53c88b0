"""Sends a visitor to sign in, and afterwards back to the page they were on."""

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails


def to_sign_in(request: HttpRequest) -> HttpResponse:
    htmx = HtmxDetails(request)
    if not htmx:
        return redirect_to_login(request.get_full_path())
    # htmx would follow a plain redirect and put the sign-in page inside the part it was refreshing.
    return HttpResponseClientRedirect(redirect_to_login(htmx.current_url_abs_path or request.get_full_path()).url)


def signed_in_by(request: HttpRequest) -> str:
    """Such as "password", from allauth's record in the session; plain "session" on a site that signs in otherwise."""
    methods = (record["method"] for record in request.session.get("account_authentication_methods", []))
    return "+".join(dict.fromkeys(methods)) or "session"
