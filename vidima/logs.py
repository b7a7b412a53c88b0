"""Logs go to standard error, as plain lines or as one JSON object a line."""

import logging
import os
import traceback
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from workflow.errors import cause_of

FORMATTERS: dict[str, dict[str, Any]] = {
    "plain": {"format": "{asctime} {levelname} {name}: {message}", "style": "{"},
    "json": {
        "()": "pythonjsonlogger.json.JsonFormatter",
        "fmt": ["levelname", "name", "message", "process"],
        "rename_fields": {"levelname": "level", "name": "logger", "process": "pid"},
        "timestamp": "time",
    },
}


def logging_settings(*, default_format: str) -> dict[str, Any]:
    format = (os.environ.get("VIDIMA_LOG_FORMAT") or default_format).lower()
    level = (os.environ.get("VIDIMA_LOG_LEVEL") or "warning").upper()
    if format not in FORMATTERS:
        raise ImproperlyConfigured(f"VIDIMA_LOG_FORMAT must be {' or '.join(FORMATTERS)}.")
    if level not in logging.getLevelNamesMapping():
        raise ImproperlyConfigured("VIDIMA_LOG_LEVEL must be debug, info, warning or error.")
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": dict(FORMATTERS[format])},
        "filters": {"content": {"()": lambda: partial(_drop_content, keep_errors=level == "DEBUG")}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line", "filters": ["content"]}},
        # Lower levels apply only to Vidima and Celery: at those, HTTP clients and model SDKs log URLs and prompts.
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "vidima": {"level": level},
            "celery": {"level": level},
            "django": {"handlers": [], "level": "WARNING"},
            "django.request": {"level": "ERROR"},
            "urllib3": {"level": "ERROR"},  # it warns of a malformed header with the URL, and a webhook's is a secret
            "uvicorn.error": {"level": "ERROR"},
        },
    }


def _drop_content(record: logging.LogRecord, *, keep_errors: bool) -> bool:
    # Django attaches the request, which as JSON would show its query, and so what someone searched for.
    vars(record).pop("request", None)
    if not keep_errors and record.exc_info and (error := record.exc_info[1]):
        # An unexpected error's message can quote anything. Its class and its frames cannot.
        name = cause_of(error)
        record.exc_text = "".join(["Traceback:\n", *traceback.format_tb(error.__traceback__), name])
        record.exc_info = None
        if isinstance(record.args, dict) and vars(record).pop("data", None):  # Celery repeats the message in both
            record.args = {**record.args, "exc": name}
    return True
