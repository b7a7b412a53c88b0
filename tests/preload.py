"""For a fork server: loads the standalone site's apps and pages, then forgets the settings that this took.

A program that is forked afterwards reads its own settings. They must list the same apps.
"""

import os
import sys
from importlib import import_module
from unittest.mock import patch

from django.apps import apps
from django.conf import settings
from django.core.cache import caches
from django.db import connections
from django.template import engines
from django.utils.functional import empty

from workflow import config
from workflow.apps import _adopt_django_settings

MODULES = """
    audit.index.update audit.rotation audit.tasks genai_prices.data review.chat review.claims review.learning
    review.notifications review.receivers vidima.cli.servers vidima.cli.threads vidima.doctor vidima.installation
    vidima.processes.pool vidima.processes.setup vidima.processes.web vidima.threads vidima.urls
    vidima.webhooks.delivery workflow.batches.tasks workflow.schedules
""".split()  # noqa: SIM905


def _populate(installed_apps):
    """All that is left of loading the apps, since the rest depends on no setting."""
    assert installed_apps == _installed_apps
    _adopt_django_settings()
    import_module("workflow.worker").stopping.__init__()  # its memory is shared with every other fork


with patch.dict(os.environ, DJANGO_SETTINGS_MODULE="vidima.settings", VIDIMA_HOME=f"{os.devnull}/unused"):
    apps.populate(_installed_apps := settings.INSTALLED_APPS)
    for name in MODULES:
        import_module(name)

assert "vidima.celery" not in sys.modules, "It keeps the broker's address."
del sys.modules["vidima.settings"], sys.modules["vidima"].settings
settings._wrapped, config._current = empty, None
for handler in (connections, caches, engines):
    vars(handler).clear()
    handler.__init__()
apps.populate = _populate
