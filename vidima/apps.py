from django.apps import AppConfig
from django.core import checks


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
        from workflow.sweeper import add_periodic_task

        checks.register(check_host_site)
        join_celery()
        delivery.listen()
        auth.listen()
        add_periodic_task(delivery.Dispatcher().dispatch, every_seconds=1)
        add_periodic_task(delivery.prune, every_seconds=600)
