"""Database, broker and secrets. Importing this writes nothing to disk."""

import os

import dj_database_url
from django.core.exceptions import ImproperlyConfigured
from django.utils.functional import lazy

from vidima.processes.home import secret_key
from vidima.settings.logs import logging_settings
from workflow.config import config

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
    # The engine prepares its commit, which the ORM's cursors never do. PgBouncer would lose track of it.
    _prepared = {} if config().pgbouncer else {"prepare_threshold": 5}
    _database["OPTIONS"] = {"connect_timeout": 10, **_prepared, **_database.get("OPTIONS", {})}
    # Such a cursor outlives its transaction, and PgBouncer may hand the next one another connection.
    _database["DISABLE_SERVER_SIDE_CURSORS"] = config().pgbouncer

DATABASES = {"default": {**_database, "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
TIME_ZONE = "UTC"

VIDIMA_CELERY_APP = "vidima.celery.app"

LOGGING = logging_settings(default_format="plain")
