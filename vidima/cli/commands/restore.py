from pathlib import Path

import click


@click.command("restore")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Move aside a SQLite database, or other keys, that the home already has.")
def command(folder: Path, replace: bool) -> None:
    """Restore the backup in DIR. Stop every process first.

    On PostgreSQL, DATABASE_URL must name an empty database. Afterwards every effect is held, until `vidima restored`.
    """
    from vidima.cli.site import join_site

    join_site(prepare=False)

    from vidima.backups import restore
    from workflow.health import check_restore
    from workflow.rules.actors import Actor

    manifest, aside = restore(folder, replace=replace, by=Actor.command())
    click.echo(f"Restored the backup of {manifest.made_at:%Y-%m-%d %H:%M:%S} UTC.")
    if aside:
        click.echo(f"What it replaced is in {aside}. Erasure does not reach that folder, so delete it when you can.")
    for check in check_restore():
        click.echo(f"{check.finding}. {check.advice}")
