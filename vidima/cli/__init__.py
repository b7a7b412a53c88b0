"""The `vidima` command. Each module of `commands` holds one subcommand, named `command`."""

import pkgutil
from importlib import import_module
from typing import Any

import click

from vidima.cli import commands
from vidima.processes.shadows import refuse_shadows


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            refuse_shadows()
        except ImportError as error:
            raise click.ClickException(str(error)) from error

        from vidima.cli.errors import plain_errors

        with plain_errors():
            return super().invoke(ctx)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="vidima")
def main() -> None:
    """Run AI workflows that stop for a person and can be explained later.

    VIDIMA_FLOWS names the flows, as modules or .py files. Data is kept in VIDIMA_HOME (default ./.vidima), unless
    DATABASE_URL and CELERY_BROKER_URL name servers.
    """
