import click

from vidima.cli.joining import on_site


@click.group("hold")
def command() -> None:
    """Legal holds, which keep a thread from being erased or expiring."""


@command.command()
@click.argument("thread")
@click.option("--reason", required=True)
@on_site
def place(thread: str, reason: str) -> None:
    """Put a thread on hold."""
    from audit.retention.holds import place_hold
    from audit.signed_events import Signer

    place_hold(thread, Signer.command(), reason=reason)
    click.echo(f"Thread {thread} is on hold.")


@command.command()
@click.argument("thread")
@click.option("--reason", required=True)
@on_site
def release(thread: str, reason: str) -> None:
    """Release a thread's hold."""
    from audit.retention.holds import release_hold
    from audit.signed_events import Signer

    release_hold(thread, Signer.command(), reason=reason)
    click.echo(f"Thread {thread} is no longer on hold.")


@command.command("list")
@on_site
def list_holds() -> None:
    """Print each held thread, with its flow, since when it is held, and by whom."""
    from audit.models import Hold
    from vidima.cli.terminal import print_table

    holds = Hold.objects.order_by("since").values_list("thread_id", "thread__flow", "since", "by_name")
    print_table([thread, flow, f"{since:%Y-%m-%d}", by] for thread, flow, since, by in holds)
