from datetime import timedelta
from uuid import UUID

import click

from vidima.cli import options
from vidima.cli.joining import on_site


@click.group("token")
def command() -> None:
    """Tokens, with which programs call the REST API."""


@command.command()
@click.argument("name")
@click.option("--label", default="", help="What will use it.")
@click.option("--days", type=click.FloatRange(0, 36_500, min_open=True), help="Let it expire after so many days.")
@on_site
def add(name: str, label: str, days: float | None) -> None:
    """Print a new token for the account NAME. It is not kept, so it cannot be shown again."""
    from vidima.api.tokens import make_token
    from vidima.cli.accounts import account_named
    from workflow.rules.actors import Actor

    lifetime = timedelta(days=days) if days else None
    click.echo(make_token(account_named(name), by=Actor.command(), label=label, lifetime=lifetime).secret)


@command.command("list")
@options.as_json
@on_site
def list_tokens(as_json: bool) -> None:
    """List every token, oldest first."""
    from vidima.cli.terminal import print_json_array, print_table
    from vidima.models import Token
    from workflow.engine import clock
    from workflow.signing.canonical import timestamp

    rows = [
        {
            "id": str(token.id),
            "account": token.user.get_username(),
            "label": token.label,
            "last_four": token.last_four,
            "standing": token.standing(clock.now()),
            "expires_at": token.expires_at and timestamp(token.expires_at),
            "last_used_at": token.last_used_at and timestamp(token.last_used_at),
        }
        for token in Token.objects.select_related("user").order_by("created_at")
    ]
    if as_json:
        print_json_array(rows)
    elif rows:
        print_table([[name.upper() for name in rows[0]], *([cell or "-" for cell in row.values()] for row in rows)])
    else:
        click.echo("There are no tokens.", err=True)


@command.command()
@click.argument("token_id", metavar="ID", type=click.UUID)
@on_site
def revoke(token_id: UUID) -> None:
    """Stop a token from working. `vidima token list` gives its ID."""
    from vidima.api.tokens import revoke_token
    from vidima.models import Token
    from workflow.rules.actors import Actor

    if (token := Token.objects.filter(id=token_id).first()) is None:
        raise click.ClickException(f"There is no token {token_id}.")
    revoke_token(token, by=Actor.command())
    click.echo("Revoked.", err=True)
