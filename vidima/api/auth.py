"""What every call passes before its body is read: token, rate, role and size.

How fast each account may call the API. Counted in the database, so all web processes share the count.

People make and revoke their own tokens. Admins see everyone's, and can revoke them.

Making, revoking and recognising tokens.
"""

import math
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, cast
from uuid import UUID

from django import forms
from django.contrib import messages
from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django.db.models.functions import Greatest
from django.db.models.signals import pre_save
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST
from ninja.security import HttpBearer

from review.accounts import actions, sso
from review.accounts.actions import CLOSED, REOPENED, SIGNED_OUT, SITE
from review.permissions import named_by_a_gate
from vidima.api.base import Problem
from vidima.models import RateBucket, Token
from workflow.config import config
from workflow.errors import Refused
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor
from workflow.signals import installation_event_recorded
from workflow.signing.canonical import sha256, timestamp
from workflow.store import clock
from workflow.store.transaction import installation_chain
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, ROLES, Access, has_role, person_in, requires, roles_in

_SECOND = 1_000_000_000
_MINUTE = 60 * _SECOND


def take_call(user: Any, *, per_minute: int) -> float:
    """Take one call from the account's bucket and return 0, or return the seconds until there is one to take."""
    cost = _MINUTE // per_minute
    while True:
        bucket, _ = RateBucket.objects.get_or_create(user_id=user.pk)
        now = int(clock.now().timestamp() * _SECOND)
        latest = now + _MINUTE - cost  # a bucket that is full by then has a call in it now
        if bucket.full_at_nanos > latest:
            return (bucket.full_at_nanos - latest) / _SECOND  # a refused call costs no write
        # No row matches if another process has taken the last call since the read.
        with_a_call = RateBucket.objects.filter(pk=bucket.pk, full_at_nanos__lte=latest)
        if with_a_call.update(full_at_nanos=Greatest("full_at_nanos", now) + cost):
            return 0


PREFIX = "vidima_"  # so that a secret scanner can tell a leaked one
TOKEN_MADE, TOKEN_REVOKED = "token.made", "token.revoked"
MAX_LABEL_LENGTH = 100
USE_NOTED_EVERY = timedelta(minutes=1)


class NewToken(NamedTuple):
    token: Token
    secret: str


def make_token(user: Any, *, by: Actor, label: str = "", lifetime: timedelta | None = None) -> NewToken:
    if not user.is_active:
        raise Refused(f"The account {user.get_username()} is closed.")
    if len(label) > MAX_LABEL_LENGTH or not label.isprintable():
        raise Refused(f"A token's label is one line of at most {MAX_LABEL_LENGTH} characters.")
    secret = PREFIX + secrets.token_hex(32)
    with installation_chain() as chain:
        token = Token.objects.create(
            user=user,
            label=label,
            digest=sha256(secret.encode()),  # 256 random bits need no slow hash
            password_fingerprint=actions.fingerprint(user.password),
            last_four=secret[-4:],
            created_at=chain.now,
            expires_at=None if lifetime is None else chain.now + lifetime,
        )
        expires_at = token.expires_at and timestamp(token.expires_at)
        chain.append(TOKEN_MADE, by, {"token": str(token.id), "account": Actor.of(user).id, "expires_at": expires_at})
    return NewToken(token, secret)


def revoke_token(token: Token, *, by: Actor) -> None:
    if not _revoke(token, by):
        raise Refused("This token is already revoked.")


def _revoke(token: Token, by: Actor) -> bool:
    with installation_chain() as chain:
        if revoked := Token.objects.filter(id=token.id, revoked_at=None).update(revoked_at=chain.now):
            chain.append(TOKEN_REVOKED, by, {"token": str(token.id), "account": Actor.of(token.user).id})
    return bool(revoked)


def listen() -> None:
    for kind in (CLOSED, REOPENED, SIGNED_OUT, actions.PASSWORD_SET):
        installation_event_recorded.connect(_revoke_all, sender=kind)
    pre_save.connect(_keep_through_rehash)  # with no sender, since a site may save its users through a proxy model


def _revoke_all(event: EventRecord, **_: Any) -> None:
    """Inside the transaction that changes the account."""
    for token in Token.objects.filter(user_id=event.data["account"].removeprefix("user:"), revoked_at=None):
        revoke_token(token, by=Actor(event.actor, event.actor_name))


def _keep_through_rehash(sender: Any, instance: Any, update_fields: frozenset[str] | None, **_: Any) -> None:
    if update_fields == frozenset({"password"}) and isinstance(instance, get_user_model()):
        before = sender._base_manager.filter(pk=instance.pk).values_list("password", flat=True).first()
        if before and actions.is_rehash(instance, before):
            tokens = Token.objects.filter(user_id=instance.pk, password_fingerprint=actions.fingerprint(before))
            tokens.update(password_fingerprint=actions.fingerprint(instance.password))


def recognise(secret: str) -> Token:
    token = Token.objects.select_related("user").filter(digest=sha256(secret.encode())).first()
    now = clock.now()
    if token is None:
        raise Refused("This token is not known here.")
    if not token.user.is_active:
        raise Refused("This token's account is closed.")
    if (standing := token.standing(now)) != "active":
        raise Refused(f"This token is {standing}.")
    if token.password_fingerprint != actions.fingerprint(token.user.password):
        _revoke(token, SITE)  # a host site changes passwords by its own means
        raise Refused("This token is revoked, since its account's password has changed.")
    if not sso.is_confirmed(token.user):
        raise Refused("Single sign-on has not confirmed this token's account. Its owner must sign in again.")
    if token.last_used_at is None or now - token.last_used_at > USE_NOTED_EVERY:
        Token.objects.filter(id=token.id).update(last_used_at=now)
    return token


class Caller(NamedTuple):
    user: Any
    actor: Actor
    roles: frozenset[str]


class Bearer(HttpBearer):
    """Opens an operation to the tokens of accounts with one of `roles`. A session's cookie opens nothing."""

    def __init__(self, *roles: str, also: Callable[[frozenset[str]], bool] | None = None) -> None:
        super().__init__()
        self.roles = roles
        self.access = Access(frozenset(roles), also)

    def authenticate(self, request: HttpRequest, token: str) -> Caller:
        try:
            user = recognise(token.strip()).user
        except Refused as refusal:
            raise Problem(401, str(refusal), headers={"WWW-Authenticate": 'Bearer error="invalid_token"'}) from None
        actor = Actor.of(user)
        limits = config()
        if seconds := take_call(user, per_minute=limits.api_calls_per_minute):
            detail = f"An account may make {limits.api_calls_per_minute:,} calls a minute."
            raise Problem(429, detail, headers={"Retry-After": str(math.ceil(seconds))})
        request.user = user
        if not self.access.admits(roles := roles_in(request)):
            raise Problem(403, f"This needs the role {' or '.join(self.roles)}.")
        if int(request.META.get("CONTENT_LENGTH") or 0) > limits.max_request_bytes:
            raise Problem(413, f"A request's body can have at most {limits.max_request_bytes:,} bytes.")
        return Caller(user, actor, roles)


def caller_of(request: HttpRequest) -> Caller:
    return cast(Caller, vars(request)["auth"])


requires_any_role = requires(*ROLES, also=named_by_a_gate)


class TokenForm(forms.Form):
    label = forms.CharField(max_length=MAX_LABEL_LENGTH, help_text="What will use it.")
    lifetime = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In 7 days"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        coerce=lambda days: timedelta(days=int(days)),
        initial=90,
    )


@requires_any_role
@require_http_methods(["GET", "HEAD", "POST"])
def tokens(request: HttpRequest) -> HttpResponse:
    form = TokenForm(request.POST if request.method == "POST" else None)
    made = None
    if form.is_valid():
        label = form.cleaned_data["label"]
        lifetime = form.cleaned_data["lifetime"] or None
        try:
            # Shown in this answer and not after a redirect, which would put the secret in a session or a cookie.
            made = make_token(request.user, by=Actor.of(request.user), label=label, lifetime=lifetime)
            form = TokenForm()
        except Refused as refusal:
            form.add_error("label", str(refusal))
    page = paginate(request, _visible_to(request), ["-created_at", "-id"])
    now = clock.now()
    context = {"form": form, "made": made, "page": page, "rows": [(row, row.standing(now)) for row in page.rows]}
    return render(request, "vidima/api/tokens.html", context, status=422 if form.errors else 200)


@requires_any_role
@require_POST
def revoke(request: HttpRequest, token_id: UUID) -> HttpResponse:
    try:
        revoke_token(get_object_or_404(_visible_to(request), id=token_id), by=Actor.of(request.user))
    except Refused as refusal:
        messages.warning(request, str(refusal))
    else:
        messages.success(request, "The token is revoked.")
    return redirect("vidima:tokens")


def _visible_to(request: HttpRequest) -> QuerySet[Token]:
    everyones = Token.objects.select_related("user")
    return everyones if has_role(request, ADMIN) else everyones.filter(user__pk=person_in(request).pk)
