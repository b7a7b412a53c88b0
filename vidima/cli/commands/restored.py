import click

from vidima.cli.joining import on_site


@click.command("restored")
@on_site
def command() -> None:
    """Run this after restoring a backup, before any worker starts.

    Each effect of a thread that was unfinished in the backup may have taken place since. From here on it waits at
    /reconcile/ before it runs. Everything else goes on as usual.
    """
    from vidima.restoring import hold_effects
    from workflow.rules.actors import Actor

    count = hold_effects(by=Actor.command())
    click.echo(f"The effects of {count:,} unfinished thread{'s' * (count != 1)} will wait to be reconciled.")
    click.echo("Threads started after the backup are unknown here. Starting one again repeats its effects.", err=True)
