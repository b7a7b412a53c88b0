from pathlib import Path
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.signals import request_started
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate

from workflow.config import Config, config, configure
from workflow.signals import defer, run_deferred
from workflow.sqlite import set_up_connection

_APP = Path(__file__).resolve().parent


class WorkflowConfig(AppConfig):
    name = "workflow"
    label = "vidima_workflow"
    verbose_name = "Vidima workflow"
    default_auto_field = "django.db.models.BigAutoField"
    # Where Django looks for templates and static files: inside this app in a wheel, at the top in a checkout.
    path = str(_APP if (_APP / "templates").is_dir() else _APP.parent)

    def __init__(self, app_name: str, app_module: Any) -> None:
        super().__init__(app_name, app_module)
        # Not in `ready`: an app that is listed earlier reads these settings in its own.
        _adopt_django_settings()

    def ready(self) -> None:
        from workflow.definition import attachments
        from workflow.models.scoping import scope_managers
        from workflow.store import cursors, files
        from workflow.store.rows import drop_routines_to_migrate, install_routines

        attachments.stores[:] = [files.find]
        scope_managers()
        connection_created.connect(set_up_connection)
        connection_created.connect(cursors.guard_iterators)
        pre_migrate.connect(drop_routines_to_migrate, sender=self)
        post_migrate.connect(install_routines, sender=self)
        request_started.connect(run_deferred)
        defer(self._add_receivers_and_tasks)

    def _add_receivers_and_tasks(self) -> None:
        from workflow import tracing
        from workflow.batches import tasks
        from workflow.schedules import Timer
        from workflow.store import chunks, relay
        from workflow.sweeper import LineRenewal, add_periodic_task

        tracing.set_up()
        tasks.install()
        relay.connect()
        add_periodic_task(relay.deliver_all, every_seconds=relay.SWEEP_SECONDS)
        add_periodic_task(chunks.expire, every_seconds=60)
        add_periodic_task(LineRenewal().tick, every_seconds=5)
        add_periodic_task(Timer().tick, every_seconds=1)


def _adopt_django_settings() -> None:
    names = {name: f"VIDIMA_{name.upper()}" for name in Config.model_fields}
    if given := {name: getattr(settings, setting) for name, setting in names.items() if hasattr(settings, setting)}:
        configure(**{**dict(config()), **given})
