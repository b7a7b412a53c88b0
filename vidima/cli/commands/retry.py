import click

from vidima.cli.joining import on_site


@click.command("retry")
@click.argument("thread")
@click.option("--reason", required=True, help="Why. It goes on record.")
@on_site
def command(thread: str, reason: str) -> None:
    """Retry a failed thread, and print its status.

    It goes on from the node that failed. Steps that completed do not run again.
    """
    from workflow.engine.controls import retry_thread
    from workflow.engine.summaries import get_thread
    from workflow.rules.actors import Actor

    retry_thread(thread, by=Actor.command(), reason=reason)
    click.echo(get_thread(thread).status)
