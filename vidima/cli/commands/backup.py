from pathlib import Path

import click


@click.command("backup")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def command(folder: Path) -> None:
    """Back up the database, keys and workspaces into DIR.

    Safe while Vidima runs. The backup that DIR held before is removed once the new one is whole.
    """
    from vidima.cli.site import join_site

    join_site(prepare=False)  # a database that waits for an upgrade is backed up as it is

    from vidima.backups import back_up

    click.echo(back_up(folder))
    click.echo("The backup holds the signing key: whoever can read it can sign approvals.", err=True)
