from django.apps import AppConfig


class AuditConfig(AppConfig):
    name = "audit"
    label = "vidima_audit"
    verbose_name = "Vidima audit"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from workflow.web import navigation

        navigation.add(navigation.Entry("Audit", "vidima_audit:threads", "shield", order=40))
