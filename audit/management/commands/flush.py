from typing import Any

from django.core.management.commands import flush

from audit.log.guards import install_guards, lift_guards


class Command(flush.Command):
    """Django's own `flush`, which tests rely on, and which the append-only guards would refuse."""

    def handle(self, **options: Any) -> None:
        lift_guards(options["database"])
        try:
            super().handle(**options)
        finally:
            install_guards(options["database"])
