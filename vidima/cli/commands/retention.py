from typing import Any

import click

from vidima.cli.joining import on_site

FOR_EVER = "forever"


class Days(click.ParamType[int | str]):
    name = f"days|{FOR_EVER}"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return FOR_EVER if str(value).lower() == FOR_EVER else click.IntRange(0).convert(value, param, ctx)


@click.group("retention")
def command() -> None:
    """How long each flow's threads are kept after they end."""


@command.command("set")
@click.argument("flow")
@click.option("--content", type=Days(), help="Days until a thread's content is erased.")
@click.option("--metadata", type=Days(), help="Days until the whole thread is deleted, leaving a tombstone.")
def set_(flow: str, content: int | str | None, metadata: int | str | None) -> None:
    """Set a flow's periods. One that is not given stays as it is. They apply to threads that have ended, too."""
    if content is None and metadata is None:
        raise click.UsageError("Give --content, --metadata or both.")

    from vidima.cli.site import join_site

    join_site()

    from audit.retention.periods import set_periods
    from audit.signed_events import Signer

    given = {"content_days": content, "metadata_days": metadata}
    changes = {name: None if days == FOR_EVER else int(days) for name, days in given.items() if days is not None}
    content_days, metadata_days, *_ = set_periods(flow, Signer.command(), **changes)
    click.echo(f"{flow}: content {_kept(content_days, metadata_days)}, metadata {_kept(metadata_days)}.")
    click.echo("`vidima retention run --dry-run` lists what the sweeper will now delete.", err=True)


@command.command()
@on_site
def show() -> None:
    """Print each flow's periods."""
    from audit.retention.periods import periods_of_all_flows
    from vidima.cli.terminal import print_table

    rows = [
        [flow, _kept(each.content_days, each.metadata_days), _kept(each.metadata_days)]
        if each
        else [flow, *[FOR_EVER] * 2]
        for flow, each in periods_of_all_flows().items()
    ]
    print_table([["FLOW", "CONTENT", "METADATA"], *rows])


@command.command()
@click.option("--dry-run", is_flag=True, help="List what is due, and change nothing.")
@on_site
def run(dry_run: bool) -> None:
    """Erase and expire what is due, as the sweeper does from time to time. Prints a line for each thread."""
    from audit.retention.enforcing import due_threads, enforce
    from audit.retention.scrubbing import STILL_IN_FILES, scrub
    from audit.signed_events import Signer
    from vidima.cli.terminal import printable

    done = left = 0
    for due, refusal in ((due, None) for due in due_threads()) if dry_run else enforce(Signer.command()):
        if refusal:
            left += 1
            click.echo(f"Left {due.thread_id} alone: {printable(refusal)}", err=True)
        else:
            done += 1
            click.echo(f"{due.action}  {due.thread_id}  {due.flow}  ended {due.finished_at:%Y-%m-%d}")
    click.echo(f"{done:,} due. Nothing was changed." if dry_run else f"{done:,} done.", err=True)
    if not dry_run and not scrub():
        click.echo(STILL_IN_FILES, err=True)
    if left:
        raise click.ClickException(f"{left:,} could not be done.")


def _kept(*periods: int | None) -> str:
    days = min((each for each in periods if each is not None), default=None)
    return FOR_EVER if days is None else f"{days:,} {'day' if days == 1 else 'days'}"
