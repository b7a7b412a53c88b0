"""How the standalone site uses django-allauth."""

from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from django.core.exceptions import ValidationError
from django.http import HttpRequest

_GREETINGS = {"account/messages/logged_in.txt"}


class ClosedSignUp(DefaultAccountAdapter):  # type: ignore[misc]
    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def clean_password(self, password: str, user: Any = None) -> Any:
        # A password here would outlast the person's account at the provider.
        if user is not None and user.pk and not user.has_usable_password():
            raise ValidationError("This account uses single sign-on, and has no password here.")
        return super().clean_password(password, user)

    def add_message(
        self, request: HttpRequest, level: int, message_template: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if message_template not in _GREETINGS:
            super().add_message(request, level, message_template, *args, **kwargs)
