"""Django settings for the standalone site, read from the environment. Importing this writes nothing to disk."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import dj_database_url
from csp.constants import NONE, SELF
from django.core.exceptions import ImproperlyConfigured
from django.utils.functional import lazy

from vidima.logs import logging_settings
from vidima.processes.home import secret_key
from workflow.config import config
from workflow.teams import is_grant

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_MIN_KEY_LENGTH = 50
_SMTP_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}

# Database, broker and secret key


HOME = config().home
SECRET_KEY = os.environ.get("SECRET_KEY") or lazy(secret_key, str)(HOME)

_database: dj_database_url.DBConfig
if _url := os.environ.get("DATABASE_URL"):
    try:
        _database = dj_database_url.parse(_url)
    except ValueError:
        # Without the cause, which could repeat a password.
        raise ImproperlyConfigured("DATABASE_URL must look like postgres://user:password@host:5432/name.") from None
else:
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(HOME / "vidima.sqlite3")}

if _database["ENGINE"] == "django.db.backends.sqlite3":
    _database["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        # A transaction that begins as a reader cannot wait for the write lock: it fails at once.
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
    }
else:
    # Only the engine uses prepared statements. vidima/pooler.py turns them off behind PgBouncer.
    _database["OPTIONS"] = {"connect_timeout": 10, "prepare_threshold": 5, **_database.get("OPTIONS", {})}

DATABASES = {"default": {**_database, "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
TIME_ZONE = "UTC"

VIDIMA_CELERY_APP = "vidima.celery.app"
try:
    _ = [urlsplit(url).port for url in os.environ.get("CELERY_BROKER_URL", "").split(";")]
except ValueError:
    # Celery would quote a part of the password, which it takes for the port.
    raise ImproperlyConfigured(
        "CELERY_BROKER_URL must look like redis://user:password@host:6379/0, with the password percent-encoded."
    ) from None

LOGGING = logging_settings(default_format="plain")


# Apps, pages and sign-in


# A checkout keeps templates and static files at its top; a wheel carries them inside the `workflow` app.
_TOP = Path(__file__).resolve().parents[1]
_CHECKOUT = (_TOP / "templates" / "vidima").is_dir()
_TEMPLATES = (_TOP if _CHECKOUT else _TOP / "workflow") / "templates"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_htmx",
    "allauth",
    "allauth.account",
    "allauth.mfa",
    "allauth.socialaccount",
    # Only where it is used, since it imports an HTTP client.
    *(["allauth.socialaccount.providers.openid_connect"] if os.environ.get("VIDIMA_OIDC_URL") else []),
    "vidima",
    "workflow",
    "review",
    "audit",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
]

ALLOWED_HOSTS = os.environ.get("ALLOWED_HOSTS", "").replace(",", " ").split() or list(LOOPBACK_NAMES)
ROOT_URLCONF = "vidima.urls"
WSGI_APPLICATION = "vidima.wsgi.application"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # `site` restyles sign-in and error pages. It is on this path alone, so a host site keeps its own.
        "DIRS": [_TEMPLATES / "vidima" / "site"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # no collectstatic step

CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": [NONE],
        "script-src": [SELF],
        "style-src": [SELF],
        "img-src": [SELF, "data:"],  # for the images that release 0.1 stored inside values
        "font-src": [SELF],
        "connect-src": [SELF],
        "form-action": [SELF],
        "base-uri": [NONE],
        "frame-ancestors": [NONE],
    },
}
CSRF_FAILURE_VIEW = "workflow.web.http.stale_form"
# Browsers share cookies between ports, so the usual names would clash with any other Django site on localhost.
SESSION_COOKIE_NAME = "vidima_session"
CSRF_COOKIE_NAME = "vidima_csrf"
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 1024 * 1024  # room for the largest value, percent-encoded
DATA_UPLOAD_MAX_NUMBER_FIELDS = 20_000  # a form has one for each member of each item of a list

AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "account_login"
LOGIN_REDIRECT_URL = "vidima_workflow:dashboard"
ACCOUNT_LOGOUT_REDIRECT_URL = "account_login"
ACCOUNT_ADAPTER = "review.accounts.adapter.AccountAdapter"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_SESSION_REMEMBER = True


# Roles, second factors, single sign-on and mail


# Counts of failed sign-ins. In files, so that web processes share them and a restart keeps them.
CACHES: dict[str, dict[str, object]] = {
    "default": {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": HOME / "cache",
        "OPTIONS": {"MAX_ENTRIES": 10_000},
    }
}

VIDIMA_GROUP_PREFIX = ""  # every group of the standalone site is a role

MFA_SUPPORTED_TYPES = ["webauthn", "totp", "recovery_codes"]
MFA_WEBAUTHN_USER_VERIFICATION = "required"
MFA_ALLOW_UNVERIFIED_EMAIL = True  # an admin or the provider gave the address, and nothing is recovered through it
MFA_TOTP_ISSUER = "Vidima"
MFA_TOTP_TOLERANCE = 1

SOCIALACCOUNT_ADAPTER = "review.accounts.adapter.GroupsAsRoles"
SOCIALACCOUNT_EMAIL_VERIFICATION = "none"
SOCIALACCOUNT_LOGIN_ON_GET = True  # the content policy lets no form lead to another site


def _oidc_variable(name: str, default: str | None = None) -> str:
    value = os.environ.get(f"VIDIMA_OIDC_{name}") or default
    if value is None:
        raise ImproperlyConfigured(f"VIDIMA_OIDC_URL is set, so VIDIMA_OIDC_{name} must be too.")
    return value


def openid_provider() -> dict[str, Any]:
    pairs = [pair.rpartition("=") for pair in _oidc_variable("ROLES").split(";") if pair.strip()]
    roles = [(group.strip(), role.strip()) for group, _, names in pairs for role in names.split(",")]
    if not roles or not all(group and role and is_grant(role) for group, role in roles):
        raise ImproperlyConfigured("VIDIMA_OIDC_ROLES must look like support=reviewer; leads=admin,operator@finance")
    settings = {
        "server_url": _oidc_variable("URL").rstrip("/"),
        "oauth_pkce_enabled": True,
        "groups_claim": _oidc_variable("GROUPS_CLAIM", "groups"),
        "roles": roles,
    }
    if scopes := _oidc_variable("SCOPES", "").replace(",", " ").split():
        settings["scope"] = list(dict.fromkeys(["openid", *scopes]))
    client = {"client_id": _oidc_variable("CLIENT_ID"), "secret": _oidc_variable("CLIENT_SECRET", "")}
    app = {"provider_id": "sso", "name": _oidc_variable("NAME", "single sign-on"), **client, "settings": settings}
    return {"openid_connect": {"APPS": [app]}}


def mail_server(url: str) -> dict[str, Any]:
    malformed = ImproperlyConfigured(
        "VIDIMA_SMTP_URL must look like smtp+starttls://user:password@host:587, or start with smtps or smtp."
    )
    try:
        parts = urlsplit(url)
        port = parts.port or _SMTP_PORTS.get(parts.scheme)
    except ValueError:
        raise malformed from None  # the cause could quote the password
    if parts.scheme not in _SMTP_PORTS or not parts.hostname:
        raise malformed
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


def is_production(allowed_hosts: Sequence[str]) -> bool:
    """As VIDIMA_PRODUCTION says, or else whether the site has a name other than localhost."""
    if "production" in config().model_fields_set:
        return config().production
    return any(host not in LOOPBACK_NAMES and not host.endswith(".localhost") for host in allowed_hosts)


# Production: HTTPS only, and no secret key that a process generated itself

if is_production(ALLOWED_HOSTS):
    SECRET_KEY = os.environ.get("SECRET_KEY", "")
    SECRET_KEY_FALLBACKS = os.environ.get("SECRET_KEY_FALLBACKS", "").split()

    _missing = []
    if len(SECRET_KEY) < _MIN_KEY_LENGTH or len(set(SECRET_KEY)) < 5:
        _missing.append(f"SECRET_KEY, of at least {_MIN_KEY_LENGTH} random characters (`openssl rand -hex 32`)")
    if os.environ.get("DATABASE_URL", "").startswith("postgres") and not os.environ.get("CELERY_BROKER_URL"):
        _missing.append("CELERY_BROKER_URL, since the embedded broker reaches no other machine")
    if _missing:
        raise ImproperlyConfigured(
            f"Production needs {'; and '.join(_missing)}. "
            "This is production because VIDIMA_PRODUCTION says so, or ALLOWED_HOSTS names a host other than localhost."
        )

    VIDIMA_PRODUCTION = True
    _names = [host for host in ALLOWED_HOSTS if host not in LOOPBACK_NAMES and not host.startswith(("*", "."))]
    if _names and not os.environ.get("VIDIMA_URL"):
        VIDIMA_URL = f"https://{_names[0]}"

    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_HSTS_SECONDS = 365 * 24 * 60 * 60
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
    CSRF_TRUSTED_ORIGINS = os.environ.get("CSRF_TRUSTED_ORIGINS", "").replace(",", " ").split()
    MIDDLEWARE = ["vidima.processes.web.answer_probes", *MIDDLEWARE]

    CACHES = {
        "default": {
            "BACKEND": "django.core.cache.backends.db.DatabaseCache",
            "LOCATION": "vidima_cache",
            "OPTIONS": {"MAX_ENTRIES": 100_000},  # past it, counts of failed sign-ins would be dropped
        }
    }

    LOGGING = logging_settings(default_format="json")
