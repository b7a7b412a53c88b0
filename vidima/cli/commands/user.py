import sys

import click


@click.group("user")
def command() -> None:
    """People who can sign in."""


@command.command()
@click.argument("name")
@click.option(
    "--role",
    "roles",
    multiple=True,
    required=True,
    help="operator, reviewer, auditor, metadata_auditor, admin, or a role that a gate names. Repeat it for several.",
)
@click.option("--email", default="", help="The person's address.")
@click.option("--password-stdin", is_flag=True, help="Read the password from standard input, and do not ask for it.")
def add(name: str, roles: tuple[str, ...], email: str, password_stdin: bool) -> None:
    """Make an account."""
    from vidima.cli.site import join_site

    join_site()

    from vidima.cli.accounts import add_account
    from workflow.web.roles import ROLES

    if password_stdin:
        password = sys.stdin.readline().rstrip("\r\n")
    elif sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        raise click.UsageError("There is no terminal to ask for the password on. Use --password-stdin.")
    given = add_account(name, password, roles, email=email)
    click.echo(f"Added {name}, as {' and '.join(given)}.")
    for role in given:
        if role not in ROLES:
            click.echo(f"{role} is none of {', '.join(ROLES)}. It opens only the gates that name it.", err=True)
