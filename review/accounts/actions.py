"""Changes to accounts: roles, passwords, closing, passkeys and authenticator apps.

Each change commits with its event on the installation chain, whose lock serialises them. Signal receivers record the
changes that django-allauth or a host site makes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.contrib.auth import SESSION_KEY, get_user_model
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.hashers import get_hasher, is_password_usable
from django.contrib.auth.models import Group
from django.contrib.auth.password_validation import validate_password
from django.contrib.auth.signals import user_logged_in
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.signals import post_save, pre_save
from django.http import HttpRequest
from django.utils import timezone
from fido2 import cbor
from fido2.utils import websafe_encode

from review.models import Closure
from workflow.errors import Refused
from workflow.machine.chain import INSTALLATION, ChainWriter
from workflow.machine.enums import Actor
from workflow.models import Event
from workflow.signing.canonical import sha256, timestamp
from workflow.signing.passkeys import ENROLLED, REMOVED, key_digest
from workflow.store.queries import flow_teams
from workflow.store.transaction import installation_chain
from workflow.teams import EVERY_TEAM, NAME_RULE, NO_TEAM, grant, is_grant, role_and_team, unscoped
from workflow.web.permissions import ADMIN, ROLES, grants_of, group_prefix, roles_among, session_checks

CLOSED, REOPENED = "account.closed", "account.reopened"
SIGNED_OUT = "account.signed_out"
SITE = Actor("site")
_STAMP = "vidima_closure"

WEBAUTHN, TOTP = "webauthn", "totp"
TOTP_ADDED, TOTP_REMOVED = "account.totp_added", "account.totp_removed"

PASSWORD_SET = "account.password_set"

ADDED = "account.added"
ROLES_CHANGED = "account.roles_changed"
EMAIL_SET = "account.email_set"


def everyone() -> QuerySet[Any]:
    model = get_user_model()
    return model._default_manager.order_by(model.USERNAME_FIELD)


def holding(role: str, flow: str = "") -> QuerySet[Any]:
    """The open accounts that have the role in the team of `flow`, or else outside any team."""
    team = flow_teams().get(flow, NO_TEAM) if flow else NO_TEAM
    return _holding_any([grant(role, team), grant(role, EVERY_TEAM)])


def colleagues_of(user: Any) -> QuerySet[Any]:
    """The other open accounts that have one of this account's roles, in the same team or in every team."""
    teams = {NO_TEAM, *flow_teams().values()}
    shared = (
        grant(role, each)
        for role, team in map(role_and_team, grants_of(user))
        for each in (EVERY_TEAM, *(teams if team == EVERY_TEAM else [team]))
    )
    return _holding_any(shared).exclude(pk=user.pk)


def _holding_any(grants: Iterable[str]) -> QuerySet[Any]:
    names = [group_prefix() + name for name in grants]
    members = everyone().filter(pk__in=everyone().filter(groups__name__in=names).values("pk"))
    return members.filter(is_active=True) if _can_be_closed() else members


def named(name: str) -> Any:
    # Sign-in ignores case, so names that differ only in case are the same.
    return everyone().filter(**{f"{get_user_model().USERNAME_FIELD}__iexact": name}).first()


def email_of(user: Any) -> str:
    return str(getattr(user, user.get_email_field_name(), "") or "")


def role_names(typed: Iterable[str]) -> list[str]:
    """Each is a role, or a role within a team, as `operator@finance`."""
    return list(dict.fromkeys(_role_name(name.strip()) for name in typed))


def _role_name(typed: str) -> str:
    role, team = role_and_team(typed)
    if not is_grant(typed):
        raise Refused(f"{typed} is not a role within a team, such as operator@finance. {NAME_RULE}")
    return grant(role.lower() if role.lower() in ROLES else role, team.lower())


def add_account(name: str, password: str | None, roles: Iterable[str], *, email: str = "", by: Actor) -> Any:
    """An account with no password is for single sign-on."""
    model = get_user_model()
    roles = role_names(roles)
    user = model(**{model.get_email_field_name(): email, model.USERNAME_FIELD: name})
    with _as_refusal(f"{name} was not added."):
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
    """Other roles are left unchanged."""
    _update_roles(user, lambda held: held.union(role_names(give)).difference(take), by)


def adopt_group(name: str, *, by: Actor) -> list[Any]:
    """Give the role `name` to the current members of the host site's group `name`, and return them."""
    if not Group.objects.filter(name=name).exists():
        raise Refused(f"There is no group named {name}.")
    with transaction.atomic():
        members = list(everyone().filter(groups__name=name))
        for user in members:
            change_roles(user, give=[name], take=[], by=by)
    return members


def _update_roles(user: Any, update: Callable[[set[str]], set[str]], by: Actor) -> None:
    with _as_refusal("The roles were not changed."), installation_chain() as chain:
        held = set(roles_among(user.groups.all()))
        wanted = update(held)
        if wanted == held:
            return
        with _require_an_admin_after(by):
            user.groups.remove(*_groups(held - wanted))
            user.groups.add(*_groups(wanted - held))
        change = {"added": sorted(wanted - held), "removed": sorted(held - wanted), "roles": sorted(wanted)}
        chain.append(ROLES_CHANGED, by, {"account": Actor.of(user).id, **change})


def set_email(user: Any, email: str, *, by: Actor) -> None:
    if email == email_of(user):
        return
    field = user._meta.get_field(user.get_email_field_name())
    with _as_refusal("The address was not changed."), installation_chain() as chain:
        setattr(user, field.name, field.clean(email, user))
        user.save(update_fields=[field.name])
        chain.append(EMAIL_SET, by, {"account": Actor.of(user).id})


def _groups(roles: Iterable[str]) -> list[Group]:
    names = [role and group_prefix() + role for role in roles]
    for name in names:
        Group(name=name).clean_fields()
    return [Group.objects.get_or_create(name=name)[0] for name in names]


@contextmanager
def _as_refusal(outcome: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refused(f"{outcome} {' '.join(error.messages)}") from error


@contextmanager
def _require_an_admin_after(by: Actor) -> Iterator[None]:
    """The command line and the identity provider may remove the last admin, as either can make another."""
    yield
    if by.is_person and not holding(ADMIN).exists():
        raise Refused("That would leave no admin. Give someone else the role first.")


def set_password(user: Any, password: str, *, by: Actor) -> None:
    if not user.has_usable_password():
        raise Refused(f"{user.get_username()} uses single sign-on, and has no password here.")
    with _as_refusal("The password was not changed."):
        validate_password(password, user)
    user.set_password(password)
    with transaction.atomic():
        record_password_change(user, by=by)
        user.save(update_fields=["password"])


def record_password_change(user: Any, *, by: Actor) -> None:
    with installation_chain() as chain:
        chain.append(PASSWORD_SET, by, {"account": Actor.of(user).id})
        _delete_pending_sign_ins(user)  # Django ends the sessions, but knows nothing of these


def fingerprint(stored: str) -> str:
    """Differs for each password that is set. Django stores "no password" as a new random text each time."""
    return sha256(stored.encode() if is_password_usable(stored) else b"")


def is_rehash(user: Any, before: str) -> bool:
    """Whether this save is Django's, at sign-in, of the same password under a stronger hash."""
    if user._password is not None or not (is_password_usable(before) and user.has_usable_password()):
        return False
    hasher = get_hasher()
    return not before.startswith(f"{hasher.algorithm}$") or hasher.must_update(before)


def _password_changed(user: Any, **_: Any) -> None:
    if grants_of(user):  # a host site's users without a role are not recorded
        record_password_change(user, by=Actor.of(user))


def set_active(user: Any, active: bool, *, by: Actor) -> None:
    """An account is closed and never deleted, since its decisions name it."""
    with installation_chain() as chain, _require_an_admin_after(by):
        if everyone().filter(pk=user.pk).exclude(is_active=active).update(is_active=active):
            _record_closure(chain, user, active=active, by=by)
            _delete_sessions(user)


def end_sign_ins(chain: ChainWriter, user: Any, *, by: Actor) -> None:
    """End every session and API token of an account that stays open."""
    ended = {"ended_at": chain.now}
    Closure.objects.update_or_create(user_id=user.pk, defaults=ended, create_defaults={**ended, "is_closed": False})
    chain.append(SIGNED_OUT, by, {"account": Actor.of(user).id})
    _delete_sessions(user)


def record_unseen_closures() -> None:
    """Record accounts that were closed by `QuerySet.update` or SQL, which send no signal."""
    if not _can_be_closed():
        return
    Closure.objects.filter(is_closed=True, user__is_active=True).update(is_closed=False)
    unseen = get_user_model()._default_manager.filter(is_active=False, groups__name__startswith=group_prefix())
    unseen = unseen.exclude(pk__in=Closure.objects.filter(is_closed=True).values("user"))
    for user in unseen.distinct():
        with installation_chain() as chain:
            if unseen.filter(pk=user.pk).exists():
                _record_closure(chain, user, active=False, by=SITE)


def _can_be_closed() -> bool:
    """A host site's user model may have no `is_active` field."""
    return any(field.name == "is_active" for field in get_user_model()._meta.fields)


def _record_closure(chain: ChainWriter, user: Any, *, active: bool, by: Actor) -> None:
    """Reopening also ends sign-ins: one may have raced with the closing, or the closing may have been missed."""
    Closure.objects.update_or_create(user_id=user.pk, defaults={"is_closed": not active, "ended_at": chain.now})
    chain.append(REOPENED if active else CLOSED, by, {"account": Actor.of(user).id})


def _delete_sessions(user: Any) -> None:
    """Includes sessions that wait for a second factor, because the sign-in pages do not check a session's stamp."""
    _delete_matching_sessions(
        lambda data: data.get(SESSION_KEY) == str(user.pk) or _waits_for_second_factor(data, user)
    )


def _delete_pending_sign_ins(user: Any) -> None:
    _delete_matching_sessions(lambda data: _waits_for_second_factor(data, user))


def _delete_matching_sessions(matches: Callable[[dict[str, Any]], bool]) -> None:
    if not apps.is_installed("django.contrib.sessions"):
        return
    from django.contrib.sessions.models import Session

    for session in Session.objects.filter(expire_date__gt=timezone.now()).iterator():
        if matches(session.get_decoded()):
            session.delete()


def _waits_for_second_factor(session: dict[str, Any], user: Any) -> bool:
    if not apps.is_installed("allauth.account") or "account_login" not in session:
        return False
    from allauth.account.utils import user_pk_to_url_str

    return bool(session["account_login"]["user_pk"] == user_pk_to_url_str(user))


def _detect_active_change(
    sender: Any, instance: Any, raw: bool, update_fields: frozenset[str] | None, **_: Any
) -> None:
    if isinstance(instance, get_user_model()) and not raw and "is_active" in (update_fields or ["is_active"]):
        differs = sender._base_manager.filter(pk=instance.pk).exclude(is_active=instance.is_active)
        vars(instance)["vidima_active_changed"] = not instance._state.adding and differs.exists()


def _record_active_change(instance: Any, **_: Any) -> None:
    if vars(instance).pop("vidima_active_changed", False):
        with installation_chain() as chain:
            _record_closure(chain, instance, active=instance.is_active, by=SITE)


def _stamp_of(user: Any) -> str | None:
    closure = Closure.objects.filter(user_id=user.pk).first()
    return timestamp(closure.ended_at) if closure else None


def _stamp_session(request: HttpRequest | None, user: Any, **_: Any) -> None:
    if request is not None and hasattr(request, "session") and (stamp := _stamp_of(user)):
        request.session[_STAMP] = stamp


def _began_since_closure(request: HttpRequest) -> bool:
    session = getattr(request, "session", {})  # a site may sign each request in by other means
    return SESSION_KEY not in session or session.get(_STAMP) == _stamp_of(request.user)


@dataclass(frozen=True)
class Passkey:
    credential_id: str
    public_key: bytes

    @classmethod
    def of(cls, authenticator: Any) -> "Passkey":
        credential = authenticator.wrap().authenticator_data.credential_data
        return cls(websafe_encode(credential.credential_id), cbor.encode(credential.public_key))


def authenticators_of(user: AbstractBaseUser) -> list[Any]:
    if not apps.is_installed("allauth.mfa"):
        return []
    return list(apps.get_model("mfa", "Authenticator").objects.filter(user_id=user.pk))


def passkeys_of(user: AbstractBaseUser) -> list[Passkey]:
    return [Passkey.of(each) for each in authenticators_of(user) if each.type == WEBAUTHN]


def relying_party() -> str:
    from allauth.mfa.adapter import get_adapter

    return str(get_adapter().get_public_key_credential_rp_entity()["id"])


@unscoped()
def enrolment_of(passkey: Passkey, user: AbstractBaseUser) -> int:
    """The seq of the event that ties this key to this account."""
    wanted = (Actor.of(user).id, key_digest(passkey.public_key))
    events = Event.objects.filter(chain=INSTALLATION, kind__in=[ENROLLED, REMOVED]).order_by("-seq")
    last = next((event for event in events if (event.data["account"], event.data["key"]) == wanted), None)
    if last is None or last.kind != ENROLLED:
        raise Refused("That passkey's enrolment is not on the audit record. Remove it and add it again.")
    return last.seq


def remove_authenticators(user: AbstractBaseUser, *, by: Actor) -> None:
    """Remove every passkey and authenticator app, for someone who has lost their device."""
    with installation_chain() as chain:
        for authenticator in authenticators_of(user):
            _record_authenticator(chain, authenticator, user, by, added=False)
            authenticator.delete()


def _authenticator_added(user: AbstractBaseUser, authenticator: Any, **_: Any) -> None:
    with installation_chain() as chain:
        _record_authenticator(chain, authenticator, user, Actor.of(user), added=True)


def _authenticator_removed(user: AbstractBaseUser, authenticator: Any, **_: Any) -> None:
    with installation_chain() as chain:
        _record_authenticator(chain, authenticator, user, Actor.of(user), added=False)


def _record_authenticator(
    chain: ChainWriter, authenticator: Any, user: AbstractBaseUser, by: Actor, *, added: bool
) -> None:
    account = {"account": Actor.of(user).id}
    if authenticator.type == TOTP:
        chain.append(TOTP_ADDED if added else TOTP_REMOVED, by, account)
    elif authenticator.type == WEBAUTHN:
        key = Passkey.of(authenticator).public_key
        whole = {"public_key": websafe_encode(key)} if added else {}
        chain.append(ENROLLED if added else REMOVED, by, {**account, "key": key_digest(key), **whole})


def listen() -> None:
    if _can_be_closed():
        session_checks.append(_began_since_closure)
        user_logged_in.connect(_stamp_session)
        # No sender, because a site may save its users through a proxy model.
        pre_save.connect(_detect_active_change)
        post_save.connect(_record_active_change)
    # django-allauth is optional on a host site.
    if apps.is_installed("allauth.account"):
        from allauth.account.signals import password_changed

        password_changed.connect(_password_changed)
    if apps.is_installed("allauth.mfa"):
        from allauth.mfa.signals import authenticator_added, authenticator_removed

        authenticator_added.connect(_authenticator_added)
        authenticator_removed.connect(_authenticator_removed)
