"""Signing in through an OpenID provider. A person's groups there become their roles here."""

from datetime import timedelta
from typing import Any

from allauth.account.adapter import get_adapter
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from django.db import transaction
from django.http import HttpRequest
from django.shortcuts import render

from review.models import Identity
from review.people import accounts, identities
from review.people.identities import PROVIDER
from review.people.openid import Grant, Provider
from workflow.engine import clock
from workflow.errors import Refused


class GroupsAsRoles(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def get_provider(self, request: HttpRequest, provider: str, client_id: str | None = None) -> Provider:
        return Provider(request, app=self.get_app(request, provider, client_id))

    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        try:
            _admit(request, sociallogin)
        except Refused as refusal:
            page = render(request, "socialaccount/authentication_error.html", {"refusal": refusal}, status=403)
            raise ImmediateHttpResponse(page) from None


def _admit(request: HttpRequest, sociallogin: Any) -> None:
    """An account is found by issuer and subject, never by a name or an address that someone could choose there."""
    if sociallogin.state.get("process", "login") != "login":
        raise Refused("Single sign-on makes an account of its own. It cannot be joined to another.")
    told = sociallogin.account.extra_data
    claims = {**told["id_token"], **told["userinfo"]}
    roles = identities.roles_from(claims, sociallogin.provider.app.settings)
    email = str(claims.get("email") or "")
    if sociallogin.is_existing:
        _update(sociallogin, roles, email)
    elif roles:
        name = get_adapter().generate_unique_username([claims.get("preferred_username"), email, "user"])
        with transaction.atomic():
            sociallogin.user = accounts.add_account(name, None, roles, email=email, by=PROVIDER)
            sociallogin.save(request, connect=True)
            _keep_grant(sociallogin)
    if not roles:
        raise Refused("None of your groups has a role here. Ask whoever runs this site.")


def _update(sociallogin: Any, roles: list[str], email: str) -> None:
    user = sociallogin.user
    if roles and (earlier := Identity.objects.filter(user_id=user.pk).first()):
        # A password reset at the provider withdraws the earlier grant. Replacing it unasked would hide that.
        identities.confirm(earlier, unless_asked_within=timedelta(0))
    with transaction.atomic():
        _keep_grant(sociallogin)
        accounts.set_roles(user, roles, by=PROVIDER)
        if not roles:
            identities.withdraw(user)
    accounts.set_email(user, email, by=PROVIDER)


def _keep_grant(sociallogin: Any) -> None:
    id_token, now = sociallogin.account.extra_data["id_token"], clock.now()
    who = {"issuer": id_token["iss"], "subject": str(id_token["sub"])}
    fresh = {"grant": Grant.of(sociallogin).encrypted(), "confirmed_at": now, "asked_at": now}
    Identity.objects.update_or_create(user_id=sociallogin.user.pk, defaults=who | fresh)
