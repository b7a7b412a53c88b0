import click

from vidima.cli.joining import on_site


@click.command("reindex")
@on_site
def command() -> None:
    """Build the audit pages' index again, from the threads' own rows."""
    from audit.explorer.index.updating import rebuild

    rebuild()
    click.echo("The audit pages' index is up to date.", err=True)
