"""Accounts that an OpenID provider vouches for. At each sign-in, their groups there become their roles here."""

from collections.abc import Mapping
from typing import Any

from allauth.account.adapter import get_adapter
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from django.db import transaction
from django.http import HttpRequest
from django.shortcuts import render

from review.people import accounts
from workflow.errors import Refused
from workflow.rules.actors import Actor

PROVIDER = Actor("sso")


class GroupsAsRoles(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        try:
            _admit(request, sociallogin)
        except Refused as refusal:
            page = render(request, "socialaccount/authentication_error.html", {"refusal": refusal}, status=403)
            raise ImmediateHttpResponse(page) from None


def _roles_from(claims: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    groups = claims.get(settings["groups_claim"])
    held = groups if isinstance(groups, list) else [groups]
    return [role for group, role in settings["roles"] if group in held]


def _admit(request: HttpRequest, sociallogin: Any) -> None:
    """An account is found by the provider's own id, never by a name or an address that someone could choose there."""
    if sociallogin.state.get("process", "login") != "login":
        raise Refused("Single sign-on makes an account of its own. It cannot be joined to another.")
    told = sociallogin.account.extra_data
    claims = {**told.get("id_token", {}), **told.get("userinfo", {})}
    roles = _roles_from(claims, sociallogin.provider.app.settings)
    email = str(claims.get("email") or "")
    if sociallogin.is_existing:
        accounts.set_roles(sociallogin.user, roles, by=PROVIDER)
        accounts.set_email(sociallogin.user, email, by=PROVIDER)
    elif roles:
        name = get_adapter().generate_unique_username([claims.get("preferred_username"), email, "user"])
        with transaction.atomic():
            sociallogin.user = accounts.add_account(name, None, roles, email=email, by=PROVIDER)
            sociallogin.save(request, connect=True)
    if not roles:
        raise Refused("None of your groups has a role here. Ask whoever runs this site.")
