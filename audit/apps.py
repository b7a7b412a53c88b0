from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class AuditConfig(AppConfig):
    name = "audit"
    label = "vidima_audit"
    verbose_name = "Vidima audit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from audit.chores import add_chores
        from audit.log import guards
        from workflow.web import navigation

        pre_migrate.connect(guards.lift_guards_to_migrate, sender=self)
        post_migrate.connect(guards.install_guards, sender=self)
        add_chores()
        navigation.add(navigation.Entry("Audit", "vidima_audit:threads", "shield", order=40))
