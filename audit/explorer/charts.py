"""The geometry of bars. It is in percent, so that a chart fills any width and its text keeps its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from audit.explorer.amounts import Amount

_MOST_LABELS = 8
_MOST_TICKS = 4


class Segment(NamedTuple):
    purpose: str
    start: str
    length: str


class Column(NamedTuple):
    left: str
    width: str
    bar_left: str
    bar_width: str
    middle: str
    segments: list[Segment]  # each starts at its top
    is_labelled: bool


class Tick(NamedTuple):
    nanos: int
    y: str


def bar(amount: Amount, longest: int) -> list[Segment]:
    """A bar that lies on its side."""
    return [Segment(name, _percent(start), _percent(length)) for name, start, length in _stack(amount, longest)]


def columns(amounts: Sequence[Amount]) -> tuple[list[Column], list[Tick]]:
    highest = max(amount.total for amount in amounts)
    step = _tick_step(highest)
    top = max(1, math.ceil(highest / step)) * step
    width = 1 / len(amounts)
    every = math.ceil(len(amounts) / _MOST_LABELS)
    drawn = [
        Column(
            left=_percent(index * width),
            width=_percent(width),
            bar_left=_percent((index + 0.16) * width),
            bar_width=_percent(0.68 * width),
            middle=_percent((index + 0.5) * width),
            segments=[Segment(name, _percent(1 - at - size), _percent(size)) for name, at, size in _stack(amount, top)],
            is_labelled=(len(amounts) - 1 - index) % every == 0,
        )
        for index, amount in enumerate(amounts)
    ]
    return drawn, [Tick(nanos, _percent(1 - nanos / top)) for nanos in range(0, top + 1, step)]


def _stack(amount: Amount, whole: int) -> list[tuple[str, float, float]]:
    stacked, reached = [], 0
    for purpose, nanos in amount.parts:
        if nanos:
            stacked.append((purpose, reached / whole, nanos / whole))
            reached += nanos
    return stacked


def _tick_step(highest: int) -> int:
    if not highest:
        return 10**7  # a cent
    steps = (digit * 10**power for power in range(19) for digit in (1, 2, 5))
    return int(next(step for step in steps if step * _MOST_TICKS >= highest))


def _percent(share: float) -> str:
    return f"{share:.3%}"
