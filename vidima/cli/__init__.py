"""The `vidima` command. A subcommand's module is imported when that subcommand runs."""

from importlib import import_module
from typing import Any

import click

from vidima.processes.shadows import refuse_shadows

_BY_MODULE = {
    "accounts": ("token", "user"),
    "audit": ("checkpoint", "erase", "export", "hold", "key", "reindex", "retention", "verify"),
    "batch": ("batch",),
    "evals": ("case", "eval"),
    "flows": ("check", "move", "new", "replay"),
    "repairs": ("fork", "patch"),
    "schedules": ("schedule",),
    "servers": ("backup", "demo", "doctor", "migrate", "restore", "restored", "sweeper", "up", "web", "worker"),
    "threads": ("budget", "cancel", "list", "pause", "resume", "retry", "send", "show", "start"),
}
MODULES = {command: module for module, commands in _BY_MODULE.items() for command in commands}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{MODULES[cmd_name]}"), f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            refuse_shadows()
        except ImportError as error:
            raise click.ClickException(str(error)) from error

        from vidima.cli.base import plain_errors

        with plain_errors():
            return super().invoke(ctx)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="vidima")
def main() -> None:
    """Run AI workflows that stop for a person and can be explained later.

    VIDIMA_FLOWS names the flows, as modules or .py files. Data is kept in VIDIMA_HOME (default ./.vidima), unless
    DATABASE_URL and CELERY_BROKER_URL name servers.
    """
