import click

from vidima.cli.joining import on_site


@click.command("checkpoint")
@on_site
def command() -> None:
    """Seal the log and print its signed checkpoint. Keep that elsewhere, for `vidima verify --checkpoint`.

    It also goes to VIDIMA_CHECKPOINTS, if that is set.
    """
    from audit.log.publishing import publish
    from audit.log.sealing import sealed_note
    from workflow.errors import Unverified

    try:
        click.echo(sealed_note().encode(), nl=False)
        publish()
    except Unverified as fault:
        raise click.ClickException(f"The log cannot be sealed: {fault}. Run `vidima verify`.") from None
