from typing import Any

from django.apps import AppConfig
from django.core import checks

from vidima.signals import thread_erased


class VidimaConfig(AppConfig):
    name = "vidima"
    label = "vidima"
    verbose_name = "Vidima"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from vidima.api import auth
        from vidima.checks import check_host_site
        from vidima.processes.worker import join_celery
        from vidima.webhooks import delivery
        from workflow.machine.enums import Kind
        from workflow.signals import event_recorded
        from workflow.sweeper import add_periodic_task

        checks.register(check_host_site)
        join_celery()
        delivery.listen()
        auth.listen()
        event_recorded.connect(_pass_on_erasure, sender=Kind.THREAD_ERASED)
        add_periodic_task(delivery.Dispatcher().dispatch, every_seconds=1)
        add_periodic_task(delivery.prune, every_seconds=600)


def _pass_on_erasure(event: Any, **_: object) -> None:
    thread_erased.send(sender=None, thread_id=str(event.chain))
