"""A site that knows nothing of Vidima's settings: its own users, sign-in, templates and Celery app."""

from pathlib import Path

import dj_database_url

BASE_DIR = Path(__file__).resolve().parents[1]
SECRET_KEY = "for this test alone"
DEBUG = True
ROOT_URLCONF = "shop.urls"
STATIC_URL = "assets/"
TIME_ZONE = "Asia/Kathmandu"
AUTH_USER_MODEL = "shop.Member"
LOGIN_URL = "sign_in"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "shop",
    "django_htmx",
    "vidima",
    "workflow",
    "review",
    "audit",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {"default": {**dj_database_url.config(default=f"sqlite:///{BASE_DIR}/shop.db"), "ATOMIC_REQUESTS": True}}
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    DATABASES["default"]["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": 60}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"

VIDIMA_CELERY_APP = "shop.celery.app"
VIDIMA_FLOWS = ["shop.flows"]
VIDIMA_HOME = BASE_DIR / "vidima-home"
