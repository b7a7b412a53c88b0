"""Single sign-on through an OpenID Connect provider. A user's groups at the provider become their roles here.

After sign-in, the provider is asked at intervals whether the user is still allowed, and which groups they are in.
A host site need not install allauth, so it is imported only in the functions that use the provider.
"""

import base64
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.contrib.auth import logout
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import EmailField
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from review.accounts import actions
from review.models import Identity
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.signing.canonical import sha256
from workflow.store import clock
from workflow.store.transaction import installation_chain
from workflow.web.permissions import session_checks

Claims = dict[str, Any]
PROVIDER_ID = "sso"
_CLOCK_SKEW_SECONDS = 30

PROVIDER = Actor("sso")
ASK_WHEN_USED_AFTER = timedelta(minutes=1)
ASK_WHEN_IDLE_AFTER = timedelta(minutes=10)
CONFIRMED_FOR = timedelta(minutes=15)  # so that a short outage of the provider signs nobody out
_MAX_REFRESH_TIME = timedelta(seconds=20)  # three requests, each with allauth's timeout of 5 seconds

logger = logging.getLogger("vidima.sign_on")


def sign_in(request: HttpRequest, sociallogin: Any) -> None:
    """An account is found by issuer and subject, never by a name or an address that someone could choose there."""
    from allauth.account.adapter import get_adapter as get_account_adapter

    if sociallogin.state.get("process", "login") != "login":
        raise Refused("Single sign-on makes an account of its own. It cannot be joined to another.")
    extra_data = sociallogin.account.extra_data
    claims = {**extra_data["id_token"], **extra_data["userinfo"]}
    roles = _roles_from(claims, sociallogin.provider.app.settings)
    email = _email_from(claims)
    if sociallogin.is_existing:
        _update_account(sociallogin, roles, email)
    elif roles:
        name = get_account_adapter().generate_unique_username([claims.get("preferred_username"), email, "user"])
        with transaction.atomic():
            sociallogin.user = actions.add_account(name, None, roles, email=email, by=PROVIDER)
            sociallogin.save(request, connect=True)
            _store_grant(sociallogin)
    if not roles:
        if request.user == sociallogin.user:
            logout(request)  # the session's row is gone, and saving it would fail
        raise Refused("None of your groups has a role here. Ask whoever runs this site.")


def _update_account(sociallogin: Any, roles: list[str], email: str) -> None:
    user = sociallogin.user
    actions.set_email(user, email, by=PROVIDER)
    if roles and (earlier := Identity.objects.filter(user_id=user.pk).first()):
        # A password reset at the provider revokes the earlier grant. Check for that before replacing it.
        _confirm(earlier, unless_asked_within=timedelta(0))
    with transaction.atomic():
        _store_grant(sociallogin)
        actions.set_roles(user, roles, by=PROVIDER)
        if not roles:
            _revoke_access(user)


def _store_grant(sociallogin: Any) -> None:
    id_token, now = sociallogin.account.extra_data["id_token"], clock.now()
    who = {"issuer": id_token["iss"], "subject": str(id_token["sub"])}
    fresh = {"grant": Grant.of(sociallogin).encrypted(), "confirmed_at": now, "asked_at": now}
    Identity.objects.update_or_create(user_id=sociallogin.user.pk, defaults=who | fresh)


def account_key(issuer: str, subject: str) -> str:
    """A subject is unique only within its issuer. Hashed, since the pair can be longer than allauth's column."""
    return sha256(json.dumps([issuer.rstrip("/"), subject]).encode())


def _roles_from(claims: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    groups = claims.get(settings["groups_claim"])
    held = groups if isinstance(groups, list) else [groups]
    return [role for group, role in settings["roles"] if group in held]


def _email_from(claims: Mapping[str, Any]) -> str:
    """An address that an account cannot have, such as `sam@corp`, counts as none, so that the person can sign in."""
    try:
        return str(EmailField().clean(str(claims.get("email") or ""), None))
    except ValidationError:
        return ""


@dataclass(frozen=True)
class Grant:
    """The tokens from a sign-in, used to query the provider later."""

    access_token: str
    refresh_token: str
    expires_at: float  # of the access token
    id_token: Claims | None  # kept if the user info does not list groups

    @classmethod
    def of(cls, sociallogin: Any) -> Self:
        token, extra_data = sociallogin.token, sociallogin.account.extra_data
        in_userinfo = sociallogin.provider.app.settings["groups_claim"] in extra_data["userinfo"]
        expires_at = token.expires_at.timestamp() if token.expires_at else extra_data["id_token"]["exp"]
        return cls(token.token, token.token_secret or "", expires_at, None if in_userinfo else extra_data["id_token"])

    def encrypted(self) -> str:
        return _cipher().encrypt(json.dumps(asdict(self)).encode()).decode()

    @classmethod
    def decrypted(cls, stored: str) -> Self | None:
        try:
            return cls(**json.loads(_cipher().decrypt(stored)))
        except InvalidToken:
            logger.warning("A provider's tokens were stored under another SECRET_KEY. That person must sign in again.")
            return None


def _cipher() -> MultiFernet:
    secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    keys = [salted_hmac("vidima.grant", "", secret, algorithm="sha256").digest() for secret in secrets]
    return MultiFernet([Fernet(base64.urlsafe_b64encode(key)) for key in keys])


def listen() -> None:
    session_checks.append(lambda request: is_confirmed(request.user))


def is_confirmed(user: Any) -> bool:
    """Whether the provider has recently confirmed the user. Updates their account. True for a local account."""
    if (identity := Identity.objects.filter(user_id=user.pk).first()) is None:
        return True
    _confirm(identity, unless_asked_within=ASK_WHEN_USED_AFTER)
    return identity.confirmed_at is not None and clock.now() - identity.confirmed_at < CONFIRMED_FOR


def confirm_idle() -> None:
    """Keep idle users' roles current for notices, and keep their refresh tokens from expiring."""
    for identity in Identity.objects.exclude(grant="").filter(asked_at__lt=clock.now() - ASK_WHEN_IDLE_AFTER):
        _confirm(identity, unless_asked_within=ASK_WHEN_IDLE_AFTER)


def _confirm(identity: Identity, *, unless_asked_within: timedelta) -> None:
    """Ask the provider, or wait for the process that is asking. `identity` then holds the outcome."""
    while identity.is_asking and identity.asked_at and clock.now() - identity.asked_at < _MAX_REFRESH_TIME:
        time.sleep(0.05)
        identity.refresh_from_db()
    if not identity.grant or (identity.asked_at and clock.now() - identity.asked_at < unless_asked_within):
        return
    unchanged = Identity.objects.filter(pk=identity.pk, asked_at=identity.asked_at)
    if unchanged.update(asked_at=clock.now(), is_asking=True):
        try:
            _refresh_identity(identity)
        finally:
            Identity.objects.filter(pk=identity.pk).update(is_asking=False)
        identity.refresh_from_db()
    else:
        identity.refresh_from_db()
        _confirm(identity, unless_asked_within=ASK_WHEN_USED_AFTER)


def _refresh_identity(identity: Identity) -> None:
    provider, grant = _configured_provider(), Grant.decrypted(identity.grant)
    if provider is None or grant is None:
        return
    answer = _fetch_claims(provider, grant, issuer=identity.issuer, subject=identity.subject)
    with transaction.atomic():
        row = Identity.objects.filter(pk=identity.pk, grant=identity.grant)
        if not row.select_for_update().exists():
            return  # they have signed in again meanwhile
        roles = None if answer.claims is None else _roles_from(answer.claims, provider.app.settings)
        if roles is not None:
            actions.set_roles(identity.user, roles, by=PROVIDER)
            row.update(confirmed_at=clock.now())
        if answer.claims and "email" in answer.claims:  # some providers give it only at sign-in
            actions.set_email(identity.user, _email_from(answer.claims), by=PROVIDER)
        if answer.grant is None or roles == []:
            _revoke_access(identity.user)
        else:
            row.update(grant=answer.grant.encrypted())


def _revoke_access(user: Any) -> None:
    """End the user's sessions and API tokens. A later sign-in does not restore them."""
    with installation_chain() as chain:
        Identity.objects.filter(user_id=user.pk).update(grant="", confirmed_at=None)
        actions.end_sign_ins(chain, user, by=PROVIDER)


class Answer(NamedTuple):
    grant: Grant | None  # for the next query; None if the provider has revoked it
    claims: Claims | None = None  # None if the provider did not say


def _configured_provider() -> Any:
    from allauth.socialaccount.adapter import get_adapter

    adapter = get_adapter()
    return adapter.get_provider(None, PROVIDER_ID) if adapter.list_apps(None, provider=PROVIDER_ID) else None


def _fetch_claims(provider: Any, grant: Grant, *, issuer: str, subject: str) -> Answer:
    from allauth.socialaccount.adapter import get_adapter
    from allauth.socialaccount.providers.oauth2.client import OAuth2Error

    if not grant.refresh_token and grant.expires_at <= time.time() + _CLOCK_SKEW_SECONDS:
        return Answer(grant)  # a refusal of an expired token would say nothing about the person
    try:
        with get_adapter().get_requests_session() as http:
            discovery = _json(http.get(provider.server_url))
            if discovery["issuer"].rstrip("/") != issuer.rstrip("/"):
                return Answer(None)  # never send the old provider's tokens to a new one
            if grant.refresh_token:
                if (renewed := _renew(http, provider.app, discovery, grant)) is None:
                    return Answer(None)
                grant = renewed  # keep it even if the next request fails, because the old refresh token may be spent
            bearer = {"Authorization": f"Bearer {grant.access_token}"}
            response = http.get(discovery["userinfo_endpoint"], headers=bearer)
            if response.status_code == HTTPStatus.UNAUTHORIZED or _error_in(response) == "access_denied":
                return Answer(None)
            userinfo = _json(response)
    except (OSError, KeyError, ValueError, OAuth2Error) as error:  # the errors of `requests` are OSErrors
        logger.warning("The OpenID provider gave no usable answer: %s.", type(error).__name__)
        return Answer(grant)
    sources = [grant.id_token, userinfo] if grant.id_token else [userinfo]
    groups_are_stale = grant.id_token and grant.id_token["exp"] <= time.time()
    if groups_are_stale or any(str(source.get("sub")) != subject for source in sources):
        return Answer(grant)
    return Answer(grant, {**(grant.id_token or {}), **userinfo})


def _renew(http: Any, app: Any, discovery: dict[str, Any], grant: Grant) -> Grant | None:
    """RFC 6749, section 6. A provider that lists no way for a client to authenticate takes HTTP Basic."""
    from allauth.socialaccount.internal import jwtkit

    form = {"grant_type": "refresh_token", "refresh_token": grant.refresh_token}
    if app.secret and "client_secret_post" not in discovery.get("token_endpoint_auth_methods_supported", ()):
        response = http.post(discovery["token_endpoint"], form, auth=(app.client_id, app.secret))
    else:
        client = {"client_id": app.client_id, "client_secret": app.secret or None}
        response = http.post(discovery["token_endpoint"], form | client)
    if _error_in(response) == "invalid_grant":
        return None
    tokens = _json(response)
    id_token = grant.id_token
    if id_token and "id_token" in tokens:
        # As at sign-in: the token came directly from the token endpoint, so TLS replaces the signature check.
        id_token = jwtkit.verify_and_decode(
            credential=tokens["id_token"],
            issuer=discovery["issuer"],
            audience=app.client_id,
            keys_url=None,
            lookup_kid=None,
            verify_signature=False,
        )
    expires_at = time.time() + int(tokens.get("expires_in", 0))
    return Grant(tokens["access_token"], tokens.get("refresh_token") or grant.refresh_token, expires_at, id_token)


def _error_in(response: Any) -> object:
    return None if response.ok else dict(response.json()).get("error")


def _json(response: Any) -> dict[str, Any]:
    response.raise_for_status()
    return dict(response.json())
