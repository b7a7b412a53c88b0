from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class AuditConfig(AppConfig):
    name = "audit"
    label = "vidima_audit"
    verbose_name = "Vidima audit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from audit import chores
        from audit.evals import hooks as evals
        from audit.explorer import hooks as explorer
        from audit.log import guards
        from audit.records import hooks as records

        pre_migrate.connect(guards.lift_guards_to_migrate, sender=self)
        post_migrate.connect(guards.install_guards, sender=self)
        chores.install()
        explorer.install()
        evals.install()
        records.install()
