"""Sends a visitor to sign in and back to the page they were on, and says afterwards how they did."""

from collections.abc import Callable
from typing import Any

from django.contrib.auth import logout
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

_WORDS = {
    "password": "a password",
    "sso": "single sign-on",
    "totp": "an authenticator app",
    "webauthn": "a passkey",
    "recovery_codes": "a recovery code",
    "token": "an API token",
    "session": "the site's own sign-in",
}

session_checks: list[Callable[[HttpRequest], bool]] = []  # apps add these; a session that fails one is ended


def is_signed_in(request: HttpRequest) -> bool:
    if request.user.is_authenticated and not all(check(request) for check in session_checks):
        logout(request)
    return request.user.is_authenticated


def to_sign_in(request: HttpRequest) -> HttpResponse:
    htmx = HtmxDetails(request)
    if not htmx:
        return redirect_to_login(request.get_full_path())
    # htmx would follow a plain redirect and put the sign-in page inside the part it was refreshing.
    return HttpResponseClientRedirect(redirect_to_login(htmx.current_url_abs_path or request.get_full_path()).url)


def sign_in_records(request: HttpRequest) -> list[dict[str, Any]]:
    """What allauth has noted in the session of each step of signing in."""
    return list(request.session.get("account_authentication_methods", []))


def signed_in_by(request: HttpRequest) -> str:
    """Such as "password+totp"; "session" on a site that signs in otherwise."""
    return "+".join(dict.fromkeys(map(_method, sign_in_records(request)))) or "session"


def _method(record: dict[str, Any]) -> str:
    if record["method"] == "mfa":
        return str(record.get("type", "mfa"))
    return "sso" if record["method"] == "socialaccount" else str(record["method"])


def in_words(signed_in: str) -> str:
    return " and ".join(_WORDS.get(method, method) for method in signed_in.split("+"))
