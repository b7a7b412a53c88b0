import click

from vidima.cli.joining import on_site


@click.command("resume")
@click.argument("flow")
@click.option("--reason", required=True, help="Why. It goes on record.")
@on_site
def command(flow: str, reason: str) -> None:
    """Let a paused flow go on.

    Its threads pick up where they stopped.
    """
    from workflow.engine.controls import resume_flow
    from workflow.rules.actors import Actor

    resume_flow(flow, by=Actor.command(), reason=reason)
    click.echo(f"{flow} is resumed.")
