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
        from vidima.api import tokens
        from vidima.checks import check_host_site
        from vidima.processes.worker import join_celery
        from vidima.webhooks import courier, outbox
        from workflow.engine.chores import add_chore
        from workflow.rules.words import Kind
        from workflow.signals import announced
        from workflow.web import navigation

        checks.register(check_host_site)
        join_celery()
        outbox.listen()
        tokens.listen()
        announced.connect(_pass_on_erasure, sender=Kind.THREAD_ERASED)
        add_chore(courier.Courier().dispatch, every_seconds=1)
        add_chore(outbox.prune, every_seconds=600)
        navigation.add(navigation.Entry("Webhooks", "vidima:webhooks", "bolt", order=80))
        navigation.add(navigation.Entry("API tokens", "vidima:tokens", "tool", order=90))


def _pass_on_erasure(event: Any, **_: object) -> None:
    thread_erased.send(sender=None, thread_id=str(event.chain))
