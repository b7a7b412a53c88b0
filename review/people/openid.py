"""The OpenID Connect protocol: who signed in, and what the provider says about them later."""

import base64
import json
import logging
import time
from dataclasses import asdict, dataclass
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from allauth.socialaccount.adapter import get_adapter
from allauth.socialaccount.internal import jwtkit
from allauth.socialaccount.providers.oauth2.client import OAuth2Error
from allauth.socialaccount.providers.openid_connect.provider import OpenIDConnectProvider
from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.utils.crypto import salted_hmac

from workflow.signing.canonical import sha256

logger = logging.getLogger("vidima.sign_on")

Claims = dict[str, Any]
PROVIDER_ID = "sso"
_CLOCK_SKEW_SECONDS = 30


def account_key(issuer: str, subject: str) -> str:
    """A subject is unique only within its issuer. Hashed, since the pair can be longer than allauth's column."""
    return sha256(json.dumps([issuer.rstrip("/"), subject]).encode())


class Provider(OpenIDConnectProvider):  # type: ignore[misc]
    def extract_uid(self, data: dict[str, Claims]) -> str:
        id_token = data.get("id_token", {})
        if "sub" not in id_token or data["userinfo"].get("sub") != id_token["sub"]:
            raise OAuth2Error("The ID token is missing, or is about another person than the user info.")
        return account_key(id_token["iss"], str(id_token["sub"]))

    def get_default_scope(self) -> list[str]:
        # Most providers give a refresh token only for this scope, and some refuse a scope that they do not list.
        listed = self.get_oauth2_adapter(self.request).openid_config.get("scopes_supported", ())
        return [*super().get_default_scope(), *(["offline_access"] if "offline_access" in listed else [])]


@dataclass(frozen=True)
class Grant:
    """What a sign-in leaves, with which to ask the provider again."""

    access_token: str
    refresh_token: str
    expires_at: float  # of the access token
    id_token: Claims | None  # kept if the user info does not list groups

    @classmethod
    def of(cls, sociallogin: Any) -> Self:
        token, told = sociallogin.token, sociallogin.account.extra_data
        in_userinfo = sociallogin.provider.app.settings["groups_claim"] in told["userinfo"]
        expires_at = token.expires_at.timestamp() if token.expires_at else told["id_token"]["exp"]
        return cls(token.token, token.token_secret or "", expires_at, None if in_userinfo else told["id_token"])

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


class Answer(NamedTuple):
    grant: Grant | None  # to ask with next time; None if the provider has withdrawn it
    claims: Claims | None = None  # None if the provider did not say


def configured_provider() -> Provider | None:
    apps = get_adapter().list_apps(None, provider=PROVIDER_ID)
    return Provider(None, app=apps[0]) if apps else None


def ask(provider: Provider, grant: Grant, *, issuer: str, subject: str) -> Answer:
    if not grant.refresh_token and grant.expires_at <= time.time() + _CLOCK_SKEW_SECONDS:
        return Answer(grant)  # a refusal of an expired token would say nothing about the person
    try:
        with get_adapter().get_requests_session() as http:
            discovery = _json(http.get(provider.server_url))
            if discovery["issuer"].rstrip("/") != issuer.rstrip("/"):
                return Answer(None)  # and the new provider is not sent the old one's tokens
            if grant.refresh_token:
                if (renewed := _renew(http, provider.app, discovery, grant)) is None:
                    return Answer(None)
                grant = renewed  # also if what follows fails, since the old refresh token may be spent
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
        # As at sign-in: it came straight from the token endpoint, so TLS stands for its signature.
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
