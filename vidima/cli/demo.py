"""Accounts made from the command line.

The demo's accounts: one for each role, with a new password at each start.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from review.accounts import actions
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.web.permissions import METADATA_AUDITOR, ROLES


def add_account(name: str, password: str, roles: Sequence[str], *, email: str = "") -> list[str]:
    """Returns the roles given."""
    actions.add_account(name, password, roles, email=email, by=Actor.command())
    return actions.role_names(roles)


def account_named(name: str) -> Any:
    if user := actions.named(name):
        return user
    raise Refused(f"There is no account named {name}.")


DEMO_DOMAIN = "demo.invalid"


class DemoAccount(NamedTuple):
    role: str
    username: str
    password: str


def demo_accounts() -> list[DemoAccount]:
    return [_demo_account(role) for role in ROLES if role != METADATA_AUDITOR]


def _demo_account(role: str) -> DemoAccount:
    """Named for its role, unless a real person has that name: the demo never changes their password."""
    password = secrets.token_hex(8)
    for name in (role, f"demo_{role}"):
        email = f"{name}@{DEMO_DOMAIN}"
        user = actions.named(name)
        if user is None:
            add_account(name, password, [role], email=email)
        elif user.email == email:
            actions.set_password(user, password, by=Actor.command())
        else:
            continue
        return DemoAccount(role, name, password)
    raise Refused(f"The names {role} and demo_{role} are taken. Give the demo a VIDIMA_HOME of its own.")
