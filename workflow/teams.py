"""Teams, and the scope: the flows that the running code may see.

A flow belongs to one team or to none, and all that its threads leave behind belongs to the same. A page or an API call
runs in the scope of its user. Workers, the sweeper and commands have no scope, and see everything.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

NO_TEAM, EVERY_TEAM = "", "*"
NAME_RULE = "A team's name has at most 50 lower-case letters, digits, - and _."

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,49}")


class Scope(NamedTuple):
    teams: tuple[str, ...]
    flows: tuple[str, ...]


NOTHING = Scope((), ())

_scope: ContextVar[Scope | None] = ContextVar("vidima_scope", default=None)


def current_scope() -> Scope | None:
    """None if nothing is hidden."""
    return _scope.get()


def in_scope(flow: str) -> bool:
    return (scope := _scope.get()) is None or flow in scope.flows


@contextmanager
def scoped(scope: Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def replace_scope(scope: Scope | None) -> None:
    """Until the enclosing `scoped` block ends."""
    _scope.set(scope)


@contextmanager
def unscoped() -> Iterator[None]:
    """For work that a request does for the whole site, such as updating an index. It is also a decorator."""
    with scoped(None):
        yield


def with_team(data: dict[str, Any]) -> dict[str, Any]:
    """The data of an event about several threads, marked for the team's auditors if the scope is one team."""
    scope = _scope.get()
    return {**data, "team": scope.teams[0]} if scope and len(scope.teams) == 1 and "thread" not in data else data


def is_team_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def is_grant(typed: str) -> bool:
    """Whether it is a role, or a role within a team. Letter case does not count."""
    role, team = role_and_team(typed)
    return "@" not in typed or bool(role and (team == EVERY_TEAM or is_team_name(team.lower())))


def grant(role: str, team: str) -> str:
    """A role within a team, as it is stored and shown: `operator@finance`."""
    return f"{role}@{team}" if team else role


def role_and_team(grant: str) -> tuple[str, str]:
    role, _, team = grant.partition("@")
    return role, team
