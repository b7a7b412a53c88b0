"""Accounts made from the command line."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError

from workflow.engine.changing import installation_chain
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.roles import METADATA_AUDITOR, ROLES

DEMO_DOMAIN = "demo.invalid"
ACCOUNT_ADDED, PASSWORD_SET = "account.added", "account.password_set"


class DemoAccount(NamedTuple):
    role: str
    username: str
    password: str


def add_account(name: str, password: str, roles: Sequence[str], *, email: str = "") -> list[str]:
    """Returns the roles given."""
    roles = list(dict.fromkeys(role.lower() if role.lower() in ROLES else role for role in map(str.strip, roles)))
    if _find(name):
        raise Refused(f"There is already an account named {name}.")
    model = get_user_model()
    user = model(**{model.USERNAME_FIELD: name, model.get_email_field_name(): email})
    try:
        validate_password(password, user)
        user.set_password(password)
        user.full_clean()
        for role in roles:
            Group(name=role).clean_fields()
    except ValidationError as error:
        raise Refused(f"{name} was not added. {' '.join(error.messages)}") from error
    with installation_chain() as chain:
        user.save()
        user.groups.set(Group.objects.get_or_create(name=role)[0] for role in roles)
        chain.append(ACCOUNT_ADDED, Actor.command(), {"account": Actor.of(user).id, "roles": roles})
    return roles


def demo_accounts() -> list[DemoAccount]:
    return [_demo_account(role) for role in ROLES if role != METADATA_AUDITOR]


def _demo_account(role: str) -> DemoAccount:
    """Named for its role, unless a real person has that name: the demo never changes their password."""
    password = secrets.token_hex(8)
    for name in (role, f"demo_{role}"):
        email = f"{name}@{DEMO_DOMAIN}"
        user = _find(name)
        if user is None:
            add_account(name, password, [role], email=email)
        elif user.email == email:
            user.set_password(password)
            with installation_chain() as chain:
                user.save(update_fields=["password"])
                chain.append(PASSWORD_SET, Actor.command(), {"account": Actor.of(user).id})
        else:
            continue
        return DemoAccount(role, name, password)
    raise Refused(f"The names {role} and demo_{role} are taken. Give the demo a VIDIMA_HOME of its own.")


def _find(name: str) -> Any:
    # Sign-in ignores case, so two names that differ only in it would be one.
    model = get_user_model()
    return model._default_manager.filter(**{f"{model.USERNAME_FIELD}__iexact": name}).first()
