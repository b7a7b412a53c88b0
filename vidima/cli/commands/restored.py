import click

from vidima.cli.joining import on_site


@click.command("restored")
@click.option("--list", "only_list", is_flag=True, help="List the lost effects, and acknowledge nothing.")
@on_site
def command(only_list: bool) -> None:
    """Acknowledge that the database is an earlier copy, so that new threads can run effects again.

    Lists the effects that are known to have started since the copy was made. Each effect of a thread that is
    unfinished now, or that repeats a lost thread, still waits at /reconcile/ before it runs.
    """
    from vidima.cli.terminal import print_table
    from workflow.engine.restores import detect, hold_effects
    from workflow.models import LostEffect
    from workflow.rules.actors import Actor

    detect(by=Actor.command())
    if lost := LostEffect.objects.filter(restore__acknowledged=False).order_by("started_at"):
        click.echo("These effects were started, and the database has no record of them:")
        print_table(
            (f"{each.started_at:%Y-%m-%d %H:%M:%S} UTC", each.flow, each.node, str(each.thread_id), f"key {each.key}")
            for each in lost
        )
    else:
        click.echo("No mark shows a lost effect. Effects whose marks are elsewhere, or lost, cannot be listed.")
    if only_list:
        return
    count = hold_effects(by=Actor.command())
    click.echo(f"The effects of {count:,} unfinished thread{'s' * (count != 1)} will wait to be reconciled.")
    click.echo("New threads run as usual, unless the marks show that they repeat a lost thread.", err=True)
