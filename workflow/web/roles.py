"""Who may open what. Roles are Django groups: none implies another, and a superuser has only those given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import PermissionDenied
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import add_never_cache_headers

from workflow.web.signing_in import is_signed_in, to_sign_in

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
