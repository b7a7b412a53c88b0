"""What changes in production: HTTPS alone, and no secret that a process made up for itself."""

import os

from django.core.exceptions import ImproperlyConfigured

from vidima.settings import web
from vidima.settings.logs import logging_settings
from vidima.settings.mode import LOOPBACK_NAMES

_LEAST_KEY_LENGTH = 50

SECRET_KEY = os.environ.get("SECRET_KEY", "")
SECRET_KEY_FALLBACKS = os.environ.get("SECRET_KEY_FALLBACKS", "").split()

_missing = []
if len(SECRET_KEY) < _LEAST_KEY_LENGTH or len(set(SECRET_KEY)) < 5:
    _missing.append(f"SECRET_KEY, of at least {_LEAST_KEY_LENGTH} random characters (`openssl rand -hex 32`)")
if os.environ.get("DATABASE_URL", "").startswith("postgres") and not os.environ.get("CELERY_BROKER_URL"):
    _missing.append("CELERY_BROKER_URL, since the embedded broker reaches no other machine")
if _missing:
    raise ImproperlyConfigured(
        f"Production needs {'; and '.join(_missing)}. "
        "This is production because VIDIMA_PRODUCTION says so, or ALLOWED_HOSTS names a host other than localhost."
    )

VIDIMA_PRODUCTION = True
_names = [host for host in web.ALLOWED_HOSTS if host not in LOOPBACK_NAMES and not host.startswith(("*", "."))]
if _names and not os.environ.get("VIDIMA_URL"):
    VIDIMA_URL = f"https://{_names[0]}"

SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
SECURE_HSTS_SECONDS = 365 * 24 * 60 * 60
SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
CSRF_TRUSTED_ORIGINS = os.environ.get("CSRF_TRUSTED_ORIGINS", "").replace(",", " ").split()
MIDDLEWARE = ["vidima.processes.web.answer_probes", *web.MIDDLEWARE]

CACHES: dict[str, dict[str, object]] = {
    "default": {
        "BACKEND": "django.core.cache.backends.db.DatabaseCache",
        "LOCATION": "vidima_cache",
        "OPTIONS": {"MAX_ENTRIES": 100_000},  # past it, counts of failed sign-ins would be dropped
    }
}

LOGGING = logging_settings(default_format="json")
