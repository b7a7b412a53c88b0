import sys
from typing import Any

import click

from vidima.cli.joining import on_site
from workflow.rules.actors import Actor

_roles = click.option(
    "--role",
    "roles",
    multiple=True,
    required=True,
    help="operator, reviewer, auditor, metadata_auditor, admin, or a role that a gate names. Repeat it for several.",
)
_password_stdin = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input, and do not ask for it."
)


@click.group("user")
def command() -> None:
    """People who can sign in."""


@command.command()
@click.argument("name")
@_roles
@click.option("--email", default="", help="The person's address.")
@_password_stdin
@on_site
def add(name: str, roles: tuple[str, ...], email: str, password_stdin: bool) -> None:
    """Make an account."""
    from vidima.cli.accounts import add_account

    _report(f"Added {name}, as", add_account(name, _password(password_stdin), roles, email=email))


@command.command("list")
@on_site
def list_accounts() -> None:
    """Print each account's name, whether it is open, and its roles."""
    from review.people.accounts import everyone
    from workflow.web.roles import roles_among

    for user in everyone().prefetch_related("groups"):
        held = ",".join(sorted(roles_among(user.groups.all())))
        click.echo(f"{user.get_username()}\t{'open' if user.is_active else 'closed'}\t{held}")


@command.command("roles")
@click.argument("name")
@_roles
@on_site
def change_roles(name: str, roles: tuple[str, ...]) -> None:
    """Give an account these roles, and take away any other."""
    from review.people.accounts import role_names, set_roles

    user = _account(name)
    set_roles(user, roles, by=Actor.command())
    _report(f"{name} is now", role_names(roles))


@command.command()
@click.argument("group")
@on_site
def adopt(group: str) -> None:
    """Give the role GROUP to the present members of your own site's group of that name, and print their names."""
    from review.people.accounts import adopt_group

    for user in adopt_group(group, by=Actor.command()):
        click.echo(user.get_username())


@command.command()
@click.argument("name")
@_password_stdin
@click.option("--remove-second-factors", is_flag=True, help="Also remove its passkeys and authenticator app.")
@on_site
def password(name: str, password_stdin: bool, remove_second_factors: bool) -> None:
    """Set a new password, which ends the account's sessions and tokens."""
    from review.people import accounts, factors

    user = _account(name)
    accounts.set_password(user, _password(password_stdin), by=Actor.command())
    if remove_second_factors:
        factors.remove_all(user, by=Actor.command())
    click.echo(f"{name} has a new password.")


@command.command()
@click.argument("name")
@on_site
def close(name: str) -> None:
    """Stop an account from signing in, and end its sessions and tokens. Its decisions stand."""
    _set_active(name, False)


@command.command()
@click.argument("name")
@on_site
def reopen(name: str) -> None:
    """Let a closed account sign in again. It needs new tokens."""
    _set_active(name, True)


def _set_active(name: str, active: bool) -> None:
    from review.people.accounts import set_active

    user = _account(name)
    set_active(user, active, by=Actor.command())
    click.echo(f"The account of {name} is {'open' if active else 'closed'}.")


def _account(name: str) -> Any:
    from vidima.cli.accounts import account_named

    return account_named(name)


def _password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    if not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask for the password on. Use --password-stdin.")
    return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


def _report(opening: str, roles: list[str]) -> None:
    from workflow.web.roles import ROLES

    click.echo(f"{opening} {' and '.join(roles)}.")
    for role in roles:
        if role not in ROLES:
            click.echo(f"{role} is none of {', '.join(ROLES)}. It opens only the gates that name it.", err=True)
