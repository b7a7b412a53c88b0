from typing import Any

from django.core.management.commands import flush
from django.db import DEFAULT_DB_ALIAS

from audit.log.triggers import drop_triggers, install_triggers
from workflow.models import Event
from workflow.store.restores import mark_file


class Command(flush.Command):
    """Django's `flush`, with the append-only triggers dropped while it runs. Django's test cases call it."""

    def handle(self, **options: Any) -> None:
        drop_triggers(options["database"])
        try:
            super().handle(**options)
            # Otherwise the emptied database would look like a restored backup, and new effects would be held.
            if options["database"] == DEFAULT_DB_ALIAS and not Event.objects.exists():
                mark_file().unlink(missing_ok=True)
        finally:
            install_triggers(options["database"])
