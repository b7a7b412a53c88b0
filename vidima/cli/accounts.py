"""Accounts made from the command line."""

from collections.abc import Sequence
from typing import Any

from review.people import accounts
from workflow.errors import Refused
from workflow.rules.actors import Actor


def add_account(name: str, password: str, roles: Sequence[str], *, email: str = "") -> list[str]:
    """Returns the roles given."""
    accounts.add_account(name, password, roles, email=email, by=Actor.command())
    return accounts.role_names(roles)


def account_named(name: str) -> Any:
    if user := accounts.named(name):
        return user
    raise Refused(f"There is no account named {name}.")
