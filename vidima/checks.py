"""What Vidima needs of a Django site that it is installed in. `manage.py check` says what is missing."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.checks import CheckMessage, Error
from django.db import connection

NEEDED_APPS = ("django.contrib.messages", "django.contrib.staticfiles", "django_htmx", "workflow", "review", "audit")
REQUEST_PROCESSOR = "django.template.context_processors.request"


def check_host_site(**_: Any) -> list[CheckMessage]:
    return [Error(fault, hint=hint, id=f"vidima.E{number:03}") for number, fault, hint in _faults()]


def _faults() -> Iterator[tuple[int, str, str]]:
    if missing := [app for app in NEEDED_APPS if not apps.is_installed(app)]:
        yield 1, "Vidima needs more apps.", f"Add {', '.join(missing)} to INSTALLED_APPS."
    if not settings.USE_TZ:
        yield 2, "Vidima's deadlines and signatures need times with a zone.", "Set USE_TZ = True."
    if not hasattr(get_user_model(), "groups"):
        yield 3, "Vidima's roles are groups, and the user model has none.", "Add PermissionsMixin to it."
    if not getattr(settings, "VIDIMA_CELERY_APP", None):
        # Celery's current app belongs to one thread, so a threaded web server would wake nobody.
        yield 4, "VIDIMA_CELERY_APP is not set.", "Name your Celery app, or Vidima's own: 'vidima.celery.app'."
    if connection.vendor not in ("postgresql", "sqlite"):
        yield 5, f"Vidima does not run on {connection.display_name}.", "Use PostgreSQL or SQLite as `default`."
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    if connection.vendor == "sqlite" and mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        hint = "Add 'OPTIONS': {'transaction_mode': 'IMMEDIATE', 'timeout': 60} to the database."
        yield 6, "On SQLite a thread is locked only if each transaction begins as a writer.", hint
    if not any(_passes_request(engine) for engine in settings.TEMPLATES):
        yield 7, "Vidima's pages need the request in their context.", f"Add {REQUEST_PROCESSOR} to TEMPLATES."


def _passes_request(engine: dict[str, Any]) -> bool:
    return REQUEST_PROCESSOR in engine.get("OPTIONS", {}).get("context_processors", ())
