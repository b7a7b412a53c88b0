import click


@click.group("key")
def command() -> None:
    """The key that signs decisions."""


@command.command()
def show() -> None:
    """Print the public key, as PEM."""
    from vidima.cli.site import join_site
    from workflow.signing.keys import keyring

    join_site()
    click.echo(keyring().public_pem().strip())
