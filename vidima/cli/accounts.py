"""Commands for accounts and API tokens."""

import sys
from datetime import timedelta
from typing import Any
from uuid import UUID

import click

from vidima.cli import base
from vidima.cli.base import on_site, print_json_array, print_table
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.teams import EVERY_TEAM, NO_TEAM, role_and_team

_roles = click.option(
    "--role",
    "roles",
    multiple=True,
    required=True,
    help="operator, reviewer, auditor, metadata_auditor, admin, or a role that a gate names. Repeat it for several.",
)
_teams = click.option(
    "--team",
    "teams",
    multiple=True,
    help="Give the roles within this team, or with '*' in every team. Without it, they are for flows with no team.",
)
_password_stdin = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input, and do not ask for it."
)


@click.group("token")
def token_command() -> None:
    """Manage tokens for the REST API."""


@token_command.command("add")
@click.argument("name")
@click.option("--label", default="", help="What will use it.")
@click.option("--days", type=click.FloatRange(0, 36_500, min_open=True), help="Let it expire after so many days.")
@on_site
def add_token(name: str, label: str, days: float | None) -> None:
    """Print a new token for the account NAME. It is not stored, so it cannot be shown again."""
    from vidima.tokens import make_token

    lifetime = timedelta(days=days) if days else None
    click.echo(make_token(_account(name), by=Actor.command(), label=label, lifetime=lifetime).secret)


@token_command.command("list")
@base.as_json
@on_site
def list_tokens(as_json: bool) -> None:
    """List every token, oldest first."""
    from vidima.models import Token
    from workflow.signing.canonical import timestamp
    from workflow.store import clock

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


@token_command.command()
@click.argument("token_id", metavar="ID", type=click.UUID)
@on_site
def revoke(token_id: UUID) -> None:
    """Stop a token from working. `vidima token list` gives its ID."""
    from vidima.models import Token
    from vidima.tokens import revoke_token

    if (token := Token.objects.filter(id=token_id).first()) is None:
        raise click.ClickException(f"There is no token {token_id}.")
    revoke_token(token, by=Actor.command())
    click.echo("Revoked.", err=True)


@click.group("user")
def user_command() -> None:
    """Manage accounts and their roles."""


@user_command.command("add")
@click.argument("name")
@_roles
@_teams
@click.option("--email", default="", help="The person's address.")
@_password_stdin
@on_site
def add_user(name: str, roles: tuple[str, ...], teams: tuple[str, ...], email: str, password_stdin: bool) -> None:
    """Create an account."""
    from review.accounts.actions import add_account

    grants = _grants(roles, teams)
    add_account(name, _password(password_stdin), grants, email=email, by=Actor.command())
    _report(f"Added {name}, as", grants)


@user_command.command("list")
@on_site
def list_accounts() -> None:
    """Print each account's name, whether it is open, and its roles."""
    from review.accounts.actions import everyone
    from workflow.web.permissions import roles_among

    for user in everyone().prefetch_related("groups"):
        held = ",".join(sorted(roles_among(user.groups.all())))
        click.echo(f"{user.get_username()}\t{'open' if user.is_active else 'closed'}\t{held}")


@user_command.command("roles")
@click.argument("name")
@_roles
@_teams
@on_site
def change_roles(name: str, roles: tuple[str, ...], teams: tuple[str, ...]) -> None:
    """Give an account these roles, and remove its other roles, in all teams."""
    from review.accounts.actions import set_roles
    from review.models import Identity

    user, grants = _account(name), _grants(roles, teams)
    if Identity.objects.filter(user_id=user.pk).exists():
        raise Refused(f"{name} uses single sign-on, so their roles come from the provider. Change their groups there.")
    set_roles(user, grants, by=Actor.command())
    _report(f"{name} is now", grants)


@user_command.command()
@click.argument("group")
@on_site
def adopt(group: str) -> None:
    """Give the role GROUP to the present members of your own site's group of that name, and print their names."""
    from review.accounts.actions import adopt_group

    for user in adopt_group(group, by=Actor.command()):
        click.echo(user.get_username())


@user_command.command()
@click.argument("name")
@_password_stdin
@click.option("--remove-second-factors", is_flag=True, help="Also remove its passkeys and authenticator app.")
@on_site
def password(name: str, password_stdin: bool, remove_second_factors: bool) -> None:
    """Set a new password, which ends the account's sessions and tokens."""
    from review.accounts import actions

    user = _account(name)
    actions.set_password(user, _password(password_stdin), by=Actor.command())
    if remove_second_factors:
        actions.remove_authenticators(user, by=Actor.command())
    click.echo(f"{name} has a new password.")


@user_command.command()
@click.argument("name")
@on_site
def close(name: str) -> None:
    """Stop an account from signing in, and end its sessions and tokens. Its decisions stay valid."""
    _set_active(name, False)


@user_command.command()
@click.argument("name")
@on_site
def reopen(name: str) -> None:
    """Let a closed account sign in again. It needs new tokens."""
    _set_active(name, True)


def _set_active(name: str, active: bool) -> None:
    from review.accounts.actions import set_active

    user = _account(name)
    set_active(user, active, by=Actor.command())
    click.echo(f"The account of {name} is {'open' if active else 'closed'}.")


def _account(name: str) -> Any:
    from review.accounts.actions import named

    if user := named(name):
        return user
    raise Refused(f"There is no account named {name}.")


def _password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    if not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask for the password on. Use --password-stdin.")
    return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


def _grants(roles: tuple[str, ...], teams: tuple[str, ...]) -> list[str]:
    from review.accounts.actions import role_names

    if teams and any("@" in role for role in roles):
        raise click.UsageError("Give the team with --team or after the @ of a role, not both.")
    return role_names([f"{role}@{team}" for team in teams for role in roles] or roles)


def _report(opening: str, roles: list[str]) -> None:
    from workflow.store.queries import flow_teams
    from workflow.web.permissions import ROLES

    click.echo(f"{opening} {' and '.join(roles)}.")
    if teams := {team for _, team in map(role_and_team, roles)} - {NO_TEAM, EVERY_TEAM}:
        for team in sorted(teams - set(flow_teams().values())):
            click.echo(f"No flow belongs to the team {team} yet.", err=True)
    for role in dict.fromkeys(role for role, _ in map(role_and_team, roles)):
        if role not in ROLES:
            click.echo(
                f"{role} is none of {', '.join(ROLES)}. It gives access only to the gates that name it.", err=True
            )
