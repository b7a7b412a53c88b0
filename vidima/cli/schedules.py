"""Commands for schedules."""

import click

from vidima.cli import base
from vidima.cli.base import on_site, print_json_array, print_table
from workflow.machine.enums import Actor

reason = click.option("--reason", required=True, help="The reason, for the audit record.")


@click.group("schedule")
def schedule_command() -> None:
    """List, pause and resume the schedules that flows declare."""


@schedule_command.command("list")
@base.as_json
@on_site
def list_schedules(as_json: bool) -> None:
    """List schedules, the next to be due first."""
    from workflow.machine.wording import sentence
    from workflow.schedules import declared_schedules
    from workflow.signing.canonical import timestamp

    found = [
        {
            **{name: getattr(row, name) for name in ("flow", "name", "cron", "tz")},
            "next_run": None if row.paused_at else timestamp(row.next_due),
            "trouble": sentence(row.trouble) or None,
        }
        for row in declared_schedules()
    ]
    if as_json:
        print_json_array(found)
    elif found:
        shown = (each | {"next_run": each["next_run"] or "paused", "trouble": each["trouble"] or ""} for each in found)
        print_table([["FLOW", "SCHEDULE", "CRON", "ZONE", "NEXT RUN", ""], *([*each.values()] for each in shown)])
    else:
        click.echo("No schedules. One that `flow.schedule` declares appears once the sweeper has loaded it.", err=True)


@schedule_command.command()
@click.argument("flow")
@click.argument("name")
@reason
@on_site
def pause(flow: str, name: str, reason: str) -> None:
    """Pause a schedule. The threads that it has started continue."""
    from workflow.schedules import pause_schedule

    pause_schedule(flow, name, by=Actor.command(), reason=reason)
    click.echo(f"{name} is paused.")


@schedule_command.command()
@click.argument("flow")
@click.argument("name")
@reason
@on_site
def resume(flow: str, name: str, reason: str) -> None:
    """Resume a schedule. The due times that have passed are skipped."""
    from workflow.schedules import resume_schedule

    resume_schedule(flow, name, by=Actor.command(), reason=reason)
    click.echo(f"{name} is resumed.")
