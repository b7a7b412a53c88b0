from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class AuditConfig(AppConfig):
    name = "audit"
    label = "vidima_audit"
    verbose_name = "Vidima audit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from audit.chores import add_chores
        from audit.evals import wiring as evals
        from audit.explorer import hooks
        from audit.log import guards
        from audit.records import panels
        from workflow.web import navigation, slots

        pre_migrate.connect(guards.lift_guards_to_migrate, sender=self)
        post_migrate.connect(guards.install_guards, sender=self)
        add_chores()
        hooks.install()
        evals.connect()
        navigation.add(navigation.Entry("Audit", "vidima_audit:threads", "shield", order=40))
        navigation.add(navigation.Entry("Retention", "vidima_audit:retention", "clock", order=45))
        slots.thread_actions.add("vidima/audit/records/button.html", panels.button, order=80, content_free=True)
        slots.thread_panels.add("vidima/audit/records/notices.html", panels.notices, order=1, content_free=True)
        slots.gone_threads.add("vidima/audit/records/expired.html", panels.tombstone, content_free=True)
