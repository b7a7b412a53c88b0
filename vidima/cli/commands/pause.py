import click

from vidima.cli.joining import on_site


@click.command("pause")
@click.argument("flow")
@click.option("--reason", required=True, help="Why. It goes on record.")
@on_site
def command(flow: str, reason: str) -> None:
    """Pause every thread of a flow.

    Steps that are running finish, and no other starts. Threads can still be started, and requests decided.
    """
    from workflow.engine.controls import pause_flow
    from workflow.rules.actors import Actor

    pause_flow(flow, by=Actor.command(), reason=reason)
    click.echo(f"{flow} is paused.")
