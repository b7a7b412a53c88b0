import click

from vidima.cli.joining import on_site


@click.command("cancel")
@click.argument("thread")
@click.option("--reason", required=True, help="Why. It goes on record.")
@on_site
def command(thread: str, reason: str) -> None:
    """Cancel a thread, and print its status.

    Nothing new starts. The thread ends once the outcome of each effect that it began is known.
    """
    from workflow.engine.controls import cancel_thread
    from workflow.engine.summaries import get_thread
    from workflow.rules.actors import Actor

    cancel_thread(thread, by=Actor.command(), reason=reason)
    click.echo(get_thread(thread).status)
