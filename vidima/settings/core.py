"""Database, broker and secrets."""

import os

import dj_database_url

from workflow.config import config

HOME = config().home
SECRET_KEY = os.environ.get("SECRET_KEY", "unset")
DATABASES = {"default": dj_database_url.config(default=f"sqlite:///{HOME / 'vidima.sqlite3'}")}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
TIME_ZONE = "UTC"
