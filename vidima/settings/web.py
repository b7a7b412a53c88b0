"""Apps, pages and sign-in."""

INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "workflow"]
