"""The standalone site's django-allauth adapters: no sign-up, and single sign-on with roles from groups."""

import time
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.providers.oauth2.client import OAuth2Error
from allauth.socialaccount.providers.openid_connect.provider import OpenIDConnectProvider
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.shortcuts import render
from django.urls import reverse

from review.accounts import sso
from review.accounts.sso import Claims
from workflow.errors import Refused
from workflow.web.permissions import sign_in_records

_HIDDEN_MESSAGES = {"account/messages/logged_in.txt"}
_RECENT_SIGN_IN_SECONDS = 300


class AccountAdapter(DefaultAccountAdapter):  # type: ignore[misc]
    # The longest of allauth's windows for failed sign-ins. A try that is refused does not extend it.
    error_messages = DefaultAccountAdapter.error_messages | {
        "too_many_login_attempts": "Too many failed login attempts. Wait 5 minutes, then try again."
    }

    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def clean_password(self, password: str, user: Any = None) -> Any:
        # A local password would still work after the provider has closed the account.
        if user is not None and user.pk and not user.has_usable_password():
            raise ValidationError("This account uses single sign-on, and has no password here.")
        return super().clean_password(password, user)

    def is_reauthentication_required(self, *, app: str) -> bool:
        """A single sign-on user has no password to confirm, so a recent sign-in counts instead."""
        is_recent = any(time.time() - record["at"] < _RECENT_SIGN_IN_SECONDS for record in self._single_sign_ons())
        return not is_recent and bool(super().is_reauthentication_required(app=app))

    def get_reauthentication_methods(self, user: Any) -> list[dict[str, str]]:
        methods: list[dict[str, str]] = super().get_reauthentication_methods(user)
        for record in self._single_sign_ons()[:1]:
            url = reverse("openid_connect_login", args=[record["provider"]])
            methods.append({"id": "sso", "description": "Sign in again", "url": url})
        return methods

    def _single_sign_ons(self) -> list[dict[str, Any]]:
        return [record for record in sign_in_records(self.request) if record["method"] == "socialaccount"]

    def add_message(
        self, request: HttpRequest, level: int, message_template: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if message_template not in _HIDDEN_MESSAGES:
            super().add_message(request, level, message_template, *args, **kwargs)


class Provider(OpenIDConnectProvider):  # type: ignore[misc]
    def extract_uid(self, data: dict[str, Claims]) -> str:
        id_token = data.get("id_token", {})
        if "sub" not in id_token or data["userinfo"].get("sub") != id_token["sub"]:
            raise OAuth2Error("The ID token is missing, or is about another person than the user info.")
        return sso.account_key(id_token["iss"], str(id_token["sub"]))

    def get_default_scope(self) -> list[str]:
        # Most providers give a refresh token only for this scope, and some refuse a scope that they do not list.
        listed = self.get_oauth2_adapter(self.request).openid_config.get("scopes_supported", ())
        return [*super().get_default_scope(), *(["offline_access"] if "offline_access" in listed else [])]


class GroupsAsRoles(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def get_provider(self, request: HttpRequest, provider: str, client_id: str | None = None) -> Provider:
        return Provider(request, app=self.get_app(request, provider, client_id))

    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        try:
            sso.sign_in(request, sociallogin)
        except Refused as refusal:
            page = render(request, "socialaccount/authentication_error.html", {"refusal": refusal}, status=403)
            raise ImmediateHttpResponse(page) from None
