import click

from vidima.cli import options


@click.command("up")
@options.port
@options.workers
@options.pool
def command(port: int, workers: int, pool: str) -> None:
    """Run the site, a worker and the sweeper on this machine.

    Sets up the database and keys first, and restarts any process that dies.
    """
    from vidima.cli.site import open_site

    open_site(migrate=True)

    from django.contrib.auth import get_user_model

    from vidima.cli.serving import serving
    from workflow.definition.loading import newest_flows

    flows = ", ".join(newest_flows())
    notes = [f"Flows: {flows}" if flows else "No flows. Name a module or .py file in VIDIMA_FLOWS."]
    if not get_user_model()._default_manager.exists():
        notes.append("No accounts. Make one: vidima user add NAME --role operator --role reviewer")
    with serving(port=port, workers=workers, pool=pool) as site:
        click.echo(f"Vidima is at {site.url}")
        click.echo("\n".join([*notes, "Ctrl-C stops it."]), err=True)
        site.supervisor.run()
