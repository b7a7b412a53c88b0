import click


@click.command("migrate")
def command() -> None:
    """Set up or upgrade the database, and make missing keys."""
    from vidima.cli.site import open_site

    open_site(migrate=True)
    click.echo("The database is up to date.", err=True)
