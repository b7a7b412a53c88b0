"""What every call passes before its body is read: token, rate, role and size."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from django.http import HttpRequest
from ninja.security import HttpBearer

from vidima.api.problems import Problem
from vidima.api.rate import take_call
from vidima.api.tokens import recognise
from workflow.config import config
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.roles import Access, roles_in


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
