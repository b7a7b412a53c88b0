"""How the standalone site uses django-allauth.

Who may read content, and the record of what auditors have read.

Who may open what. Roles are Django groups: none implies another, and a superuser has only those given.

Sends a visitor to sign in and back to the page they were on, and says afterwards how they did.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

from allauth.account.adapter import DefaultAccountAdapter
from django.conf import settings
from django.contrib.auth import logout
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Subquery
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor
from workflow.models import Event, Installation
from workflow.store import clock
from workflow.store.transaction import installation_chain

_WORDS = {
    "password": "a password",
    "sso": "single sign-on",
    "totp": "an authenticator app",
    "webauthn": "a passkey",
    "recovery_codes": "a recovery code",
    "token": "an API token",
    "session": "the site's own sign-in",
}

session_checks: list[Callable[[HttpRequest], bool]] = []  # apps add these; a session that fails one is ended


def is_signed_in(request: HttpRequest) -> bool:
    if request.user.is_authenticated and not all(check(request) for check in session_checks):
        logout(request)
    return request.user.is_authenticated


def to_sign_in(request: HttpRequest) -> HttpResponse:
    htmx = HtmxDetails(request)
    if not htmx:
        return redirect_to_login(request.get_full_path())
    # htmx would follow a plain redirect and put the sign-in page inside the part it was refreshing.
    return HttpResponseClientRedirect(redirect_to_login(htmx.current_url_abs_path or request.get_full_path()).url)


def sign_in_records(request: HttpRequest) -> list[dict[str, Any]]:
    """What allauth has noted in the session of each step of signing in."""
    return list(request.session.get("account_authentication_methods", []))


def signed_in_by(request: HttpRequest) -> str:
    """Such as "password+totp"; "session" on a site that signs in otherwise."""
    return "+".join(dict.fromkeys(map(_method, sign_in_records(request)))) or "session"


def _method(record: dict[str, Any]) -> str:
    if record["method"] == "mfa":
        return str(record.get("type", "mfa"))
    return "sso" if record["method"] == "socialaccount" else str(record["method"])


def in_words(signed_in: str) -> str:
    return " and ".join(_WORDS.get(method, method) for method in signed_in.split("+"))


_GREETINGS = {"account/messages/logged_in.txt"}
_FRESH_SECONDS = 300


class ClosedSignUp(DefaultAccountAdapter):  # type: ignore[misc]
    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def clean_password(self, password: str, user: Any = None) -> Any:
        # A password here would outlast the person's account at the provider.
        if user is not None and user.pk and not user.has_usable_password():
            raise ValidationError("This account uses single sign-on, and has no password here.")
        return super().clean_password(password, user)

    def is_reauthentication_required(self, *, app: str) -> bool:
        """Someone from single sign-on has no password to confirm, so a fresh sign-in does instead."""
        fresh = any(time.time() - record["at"] < _FRESH_SECONDS for record in self._single_sign_ons())
        return not fresh and bool(super().is_reauthentication_required(app=app))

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
        if message_template not in _GREETINGS:
            super().add_message(request, level, message_template, *args, **kwargs)


OPERATOR = "operator"
REVIEWER = "reviewer"
AUDITOR = "auditor"
ADMIN = "admin"
METADATA_AUDITOR = "metadata_auditor"  # an auditor without the permission to read content
ROLES = (OPERATOR, REVIEWER, AUDITOR, ADMIN, METADATA_AUDITOR)
THREAD_READERS = (OPERATOR, AUDITOR, ADMIN)  # content included
AUDITORS = (AUDITOR, METADATA_AUDITOR)

View = TypeVar("View", bound=Callable[..., HttpResponseBase])


@dataclass(frozen=True)
class Access:
    """What a view declares. `also` admits roles that are known only at run time, such as those that gates name."""

    roles: frozenset[str] = frozenset()
    also: Callable[[frozenset[str]], bool] | None = None
    public: bool = False

    def admits(self, held: frozenset[str]) -> bool:
        return self.public or bool(held & self.roles) or bool(held and self.also and self.also(held))


def group_prefix() -> str:
    """A role's group is named with this in front, so that a host site's own group `admin` gives no role."""
    return str(getattr(settings, "VIDIMA_GROUP_PREFIX", "vidima:"))


def roles_among(groups: Iterable[Any]) -> frozenset[str]:
    prefix = group_prefix()
    return frozenset(group.name.removeprefix(prefix) for group in groups if group.name.startswith(prefix))


def roles_of(user: AbstractBaseUser | AnonymousUser) -> frozenset[str]:
    """The roles held now, by the database rather than by the object. A closed account holds none."""
    if not user.is_authenticated:
        return frozenset()
    current: Any = user._meta.model._default_manager.filter(pk=user.pk).first()
    if current is None or not current.is_active:
        return frozenset()
    return roles_among(current.groups.all())


def roles_in(request: HttpRequest) -> frozenset[str]:
    """The visitor's roles, read once for each request."""
    if "vidima_roles" not in vars(request):
        vars(request)["vidima_roles"] = roles_of(getattr(request, "user", AnonymousUser()))
    return cast(frozenset[str], vars(request)["vidima_roles"])


def has_role(request: HttpRequest, *any_of: str) -> bool:
    return not roles_in(request).isdisjoint(any_of)


def person_in(request: HttpRequest) -> AbstractBaseUser:
    """The signed-in user, inside a view that `requires` a role."""
    return cast(AbstractBaseUser, request.user)


def access_of(view: Callable[..., object]) -> Access | None:
    return getattr(view, "vidima_access", None)


def requires(
    *roles: str, also: Callable[[frozenset[str]], bool] | None = None, otherwise: Callable[..., Any] | None = None
) -> Callable[[View], View]:
    """Open a view to anyone with one of `roles`. Other signed-in people get 403, or the view `otherwise`."""
    access = Access(frozenset(roles), also)

    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            response: HttpResponseBase
            if not is_signed_in(request):
                response = to_sign_in(request)
            elif access.admits(roles_in(request)):
                response = view(request, *args, **kwargs)
            elif otherwise:
                response = otherwise(request)
            else:
                raise PermissionDenied(f"This page needs the role {' or '.join(roles)}.")
            # Back must never bring up a form that was already answered, nor content after signing out.
            add_never_cache_headers(response)
            return response

        vars(checked)["vidima_access"] = access
        # Actions make their own transactions. One around the whole request would hold a thread's lock while it renders.
        return cast(View, non_atomic_requests(checked))

    return decorate


def public(view: View) -> View:
    """Declare that a view is meant to need no sign-in."""
    vars(view)["vidima_access"] = Access(public=True)
    return view


CONTENT_READ = "content.read"

# A page that polls, or is reloaded, is one reading.
_SAME_READING = timedelta(minutes=10)
_EVENTS_SEARCHED = 200


def may_read_content(request: HttpRequest) -> bool:
    return has_role(request, *THREAD_READERS)


def open_content(request: HttpRequest, page: str, **where: Any) -> bool:
    """Whether the page may show content. If so, and the visitor is an auditor, the reading is on the record first."""
    if not may_read_content(request):
        return False
    if has_role(request, AUDITOR):
        _record_reading(Actor.of(request.user), {"page": page, **where})
    return True


def _record_reading(reader: Actor, data: dict[str, Any]) -> None:
    newest = Subquery(Installation.objects.values("seq")[:1])
    recent = Event.objects.filter(chain=INSTALLATION, seq__gt=newest - _EVENTS_SEARCHED)
    theirs = recent.filter(kind=CONTENT_READ, actor=reader.id, at__gt=clock.now() - _SAME_READING)
    if data not in theirs.values_list("data", flat=True):
        # On the installation's chain: reading a thread must not change it.
        with installation_chain() as chain:
            chain.append(CONTENT_READ, reader, data)
