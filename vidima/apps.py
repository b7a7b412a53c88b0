"""The Django app that holds the API, tokens and webhooks."""

import sys
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate

from vidima.pooler import avoid_session_state
from workflow.signals import defer


class VidimaConfig(AppConfig):
    name = "vidima"
    label = "vidima"
    verbose_name = "Vidima"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from vidima import tokens
        from vidima.checks import check_host_site

        checks.register(check_host_site)
        pre_migrate.connect(_record_migrations_atomically, sender=self)
        tokens.connect_receivers()
        is_standalone = getattr(settings, "VIDIMA_CELERY_APP", None) == "vidima.celery.app"
        if is_standalone:  # a host site's connections are its own to set up
            connection_created.connect(avoid_session_state)
        # A host site starts its own workers. `vidima worker` calls `join_celery` itself.
        if "celery" in sys.modules or not is_standalone:
            from vidima.processes.worker import join_celery

            join_celery()
        defer(self._add_receivers_and_tasks)

    def _add_receivers_and_tasks(self) -> None:
        from vidima.webhooks import delivery
        from workflow.sweeper import add_periodic_task

        delivery.listen()
        add_periodic_task(delivery.Dispatcher().dispatch, every_seconds=1)
        add_periodic_task(delivery.prune, every_seconds=600)


def _record_migrations_atomically(plan: list[tuple[Any, bool]] | None = None, **_: Any) -> None:
    """Leave no deferred SQL, such as a new foreign key, at the end of one of Vidima's migrations.

    Django commits such a migration first and records it afterwards. If it was killed in between, it would fail when
    run again.
    """
    from django.db.migrations import RunSQL

    class RunDeferredSQL(RunSQL):  # RunPython would build every model again, which doubles the time of `migrate`
        def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
            while schema_editor.deferred_sql:
                schema_editor.execute(schema_editor.deferred_sql.pop(0), None)

    for migration, is_backwards in plan or ():
        if migration.app_label.partition("_")[0] == "vidima" and not is_backwards:
            migration.operations = [*migration.operations, RunDeferredSQL("")]
