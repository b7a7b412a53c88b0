"""The standalone site's django-allauth adapter: no sign-up, and no password for a single sign-on account."""

import time
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.urls import reverse

from workflow.web.permissions import sign_in_records

_HIDDEN_MESSAGES = {"account/messages/logged_in.txt"}
_RECENT_SIGN_IN_SECONDS = 300


class AccountAdapter(DefaultAccountAdapter):  # type: ignore[misc]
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
