from django.apps import AppConfig
from django.db.models.signals import post_migrate


class WorkflowConfig(AppConfig):
    name = "workflow"
    label = "vidima_workflow"
    verbose_name = "Vidima workflow"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from workflow import tracing
        from workflow.engine.writing import install_commit_function

        post_migrate.connect(install_commit_function, sender=self)
        tracing.set_up()
