"""Authentication of API calls (token, rate, role and size), and the page where people manage their tokens."""

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, cast
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.db.models.functions import Greatest
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST
from ninja.security import HttpBearer

from review.accounts import actions, sso
from review.accounts.actions import SITE
from review.permissions import named_by_a_gate
from vidima.api.base import Problem
from vidima.models import RateBucket, Token
from vidima.tokens import MAX_LABEL_LENGTH, make_token, revoke_if_active, revoke_token
from workflow.config import config
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.signing.canonical import sha256
from workflow.store import clock
from workflow.teams import NO_TEAM, replace_scope
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, ROLES, Access, act_in, grants_in, may_read_thread, person_in, requires
from workflow.web.submissions import shown_once

_SECOND = 1_000_000_000
_MINUTE = 60 * _SECOND
_LAST_USE_PRECISION = timedelta(minutes=1)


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
        revoke_if_active(token, SITE)  # a host site changes passwords by its own means
        raise Refused("This token is revoked, since its account's password has changed.")
    if not sso.is_confirmed(token.user):
        raise Refused("Single sign-on has not confirmed this token's account. Its owner must sign in again.")
    if token.last_used_at is None or now - token.last_used_at > _LAST_USE_PRECISION:
        Token.objects.filter(id=token.id).update(last_used_at=now)
    return token


class Caller(NamedTuple):
    user: Any
    actor: Actor


class Bearer(HttpBearer):
    """Admits the tokens of accounts with one of `roles`. A session cookie is not accepted."""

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
        self.admit(request, request.resolver_match.kwargs if request.resolver_match else {})
        self.check_body(request)
        return Caller(user, actor)

    def check_body(self, request: HttpRequest) -> None:
        if int(request.META.get("CONTENT_LENGTH") or 0) > (limit := config().max_request_bytes):
            raise Problem(413, f"A request's body can have at most {limit:,} bytes.")

    def admit(self, request: HttpRequest, arguments: Mapping[str, Any]) -> None:
        """Enter the scope of the teams in which the caller has one of the roles."""
        if not (teams := self.access.teams(grants_in(request), arguments)):
            raise Problem(403, f"This needs the role {' or '.join(self.roles)}.")
        replace_scope(act_in(request, teams))


def recognise_again(request: HttpRequest) -> Token:
    """The token of a request that was admitted earlier. Raises `Refused` if it is no longer valid."""
    return recognise(request.headers["Authorization"].partition(" ")[2].strip())


def may_still_read(request: HttpRequest, thread_id: UUID) -> bool:
    """For a response that stays open: whether its token is still valid, and its account still has the role."""
    try:
        token = recognise_again(request)
    except Refused:
        return False
    return may_read_thread(token.user, thread_id)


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
    response = render(request, "vidima/api/tokens.html", context, status=422 if form.errors else 200)
    return shown_once(response, then=request.path) if made else response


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
    manages_accounts = ADMIN in grants_in(request).roles_within(NO_TEAM)
    return everyones if manages_accounts else everyones.filter(user__pk=person_in(request).pk)
