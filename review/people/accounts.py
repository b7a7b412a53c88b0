"""Changes to accounts. Each commits with its event, and the chain's lock makes them happen one at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet

from review.people import closing, passwords
from workflow.engine.changing import installation_chain
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.roles import ADMIN, ROLES, group_prefix, roles_among

ADDED = "account.added"
ROLES_CHANGED = "account.roles_changed"
EMAIL_SET = "account.email_set"


def everyone() -> QuerySet[Any]:
    model = get_user_model()
    return model._default_manager.order_by(model.USERNAME_FIELD)


def holding(role: str) -> QuerySet[Any]:
    members = everyone().filter(groups__name=group_prefix() + role)
    return members.filter(is_active=True) if closing.can_be_closed() else members


def named(name: str) -> Any:
    # Sign-in ignores case, so two names that differ only in it would be one.
    return everyone().filter(**{f"{get_user_model().USERNAME_FIELD}__iexact": name}).first()


def email_of(user: Any) -> str:
    return str(getattr(user, user.get_email_field_name(), "") or "")


def role_names(typed: Iterable[str]) -> list[str]:
    names = (name.lower() if name.lower() in ROLES else name for name in map(str.strip, typed))
    return list(dict.fromkeys(names))


def add_account(name: str, password: str | None, roles: Iterable[str], *, email: str = "", by: Actor) -> Any:
    """With no password, it is for single sign-on."""
    model = get_user_model()
    roles = role_names(roles)
    user = model(**{model.get_email_field_name(): email, model.USERNAME_FIELD: name})
    with _refusing(f"{name} was not added."):
        if password is not None:
            validate_password(password, user)
        user.set_password(password)
        with installation_chain() as chain:
            if named(name):
                raise Refused(f"There is already an account named {name}.")
            user.full_clean()
            user.save()
            user.groups.add(*_groups(roles))
            chain.append(ADDED, by, {"account": Actor.of(user).id, "roles": roles})
    return user


def set_roles(user: Any, roles: Iterable[str], *, by: Actor) -> None:
    _update_roles(user, lambda held: set(role_names(roles)), by)


def change_roles(user: Any, *, give: Iterable[str], take: Iterable[str], by: Actor) -> None:
    """Every other role stays as it is now."""
    _update_roles(user, lambda held: held.union(role_names(give)).difference(take), by)


def adopt_group(name: str, *, by: Actor) -> list[Any]:
    """Give the role of this name to those who are in a host site's own group of this name now. Returns them."""
    if not Group.objects.filter(name=name).exists():
        raise Refused(f"There is no group named {name}.")
    with transaction.atomic():
        members = list(everyone().filter(groups__name=name))
        for user in members:
            change_roles(user, give=[name], take=[], by=by)
    return members


def _update_roles(user: Any, update: Callable[[set[str]], set[str]], by: Actor) -> None:
    with _refusing("The roles were not changed."), installation_chain() as chain:
        held = set(roles_among(user.groups.all()))
        wanted = update(held)
        if wanted == held:
            return
        with _keeping_an_admin(by):
            user.groups.remove(*_groups(held - wanted))
            user.groups.add(*_groups(wanted - held))
        change = {"added": sorted(wanted - held), "removed": sorted(held - wanted), "roles": sorted(wanted)}
        chain.append(ROLES_CHANGED, by, {"account": Actor.of(user).id, **change})


def set_active(user: Any, active: bool, *, by: Actor) -> None:
    """An account is closed and never deleted, since its decisions name it."""
    with installation_chain() as chain, _keeping_an_admin(by):
        if everyone().filter(pk=user.pk).exclude(is_active=active).update(is_active=active):
            closing.record(chain, user, active=active, by=by)
            closing.delete_sessions(user)


def set_password(user: Any, password: str, *, by: Actor) -> None:
    if not user.has_usable_password():
        raise Refused(f"{user.get_username()} uses single sign-on, and has no password here.")
    with _refusing("The password was not changed."):
        validate_password(password, user)
    user.set_password(password)
    with transaction.atomic():
        passwords.record(user, by=by)
        user.save(update_fields=["password"])


def set_email(user: Any, email: str, *, by: Actor) -> None:
    if email == email_of(user):
        return
    field = user._meta.get_field(user.get_email_field_name())
    with _refusing("The address was not changed."), installation_chain() as chain:
        setattr(user, field.name, field.clean(email, user))
        user.save(update_fields=[field.name])
        chain.append(EMAIL_SET, by, {"account": Actor.of(user).id})


def _groups(roles: Iterable[str]) -> list[Group]:
    names = [role and group_prefix() + role for role in roles]
    for name in names:
        Group(name=name).clean_fields()
    return [Group.objects.get_or_create(name=name)[0] for name in names]


@contextmanager
def _refusing(outcome: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refused(f"{outcome} {' '.join(error.messages)}") from error


@contextmanager
def _keeping_an_admin(by: Actor) -> Iterator[None]:
    """The command line and the identity provider may remove the last admin, as either can make another."""
    yield
    if by.is_person and not holding(ADMIN).exists():
        raise Refused("That would leave no admin. Give someone else the role first.")
