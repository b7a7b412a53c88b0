"""After a single sign-on, the provider is asked at intervals whether the person may still come in, and as what."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from django.db import transaction

from review.models import Identity
from review.people import accounts, closing
from workflow.engine import clock
from workflow.engine.changing import installation_chain
from workflow.rules.actors import Actor
from workflow.web.signing_in import session_checks

PROVIDER = Actor("sso")
ASK_WHEN_USED_AFTER = timedelta(minutes=1)
ASK_WHEN_IDLE_AFTER = timedelta(minutes=10)
CONFIRMED_FOR = timedelta(minutes=15)  # so that a short outage of the provider signs nobody out
_LONGEST_ASKING = timedelta(seconds=20)  # three requests, each with allauth's timeout of 5 seconds


def listen() -> None:
    session_checks.append(lambda request: is_confirmed(request.user))


def is_confirmed(user: Any) -> bool:
    """Brings the account's roles up to date first. An account that has no provider needs no confirmation."""
    if (identity := Identity.objects.filter(user_id=user.pk).first()) is None:
        return True
    confirm(identity, unless_asked_within=ASK_WHEN_USED_AFTER)
    return identity.confirmed_at is not None and clock.now() - identity.confirmed_at < CONFIRMED_FOR


def confirm_idle() -> None:
    """Keeps the roles that notices go by up to date, and refresh tokens from expiring unused."""
    for identity in Identity.objects.exclude(grant="").filter(asked_at__lt=clock.now() - ASK_WHEN_IDLE_AFTER):
        confirm(identity, unless_asked_within=ASK_WHEN_IDLE_AFTER)


def confirm(identity: Identity, *, unless_asked_within: timedelta) -> None:
    """Ask the provider, or wait for the process that is asking. `identity` then holds the outcome."""
    while identity.is_asking and identity.asked_at and clock.now() - identity.asked_at < _LONGEST_ASKING:
        time.sleep(0.05)
        identity.refresh_from_db()
    if not identity.grant or (identity.asked_at and clock.now() - identity.asked_at < unless_asked_within):
        return
    unchanged = Identity.objects.filter(pk=identity.pk, asked_at=identity.asked_at)
    if unchanged.update(asked_at=clock.now(), is_asking=True):
        try:
            _ask(identity)
        finally:
            Identity.objects.filter(pk=identity.pk).update(is_asking=False)
        identity.refresh_from_db()
    else:
        identity.refresh_from_db()
        confirm(identity, unless_asked_within=ASK_WHEN_USED_AFTER)


def roles_from(claims: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    groups = claims.get(settings["groups_claim"])
    held = groups if isinstance(groups, list) else [groups]
    return [role for group, role in settings["roles"] if group in held]


def withdraw(user: Any) -> None:
    """The provider no longer lets this person in. A later sign-in brings back no session and no API token."""
    with installation_chain() as chain:
        Identity.objects.filter(user_id=user.pk).update(grant="", confirmed_at=None)
        closing.end_sign_ins(chain, user, by=PROVIDER)


def _ask(identity: Identity) -> None:
    from review.people import openid  # needs django-allauth's apps, which a host site may do without

    provider, grant = openid.configured_provider(), openid.Grant.decrypted(identity.grant)
    if provider is None or grant is None:
        return
    answer = openid.ask(provider, grant, issuer=identity.issuer, subject=identity.subject)
    with transaction.atomic():
        row = Identity.objects.filter(pk=identity.pk, grant=identity.grant)
        if not row.select_for_update().exists():
            return  # they have signed in again meanwhile
        roles = None if answer.claims is None else roles_from(answer.claims, provider.app.settings)
        if roles is not None:
            accounts.set_roles(identity.user, roles, by=PROVIDER)
            row.update(confirmed_at=clock.now())
        if answer.grant is None or roles == []:
            withdraw(identity.user)
        else:
            row.update(grant=answer.grant.encrypted())
