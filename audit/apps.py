from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate

from workflow.signals import defer


class AuditConfig(AppConfig):
    name = "audit"
    label = "vidima_audit"
    verbose_name = "Vidima audit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from audit.log import triggers

        pre_migrate.connect(triggers.drop_triggers_to_migrate, sender=self)
        post_migrate.connect(triggers.install_triggers, sender=self)
        defer(self._add_receivers_and_tasks)

    def _add_receivers_and_tasks(self) -> None:
        from audit import tasks
        from audit.index import update

        tasks.install()
        update.connect_receivers()
