"""Making and revoking API tokens."""

import secrets
from datetime import timedelta
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.db.models.signals import pre_save

from review.accounts import actions
from review.accounts.actions import CLOSED, REOPENED, SIGNED_OUT
from vidima.models import Token
from workflow.errors import Refused
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor
from workflow.signals import installation_event_recorded
from workflow.signing.canonical import sha256, timestamp
from workflow.store.transaction import installation_chain

PREFIX = "vidima_"  # so that a secret scanner can recognise a leaked token
TOKEN_MADE, TOKEN_REVOKED = "token.made", "token.revoked"
MAX_LABEL_LENGTH = 100


class NewToken(NamedTuple):
    token: Token
    secret: str


def make_token(user: Any, *, by: Actor, label: str = "", lifetime: timedelta | None = None) -> NewToken:
    if not user.is_active:
        raise Refused(f"The account {user.get_username()} is closed.")
    if len(label) > MAX_LABEL_LENGTH or not label.isprintable():
        raise Refused(f"A token's label is one line of at most {MAX_LABEL_LENGTH} characters.")
    secret = PREFIX + secrets.token_hex(32)
    with installation_chain() as chain:
        token = Token.objects.create(
            user=user,
            label=label,
            digest=sha256(secret.encode()),  # 256 random bits need no slow hash
            password_fingerprint=actions.fingerprint(user.password),
            last_four=secret[-4:],
            created_at=chain.now,
            expires_at=None if lifetime is None else chain.now + lifetime,
        )
        expires_at = token.expires_at and timestamp(token.expires_at)
        chain.append(TOKEN_MADE, by, {"token": str(token.id), "account": Actor.of(user).id, "expires_at": expires_at})
    return NewToken(token, secret)


def revoke_token(token: Token, *, by: Actor) -> None:
    if not revoke_if_active(token, by):
        raise Refused("This token is already revoked.")


def revoke_if_active(token: Token, by: Actor) -> bool:
    with installation_chain() as chain:
        if revoked := Token.objects.filter(id=token.id, revoked_at=None).update(revoked_at=chain.now):
            chain.append(TOKEN_REVOKED, by, {"token": str(token.id), "account": Actor.of(token.user).id})
    return bool(revoked)


def connect_receivers() -> None:
    for kind in (CLOSED, REOPENED, SIGNED_OUT, actions.PASSWORD_SET):
        installation_event_recorded.connect(_revoke_all, sender=kind)
    pre_save.connect(_keep_through_rehash)  # with no sender, since a site may save its users through a proxy model


def _revoke_all(event: EventRecord, **_: Any) -> None:
    """Inside the transaction that changes the account."""
    for token in Token.objects.filter(user_id=event.data["account"].removeprefix("user:"), revoked_at=None):
        revoke_token(token, by=Actor(event.actor, event.actor_name))


def _keep_through_rehash(sender: Any, instance: Any, update_fields: frozenset[str] | None, **_: Any) -> None:
    if update_fields == frozenset({"password"}) and isinstance(instance, get_user_model()):
        before = sender._base_manager.filter(pk=instance.pk).values_list("password", flat=True).first()
        if before and actions.is_rehash(instance, before):
            tokens = Token.objects.filter(user_id=instance.pk, password_fingerprint=actions.fingerprint(before))
            tokens.update(password_fingerprint=actions.fingerprint(instance.password))
