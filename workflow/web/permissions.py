"""Who may open which page: roles, the sign-in check, and the access log of the content that auditors read.

Roles are Django groups. No role implies another, and a superuser has only the roles they were given.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

from django.conf import settings
from django.contrib.auth import logout
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db.models import Subquery
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.cache import add_never_cache_headers
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor
from workflow.models import Event, Installation
from workflow.store import clock
from workflow.store.transaction import installation_chain

_SIGN_IN_METHODS = {
    "password": "a password",
    "sso": "single sign-on",
    "totp": "an authenticator app",
    "webauthn": "a passkey",
    "recovery_codes": "a recovery code",
    "token": "an API token",
    "session": "the site's own sign-in",
}

session_checks: list[Callable[[HttpRequest], bool]] = []  # apps add these; a session that fails one is ended

OPERATOR = "operator"
REVIEWER = "reviewer"
AUDITOR = "auditor"
ADMIN = "admin"
METADATA_AUDITOR = "metadata_auditor"  # an auditor without the permission to read content
ROLES = (OPERATOR, REVIEWER, AUDITOR, ADMIN, METADATA_AUDITOR)
THREAD_READERS = (OPERATOR, AUDITOR, ADMIN)  # content included
AUDITORS = (AUDITOR, METADATA_AUDITOR)

View = TypeVar("View", bound=Callable[..., HttpResponseBase])

CONTENT_READ = "content.read"

# Polls and reloads of one page within this time are logged once.
_SAME_ACCESS_WITHIN = timedelta(minutes=10)
_EVENTS_SEARCHED = 200


@dataclass(frozen=True)
class Access:
    """Who may open a view. `also` admits roles that are known only at run time, such as those that gates name."""

    roles: frozenset[str] = frozenset()
    also: Callable[[frozenset[str]], bool] | None = None
    public: bool = False

    def admits(self, held: frozenset[str]) -> bool:
        return self.public or bool(held & self.roles) or bool(held and self.also and self.also(held))


def requires(
    *roles: str, also: Callable[[frozenset[str]], bool] | None = None, otherwise: Callable[..., Any] | None = None
) -> Callable[[View], View]:
    """Open a view to anyone with one of `roles`. Other signed-in people get 403, or the view `otherwise`."""
    access = Access(frozenset(roles), also)

    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            response: HttpResponseBase
            if not _is_signed_in(request):
                response = to_sign_in(request)
            elif access.admits(roles_in(request)):
                response = view(request, *args, **kwargs)
            elif otherwise:
                response = otherwise(request)
            else:
                raise PermissionDenied(f"This page needs the role {' or '.join(roles)}.")
            # The Back button must not show a form that was already sent, or content after signing out.
            add_never_cache_headers(response)
            return response

        vars(checked)["vidima_access"] = access
        # Actions open their own transactions. One around the request would hold a thread's lock during rendering.
        return cast(View, non_atomic_requests(checked))

    return decorate


def public(view: View) -> View:
    """Mark a view as needing no sign-in."""
    vars(view)["vidima_access"] = Access(public=True)
    return view


def access_of(view: Callable[..., object]) -> Access | None:
    return getattr(view, "vidima_access", None)


def has_role(request: HttpRequest, *any_of: str) -> bool:
    return not roles_in(request).isdisjoint(any_of)


def roles_in(request: HttpRequest) -> frozenset[str]:
    """The user's roles, read once per request."""
    if "vidima_roles" not in vars(request):
        vars(request)["vidima_roles"] = roles_of(getattr(request, "user", AnonymousUser()))
    return cast(frozenset[str], vars(request)["vidima_roles"])


def roles_of(user: AbstractBaseUser | AnonymousUser) -> frozenset[str]:
    """The user's current roles, read from the database. A closed account has none."""
    if not user.is_authenticated:
        return frozenset()
    current: Any = user._meta.model._default_manager.filter(pk=user.pk).first()
    if current is None or not current.is_active:
        return frozenset()
    return roles_among(current.groups.all())


def roles_among(groups: Iterable[Any]) -> frozenset[str]:
    prefix = group_prefix()
    return frozenset(group.name.removeprefix(prefix) for group in groups if group.name.startswith(prefix))


def group_prefix() -> str:
    """The prefix of role groups, so that a host site's own group `admin` gives no role."""
    return str(getattr(settings, "VIDIMA_GROUP_PREFIX", "vidima:"))


def person_in(request: HttpRequest) -> AbstractBaseUser:
    """The signed-in user, inside a view that `requires` a role."""
    return cast(AbstractBaseUser, request.user)


def may_read_content(request: HttpRequest) -> bool:
    return has_role(request, *THREAD_READERS)


def open_content(request: HttpRequest, page: str, **where: Any) -> bool:
    """Whether the page may show content. An auditor's access is written to the access log first."""
    if not may_read_content(request):
        return False
    if has_role(request, AUDITOR):
        _log_access(Actor.of(request.user), {"page": page, **where})
    return True


def _log_access(reader: Actor, data: dict[str, Any]) -> None:
    newest = Subquery(Installation.objects.values("seq")[:1])
    recent = Event.objects.filter(chain=INSTALLATION, seq__gt=newest - _EVENTS_SEARCHED)
    theirs = recent.filter(kind=CONTENT_READ, actor=reader.id, at__gt=clock.now() - _SAME_ACCESS_WITHIN)
    if data not in theirs.values_list("data", flat=True):
        # On the installation's chain: reading a thread must not change it.
        with installation_chain() as chain:
            chain.append(CONTENT_READ, reader, data)


def _is_signed_in(request: HttpRequest) -> bool:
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
    """allauth's record, in the session, of each step of the sign-in."""
    return list(request.session.get("account_authentication_methods", []))


def signed_in_by(request: HttpRequest) -> str:
    """Such as "password+totp", or "session" on a host site with its own sign-in."""
    return "+".join(dict.fromkeys(map(_method, sign_in_records(request)))) or "session"


def _method(record: dict[str, Any]) -> str:
    if record["method"] == "mfa":
        return str(record.get("type", "mfa"))
    return "sso" if record["method"] == "socialaccount" else str(record["method"])


def describe_sign_in(signed_in: str) -> str:
    return " and ".join(_SIGN_IN_METHODS.get(method, method) for method in signed_in.split("+"))
