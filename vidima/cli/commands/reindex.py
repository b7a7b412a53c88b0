import click


@click.command("reindex")
def command() -> None:
    """Build the audit pages' index again, from the threads' own rows."""
    from vidima.cli.site import join_site

    join_site()

    from audit.explorer.index.updating import rebuild

    rebuild()
    click.echo("The audit pages' index is up to date.", err=True)
