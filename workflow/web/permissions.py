"""Who may open which page: roles, the sign-in check, and the access log of the content that people read.

Roles are Django groups. No role implies another, and a superuser has only the roles they were given. A view runs in the
scope of the teams in which its user has one of its roles, so it needs no check of its own for teams.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast
from uuid import UUID

from django.conf import settings
from django.contrib.auth import logout
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError
from django.db.models import Subquery
from django.db.transaction import non_atomic_requests
from django.http import FileResponse, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.cache import add_never_cache_headers
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from workflow.errors import is_disk_full
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor
from workflow.models import Event, Installation, Thread
from workflow.runtime.registry import flows
from workflow.store import clock
from workflow.store.queries import flow_teams
from workflow.store.transaction import installation_chain
from workflow.teams import NO_TEAM, Scope, current_scope, scoped, unscoped, with_team
from workflow.web.grants import Grants
from workflow.web.submissions import once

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

logger = logging.getLogger("vidima.web")


@dataclass(frozen=True)
class Access:
    """Who may open a view. `also` admits roles that are known only at run time, such as those that gates name."""

    roles: frozenset[str] = frozenset()
    also: Callable[[frozenset[str]], bool] | None = None
    public: bool = False
    site_wide: bool = False  # it concerns all teams, so a role within one team does not open it

    def admits(self, held: frozenset[str]) -> bool:
        return self.public or bool(held & self.roles) or bool(held and self.also and self.also(held))

    def teams(self, grants: Grants, arguments: Mapping[str, Any] | None = None) -> list[str]:
        """Those in which the account may open the view. `arguments` are those of its URL."""
        teams = grants.teams_where(self.admits)
        if self.site_wide:
            return [team for team in teams if team == NO_TEAM]
        return grants.narrowed(teams, arguments) if arguments else teams


def requires(
    *roles: str,
    also: Callable[[frozenset[str]], bool] | None = None,
    otherwise: Callable[..., Any] | None = None,
    site_wide: bool = False,
) -> Callable[[View], View]:
    """Open a view to anyone with one of `roles`. Other signed-in people get 403, or the view `otherwise`."""
    access = Access(frozenset(roles), also, site_wide=site_wide)

    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            response: HttpResponseBase
            if not _is_signed_in(request):
                response = to_sign_in(request)
            elif teams := access.teams(grants_in(request), kwargs):
                with acting_in(request, teams), scoped(None if site_wide else current_scope()):
                    response = streamed_in_scope(once(request, lambda: view(request, *args, **kwargs)))
            elif otherwise:
                response = otherwise(request)
            else:
                outside = ", and not only within a team" if site_wide and has_role_anywhere(request, *roles) else ""
                raise PermissionDenied(f"This page needs the role {' or '.join(roles)}{outside}.")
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


@contextmanager
def acting_in(request: HttpRequest, teams: list[str]) -> Iterator[None]:
    """Queries find only what these teams own, and `has_role` asks about these teams."""
    before = vars(request).get("vidima_teams")
    try:
        with scoped(act_in(request, teams)):
            yield
    finally:
        vars(request)["vidima_teams"] = before


def act_in(request: HttpRequest, teams: list[str]) -> Scope | None:
    """Returns the scope, which the caller must enter."""
    vars(request)["vidima_teams"] = teams
    return grants_in(request).scope_of(teams)


@contextmanager
def acting_as(request: HttpRequest, *any_of: str) -> Iterator[None]:
    """For a part of a page that needs other roles than the page: the scope of the teams where the user has one."""
    with acting_in(request, Access(frozenset(any_of)).teams(grants_in(request))):
        yield


def streamed_in_scope(response: HttpResponseBase) -> HttpResponseBase:
    """A streamed response makes its queries after its view has returned."""

    def parts(remaining: Iterator[bytes], scope: Scope) -> Iterator[bytes]:
        while True:
            with scoped(scope):
                part = next(remaining, None)
            if part is None:
                return
            yield part

    is_lazy = isinstance(response, StreamingHttpResponse) and not isinstance(response, FileResponse)
    streamed: Any = response
    if is_lazy and not streamed.is_async and (scope := current_scope()):
        streamed.streaming_content = parts(streamed.streaming_content, scope)
    return response


def _roles_by_team(request: HttpRequest) -> list[frozenset[str]]:
    grants, teams = grants_in(request), vars(request).get("vidima_teams")
    return [grants.roles_within(team) for team in (grants.teams_where(bool) if teams is None else teams)]


def has_role(request: HttpRequest, *any_of: str) -> bool:
    """Whether the user has one of the roles in each team whose things this page may show."""
    by_team = _roles_by_team(request)
    return bool(by_team) and all(roles.intersection(any_of) for roles in by_team)


def has_role_anywhere(request: HttpRequest, *any_of: str) -> bool:
    """For a link to another page, which has a scope of its own."""
    return bool(Access(frozenset(any_of)).teams(grants_in(request)))


def roles_in(request: HttpRequest) -> frozenset[str]:
    """The roles that the user has in every team whose things this page may show."""
    return frozenset.intersection(*_roles_by_team(request) or [frozenset[str]()])


def grants_in(request: HttpRequest) -> Grants:
    """Read once per request."""
    if "vidima_grants" not in vars(request):
        held = grants_of(getattr(request, "user", AnonymousUser()))
        vars(request)["vidima_grants"] = Grants(held, flow_teams() if held else {})
    return cast(Grants, vars(request)["vidima_grants"])


def grants_of(user: AbstractBaseUser | AnonymousUser) -> frozenset[str]:
    """The user's current roles with their teams, read from the database. A closed account has none."""
    if not user.is_authenticated:
        return frozenset()
    current: Any = user._meta.model._default_manager.filter(pk=user.pk).first()
    if current is None or not current.is_active:
        return frozenset()
    return roles_among(current.groups.all())


def roles_of(user: AbstractBaseUser | AnonymousUser, flow: str = "") -> frozenset[str]:
    """The user's current roles in the team of `flow`, or else outside any team."""
    return Grants(grants_of(user), flow_teams() if flow else {}).roles_for(flow)


@unscoped()
def may_read_thread(user: AbstractBaseUser | AnonymousUser, thread_id: UUID) -> bool:
    """For a response that stays open, while roles and teams may change."""
    flow = Thread.objects.filter(id=thread_id).values_list("flow", flat=True).first()
    return flow is not None and not roles_of(user, flow).isdisjoint(THREAD_READERS)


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
    """Whether the page may show content. If so, the reading is recorded."""
    if readable := may_read_content(request):
        record_reading(request, page, **where)
    return readable


def record_reading(request: HttpRequest, page: str, **where: Any) -> None:
    """Write to the access log. Call it before showing content, whatever role lets the user see it."""
    try:
        _log_access(Actor.of(request.user), with_team_of_threads({"page": page, **where}))
    except DatabaseError as error:
        # Those who run the site need its pages most when the disk is full. Auditors can wait.
        if not is_disk_full(error) or any(AUDITOR in roles for roles in _roles_by_team(request)):
            raise
        logger.warning("The disk is full, so the access log lacks that user %s read %s.", request.user.pk, page)


def with_team_of_threads(data: dict[str, Any]) -> dict[str, Any]:
    """As `with_team`. A reader of several teams may also have been shown the threads of just one."""
    if "team" in (data := with_team(data)) or not (data.get("threads") and any(flow.team for flow in flows())):
        return data
    names, team_of = Thread.objects.filter(id__in=data["threads"]).values_list("flow", flat=True), flow_teams()
    teams = {team_of[name] for name in names.distinct()}
    return {**data, "team": teams.pop()} if len(teams) == 1 else data


@unscoped()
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
