from argparse import REMAINDER
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from vidima.cli import main


class Command(BaseCommand):
    help = "Run a command of vidima with this site's settings."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        main(argv[2:], prog_name="manage.py vidima")

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """Reached by `call_command`, whose caller expects an exception rather than an exit."""
        try:
            main(args, prog_name="manage.py vidima", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message()) from error
