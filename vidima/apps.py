"""The Django app that holds the API, tokens and webhooks."""

import sys

from django.apps import AppConfig
from django.conf import settings
from django.core import checks

from workflow.signals import defer


class VidimaConfig(AppConfig):
    name = "vidima"
    label = "vidima"
    verbose_name = "Vidima"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from vidima import tokens
        from vidima.checks import check_host_site

        checks.register(check_host_site)
        tokens.connect_receivers()
        # A host site starts its own workers. `vidima worker` calls `join_celery` itself.
        if "celery" in sys.modules or getattr(settings, "VIDIMA_CELERY_APP", None) != "vidima.celery.app":
            from vidima.processes.worker import join_celery

            join_celery()
        defer(self._add_receivers_and_tasks)

    def _add_receivers_and_tasks(self) -> None:
        from vidima.webhooks import delivery
        from workflow.sweeper import add_periodic_task

        delivery.listen()
        add_periodic_task(delivery.Dispatcher().dispatch, every_seconds=1)
        add_periodic_task(delivery.prune, every_seconds=600)
