"""Roles, second factors, single sign-on and mail."""

import os
from typing import Any
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

from vidima.settings import core

# The counts behind the limits on signing in. As files, they hold across web processes and restarts.
CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": core.HOME / "cache",
        "OPTIONS": {"MAX_ENTRIES": 10_000},
    }
}

VIDIMA_GROUP_PREFIX = ""  # every group of the standalone site is a role

MFA_SUPPORTED_TYPES = ["webauthn", "totp", "recovery_codes"]
MFA_WEBAUTHN_USER_VERIFICATION = "required"
MFA_ALLOW_UNVERIFIED_EMAIL = True  # an admin or the provider gave the address, and nothing is recovered through it
MFA_TOTP_ISSUER = "Vidima"
MFA_TOTP_TOLERANCE = 1

SOCIALACCOUNT_ADAPTER = "review.accounts.sso.GroupsAsRoles"
SOCIALACCOUNT_EMAIL_VERIFICATION = "none"
SOCIALACCOUNT_LOGIN_ON_GET = True  # the content policy lets no form lead to another site


def _variable(name: str, default: str | None = None) -> str:
    value = os.environ.get(f"VIDIMA_OIDC_{name}") or default
    if value is None:
        raise ImproperlyConfigured(f"VIDIMA_OIDC_URL is set, so VIDIMA_OIDC_{name} must be too.")
    return value


def openid_provider() -> dict[str, Any]:
    pairs = [pair.rpartition("=") for pair in _variable("ROLES").split(";") if pair.strip()]
    roles = [(group.strip(), role.strip()) for group, _, names in pairs for role in names.split(",")]
    if not roles or not all(group and role for group, role in roles):
        raise ImproperlyConfigured("VIDIMA_OIDC_ROLES must look like support=reviewer; leads=reviewer,admin")
    settings = {
        "server_url": _variable("URL").rstrip("/"),
        "oauth_pkce_enabled": True,
        "groups_claim": _variable("GROUPS_CLAIM", "groups"),
        "roles": roles,
    }
    if scopes := _variable("SCOPES", "").replace(",", " ").split():
        settings["scope"] = list(dict.fromkeys(["openid", *scopes]))
    client = {"client_id": _variable("CLIENT_ID"), "secret": _variable("CLIENT_SECRET", "")}
    app = {"provider_id": "sso", "name": _variable("NAME", "single sign-on"), **client, "settings": settings}
    return {"openid_connect": {"APPS": [app]}}


def mail_server(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
        port = parts.port or {"smtp": 25, "smtp+starttls": 587, "smtps": 465}.get(parts.scheme)
        if parts.scheme not in ("smtp", "smtp+starttls", "smtps") or not parts.hostname:
            raise ValueError
    except ValueError:
        # Without the cause, which could repeat a password.
        raise ImproperlyConfigured(
            "VIDIMA_SMTP_URL must look like smtp+starttls://user:password@host:587, or start with smtps or smtp."
        ) from None
    return {
        "EMAIL_BACKEND": "django.core.mail.backends.smtp.EmailBackend",
        "EMAIL_HOST": parts.hostname,
        "EMAIL_PORT": port,
        "EMAIL_HOST_USER": unquote(parts.username or ""),
        "EMAIL_HOST_PASSWORD": unquote(parts.password or ""),
        "EMAIL_USE_TLS": parts.scheme == "smtp+starttls",
        "EMAIL_USE_SSL": parts.scheme == "smtps",
    }


if os.environ.get("VIDIMA_OIDC_URL"):
    SOCIALACCOUNT_PROVIDERS = openid_provider()
    SESSION_COOKIE_AGE = 12 * 3600

EMAIL_BACKEND = "review.notifications.Backend"
EMAIL_TIMEOUT = 20
DEFAULT_FROM_EMAIL = os.environ.get("VIDIMA_MAIL_FROM") or "Vidima <vidima@localhost>"
if _url := os.environ.get("VIDIMA_SMTP_URL"):
    globals().update(mail_server(_url))
