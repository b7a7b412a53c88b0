"""Logs go to standard error, as plain lines or as one JSON object a line."""

import logging
import os
from typing import Any

from django.core.exceptions import ImproperlyConfigured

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
        "filters": {"no_request": {"()": lambda: _drop_request}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line", "filters": ["no_request"]}},
        # Lower levels stay with Vidima and Celery: at those, HTTP clients and model SDKs log URLs and prompts.
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "vidima": {"level": level},
            "celery": {"level": level},
            "django": {"handlers": [], "level": "WARNING"},
            "django.request": {"level": "ERROR"},
            "waitress.queue": {"level": "ERROR"},
        },
    }


def _drop_request(record: logging.LogRecord) -> bool:
    """Django attaches the request, which as JSON would show its query, and so what someone searched for."""
    vars(record).pop("request", None)
    return True
