"""The demo's accounts: one for each role, with a new password at each start."""

import secrets
from typing import NamedTuple

from review.people import accounts
from vidima.cli.accounts import add_account
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.roles import METADATA_AUDITOR, ROLES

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
        user = accounts.named(name)
        if user is None:
            add_account(name, password, [role], email=email)
        elif user.email == email:
            accounts.set_password(user, password, by=Actor.command())
        else:
            continue
        return DemoAccount(role, name, password)
    raise Refused(f"The names {role} and demo_{role} are taken. Give the demo a VIDIMA_HOME of its own.")
