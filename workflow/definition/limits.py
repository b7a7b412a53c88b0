"""`Limit`, which bounds how often, or how many at once, all threads together may use something."""

import re
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from enum import Enum
from typing import Any
from uuid import UUID

from workflow.definition.graph import LimitSpec
from workflow.definition.nodes import read_only
from workflow.definition.state import State
from workflow.errors import Fatal, FlowError

MAX_SIZE = 100_000
MAX_PER = timedelta(days=31)
_NAME = re.compile(r"\w[\w.-]{0,99}")


defined_limits: set[LimitSpec] = set()  # all that this process has made, since a model's may be made inside a node


class Limit:
    """At most `rate` uses in any time of length `per`, and at most `at_once` at one moment. Give either or both.

    It is shared by name, across flows and machines. With `key`, a function of the state, each key is counted apart.
    """

    def __init__(
        self,
        name: str,
        *,
        rate: int | None = None,
        per: timedelta | None = None,
        at_once: int | None = None,
        key: Callable[[Any], object] | None = None,
    ) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise FlowError(f"{name!r} is not a name for a limit; use up to 100 letters, digits, `_`, `-` and `.`.")
        if rate is None and at_once is None:
            raise FlowError(f"Limit {name} needs `rate` and `per`, or `at_once`.")
        for option, size in (("rate", rate), ("at_once", at_once)):
            if size is not None and not (type(size) is int and 1 <= size <= MAX_SIZE):
                raise FlowError(f"Limit {name}: `{option}` must be a whole number from 1 to {MAX_SIZE:,}.")
        if (rate is None) != (per is None):
            raise FlowError(f"Limit {name}: give `rate` and `per` together, as in rate=5, per=timedelta(seconds=1).")
        if per is not None and not (isinstance(per, timedelta) and timedelta(0) < per <= MAX_PER):
            raise FlowError(f"Limit {name}: `per` must be a positive timedelta of at most {MAX_PER.days} days.")
        if key is not None and not callable(key):
            raise FlowError(f"Limit {name}: `key` must be a function of the state, such as `lambda s: s.vendor`.")
        self.name = name
        self.spec = LimitSpec(
            name=name, rate=rate, per_seconds=per.total_seconds() if per else 0, at_once=at_once, is_keyed=bool(key)
        )
        defined_limits.add(self.spec)
        self._key = read_only(key, f"the key of the limit {name}") if key else None

    def __repr__(self) -> str:
        return f"<Limit {self.name}>"

    def key_in(self, state: State) -> str:
        """The key as text, so that 42 in one flow and "42" in another are the same key."""
        return self._as_text(self._key(state)) if self._key else ""

    def _as_text(self, key: object) -> str:
        if isinstance(key, Enum):
            return self._as_text(key.value)
        if isinstance(key, tuple):
            return repr([self._as_text(part) for part in key])
        if key is None or isinstance(key, str | int | UUID | date):
            return str(key)
        # Equal objects of other types can have different text, and the limit would then count them apart.
        raise Fatal(
            f"the key of the limit {self.name} is a {type(key).__name__}; "
            "return text, a whole number, a UUID, a date, an enum member, or a tuple of these"
        )


def checked_limits(given: object, owner: str) -> tuple[Limit, ...]:
    if not (isinstance(given, list | tuple) and all(isinstance(limit, Limit) for limit in given)):
        raise FlowError(f"`limits` of {owner} must be a list of vidima.Limit.")
    refuse_disagreement((limit.spec, owner) for limit in given)
    by_name = {limit.name: limit for limit in given}
    if any(limit.spec.is_keyed and limit is not by_name[limit.name] for limit in given):
        raise FlowError(f"`limits` of {owner} has two limits with one name. Give each key a limit with its own name.")
    return tuple(by_name.values())


def refuse_disagreement(uses: Iterable[tuple[LimitSpec, str]]) -> None:
    """Each use is a definition, and what it is used by."""
    first: dict[str, tuple[LimitSpec, str]] = {}
    for spec, owner in uses:
        known, known_owner = first.setdefault(spec.name, (spec, owner))
        if known != spec:
            raise FlowError(
                f"The limit {spec.name} is {known} for {known_owner}, and {spec} for {owner}. "
                "Define it once, or give one of them another name."
            )
