"""Figures that read many rows are reused for a while, so that pages left open take a small share of the database."""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")

MANY_ROWS = 5_000
TIMES_ITS_COST = 15
LONGEST_SECONDS = 60

_kept: dict[Hashable, tuple[float, Any]] = {}


def reused(key: Hashable, work_out: Callable[[], T], *, rows: int) -> T:
    began = time.monotonic()
    if rows < MANY_ROWS:
        return work_out()
    if (kept := _kept.get(key)) and kept[0] > began:
        return cast(T, kept[1])
    value = work_out()
    now = time.monotonic()
    for old, (until, _) in list(_kept.items()):
        if until < now:
            _kept.pop(old, None)
    _kept[key] = now + min((now - began) * TIMES_ITS_COST, LONGEST_SECONDS), value
    return value


def forget() -> None:
    """After an act, so that whoever made it sees its result."""
    _kept.clear()
