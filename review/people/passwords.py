"""Telling that an account's password has changed, whoever changed it."""

from typing import Any

from django.apps import apps
from django.contrib.auth.hashers import get_hasher, is_password_usable

from review.people import closing
from workflow.engine.changing import installation_chain
from workflow.rules.actors import Actor
from workflow.signing.canonical import sha256
from workflow.web.roles import roles_of

PASSWORD_SET = "account.password_set"


def listen() -> None:
    if apps.is_installed("allauth.account"):  # a host site may do without
        from allauth.account.signals import password_changed

        password_changed.connect(_changed_by_its_owner)


def fingerprint(stored: str) -> str:
    """Differs for each password that is set. Django stores "no password" as a new random text each time."""
    return sha256(stored.encode() if is_password_usable(stored) else b"")


def is_rehash(user: Any, before: str) -> bool:
    """Whether this save is Django's, at sign-in, of the same password under a stronger hash."""
    if user._password is not None or not (is_password_usable(before) and user.has_usable_password()):
        return False
    hasher = get_hasher()
    return not before.startswith(f"{hasher.algorithm}$") or hasher.must_update(before)


def record(user: Any, *, by: Actor) -> None:
    with installation_chain() as chain:
        chain.append(PASSWORD_SET, by, {"account": Actor.of(user).id})
        closing.delete_pending_sign_ins(user)  # Django ends the sessions, but knows nothing of these


def _changed_by_its_owner(user: Any, **_: Any) -> None:
    if roles_of(user):  # a host site's other users are not Vidima's to record
        record(user, by=Actor.of(user))
