import click

from vidima.cli.joining import on_site


@click.group("key")
def command() -> None:
    """The key that signs decisions, checkpoints and bundles."""


@command.command()
@on_site
def show() -> None:
    """Print the public key, as PEM. After a rotation, the earlier keys follow it, each with what it signed."""
    from workflow.signing.keys import keyring

    keys = keyring()
    earlier = [key.pem() for key_id, key in sorted(keys.trusted.items()) if key_id != keys.key_id]
    click.echo("".join([keys.public_pem(), *earlier]), nl=False)


@command.command()
@on_site
def rotate() -> None:
    """Sign with a new key from now on. The old key is trusted for what it has signed, and for nothing more."""
    from audit.log.rotation import rotate_key
    from audit.signed_events import Signer
    from workflow.signing.keys import key_folder

    click.echo(rotate_key(Signer.command()))
    click.echo(f"Copy {key_folder()} to every other machine, and give auditors `vidima key show` again.", err=True)


@command.command()
@click.confirmation_option(prompt="Every start and send key that was used will count as new. Go on?")
@on_site
def forget() -> None:
    """Go on after the secret for start and send keys was lost. A repeated call then acts again."""
    from workflow.engine.keys import forget_keys
    from workflow.rules.actors import Actor

    forget_keys(by=Actor.command())
    click.echo("Keys that were used before now count as new.", err=True)
