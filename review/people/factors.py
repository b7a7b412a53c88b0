"""Passkeys and authenticator apps. django-allauth keeps them; each coming and going is put on the record here."""

from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.contrib.auth.base_user import AbstractBaseUser
from fido2 import cbor
from fido2.utils import websafe_encode

from workflow.engine.changing import installation_chain
from workflow.errors import Refused
from workflow.models import Event
from workflow.rules.actors import Actor
from workflow.rules.chain import INSTALLATION, Chain
from workflow.signing.passkeys import ENROLLED, REMOVED, key_digest

WEBAUTHN, TOTP = "webauthn", "totp"
TOTP_ADDED, TOTP_REMOVED = "account.totp_added", "account.totp_removed"


@dataclass(frozen=True)
class Passkey:
    credential_id: str
    public_key: bytes

    @classmethod
    def of(cls, authenticator: Any) -> "Passkey":
        credential = authenticator.wrap().authenticator_data.credential_data
        return cls(websafe_encode(credential.credential_id), cbor.encode(credential.public_key))


def listen() -> None:
    if apps.is_installed("allauth.mfa"):  # a host site may do without
        from allauth.mfa import signals

        signals.authenticator_added.connect(_added)
        signals.authenticator_removed.connect(_removed)


def authenticators_of(user: AbstractBaseUser) -> list[Any]:
    if not apps.is_installed("allauth.mfa"):
        return []
    return list(apps.get_model("mfa", "Authenticator").objects.filter(user_id=user.pk))


def passkeys_of(user: AbstractBaseUser) -> list[Passkey]:
    return [Passkey.of(each) for each in authenticators_of(user) if each.type == WEBAUTHN]


def relying_party() -> str:
    from allauth.mfa.adapter import get_adapter

    return str(get_adapter().get_public_key_credential_rp_entity()["id"])


def enrolment_of(passkey: Passkey, user: AbstractBaseUser) -> int:
    """The seq of the event that ties this key to this account."""
    wanted = (Actor.of(user).id, key_digest(passkey.public_key))
    events = Event.objects.filter(chain=INSTALLATION, kind__in=[ENROLLED, REMOVED]).order_by("-seq")
    last = next((event for event in events if (event.data["account"], event.data["key"]) == wanted), None)
    if last is None or last.kind != ENROLLED:
        raise Refused("That passkey's enrolment is not on the audit record. Remove it and add it again.")
    return last.seq


def remove_all(user: AbstractBaseUser, *, by: Actor) -> None:
    """For someone who has lost their device."""
    with installation_chain() as chain:
        for authenticator in authenticators_of(user):
            _record(chain, authenticator, user, by, added=False)
            authenticator.delete()


def _added(user: AbstractBaseUser, authenticator: Any, **_: Any) -> None:
    with installation_chain() as chain:
        _record(chain, authenticator, user, Actor.of(user), added=True)


def _removed(user: AbstractBaseUser, authenticator: Any, **_: Any) -> None:
    with installation_chain() as chain:
        _record(chain, authenticator, user, Actor.of(user), added=False)


def _record(chain: Chain, authenticator: Any, user: AbstractBaseUser, by: Actor, *, added: bool) -> None:
    account = {"account": Actor.of(user).id}
    if authenticator.type == TOTP:
        chain.append(TOTP_ADDED if added else TOTP_REMOVED, by, account)
    elif authenticator.type == WEBAUTHN:
        key = Passkey.of(authenticator).public_key
        whole = {"public_key": websafe_encode(key)} if added else {}
        chain.append(ENROLLED if added else REMOVED, by, {**account, "key": key_digest(key), **whole})
