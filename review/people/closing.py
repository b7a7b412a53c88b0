"""Closing an account ends its sign-ins for good, whoever closes it: an admin, a command or a host site's own code."""

from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.contrib.auth import SESSION_KEY, get_user_model
from django.contrib.auth.signals import user_logged_in
from django.db.models.signals import post_save, pre_save
from django.http import HttpRequest
from django.utils import timezone

from review.models import Closure
from workflow.engine.changing import installation_chain
from workflow.rules.actors import Actor
from workflow.rules.chain import Chain
from workflow.signing.canonical import timestamp
from workflow.web.roles import group_prefix
from workflow.web.signing_in import session_checks

CLOSED, REOPENED = "account.closed", "account.reopened"
SIGNED_OUT = "account.signed_out"
SITE = Actor("site")
_STAMP = "vidima_closure"


def can_be_closed() -> bool:
    """A host site's user model need not have that column."""
    return any(field.name == "is_active" for field in get_user_model()._meta.fields)


def listen() -> None:
    if can_be_closed():
        session_checks.append(_began_since_closure)
        user_logged_in.connect(_stamp_session)
        # With no sender, since a site may save its users through a proxy model.
        pre_save.connect(_note_change)
        post_save.connect(_record_change)


def record(chain: Chain, user: Any, *, active: bool, by: Actor) -> None:
    """Reopening ends sign-ins too: one may have raced the closing, or the closing may have gone unseen."""
    Closure.objects.update_or_create(user_id=user.pk, defaults={"is_closed": not active, "ended_at": chain.now})
    chain.append(REOPENED if active else CLOSED, by, {"account": Actor.of(user).id})


def end_sign_ins(chain: Chain, user: Any, *, by: Actor) -> None:
    """End every session and API token of an account that stays open."""
    ended = {"ended_at": chain.now}
    Closure.objects.update_or_create(user_id=user.pk, defaults=ended, create_defaults={**ended, "is_closed": False})
    chain.append(SIGNED_OUT, by, {"account": Actor.of(user).id})
    delete_sessions(user)


def delete_sessions(user: Any) -> None:
    """Also those that wait for a second factor. Sign-in's own pages do not look at a session's stamp."""
    _delete_sessions(lambda data: data.get(SESSION_KEY) == str(user.pk) or _waits_for_second_factor(data, user))


def delete_pending_sign_ins(user: Any) -> None:
    _delete_sessions(lambda data: _waits_for_second_factor(data, user))


def _delete_sessions(matches: Callable[[dict[str, Any]], bool]) -> None:
    if not apps.is_installed("django.contrib.sessions"):
        return
    from django.contrib.sessions.models import Session

    for session in Session.objects.filter(expire_date__gt=timezone.now()).iterator():
        if matches(session.get_decoded()):
            session.delete()


def record_unseen_closures() -> None:
    """`QuerySet.update` and SQL send no signal."""
    if not can_be_closed():
        return
    Closure.objects.filter(is_closed=True, user__is_active=True).update(is_closed=False)
    unseen = get_user_model()._default_manager.filter(is_active=False, groups__name__startswith=group_prefix())
    unseen = unseen.exclude(pk__in=Closure.objects.filter(is_closed=True).values("user"))
    for user in unseen.distinct():
        with installation_chain() as chain:
            if unseen.filter(pk=user.pk).exists():
                record(chain, user, active=False, by=SITE)


def _waits_for_second_factor(session: dict[str, Any], user: Any) -> bool:
    if not apps.is_installed("allauth.account") or "account_login" not in session:
        return False
    from allauth.account.utils import user_pk_to_url_str

    return bool(session["account_login"]["user_pk"] == user_pk_to_url_str(user))


def _note_change(sender: Any, instance: Any, raw: bool, update_fields: frozenset[str] | None, **_: Any) -> None:
    if isinstance(instance, get_user_model()) and not raw and "is_active" in (update_fields or ["is_active"]):
        other_way = sender._base_manager.filter(pk=instance.pk).exclude(is_active=instance.is_active)
        vars(instance)["vidima_active_changed"] = not instance._state.adding and other_way.exists()


def _record_change(instance: Any, **_: Any) -> None:
    if vars(instance).pop("vidima_active_changed", False):
        with installation_chain() as chain:
            record(chain, instance, active=instance.is_active, by=SITE)


def _stamp_of(user: Any) -> str | None:
    closure = Closure.objects.filter(user_id=user.pk).first()
    return timestamp(closure.ended_at) if closure else None


def _stamp_session(request: HttpRequest | None, user: Any, **_: Any) -> None:
    if request is not None and hasattr(request, "session") and (stamp := _stamp_of(user)):
        request.session[_STAMP] = stamp


def _began_since_closure(request: HttpRequest) -> bool:
    session = getattr(request, "session", {})  # a site may sign each request in by other means
    return SESSION_KEY not in session or session.get(_STAMP) == _stamp_of(request.user)
