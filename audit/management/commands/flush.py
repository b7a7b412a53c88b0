from typing import Any

from django.core.management.commands import flush
from django.db import DEFAULT_DB_ALIAS

from audit.log.triggers import drop_triggers, install_triggers
from workflow.models import Event
from workflow.store.restores import mark_file


class Command(flush.Command):
    """Django's own `flush`, which tests rely on, and which the append-only guards would refuse."""

    def handle(self, **options: Any) -> None:
        drop_triggers(options["database"])
        try:
            super().handle(**options)
            # The marks of a database that was emptied on purpose would hold every new effect.
            if options["database"] == DEFAULT_DB_ALIAS and not Event.objects.exists():
                mark_file().unlink(missing_ok=True)
        finally:
            install_triggers(options["database"])
