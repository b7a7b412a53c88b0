from django.apps import AppConfig


class WorkflowConfig(AppConfig):
    name = "workflow"
    label = "vidima_workflow"
    verbose_name = "Vidima workflow"
    default_auto_field = "django.db.models.BigAutoField"
