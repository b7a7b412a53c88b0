"""The costs page: cost over time, and by flow, node, model and prompt version.

Chart geometry is in percent, so that a chart fills any width and its text keeps its size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple, TypeVar

from dateutil.relativedelta import relativedelta
from django.db.models import QuerySet, Sum
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from audit.index import update
from audit.views.search import MOST_EXPENSIVE, Filters, SearchPage
from workflow.web.permissions import AUDITORS, requires

_MAX_LABELS = 8
_MAX_TICKS = 4
_MIN_DAYS = 14
_MOST_EXPENSIVE_SHOWN = 5

Key = TypeVar("Key", bound=Hashable)
Row = dict[str, Any]


@dataclass
class Amount:
    first: int = 0  # nano-dollars, as are the next two
    retry: int = 0
    lost: int = 0
    calls: int = 0
    unpriced: int = 0  # calls
    tokens_in: int = 0
    tokens_out: int = 0
    stand_in: bool = False

    @property
    def total(self) -> int:
        return self.first + self.retry + self.lost

    @property
    def parts(self) -> list[tuple[str, int]]:
        return [(update.FIRST, self.first), (update.RETRY, self.retry), (update.LOST, self.lost)]

    def add(self, row: Row) -> None:
        setattr(self, row["purpose"], getattr(self, row["purpose"]) + row["nanos"])
        self.calls += row["count"]
        self.unpriced += row["unpriced"]
        self.tokens_in += row["tokens_in"]
        self.tokens_out += row["tokens_out"]
        self.stand_in |= row["stand_in"]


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
    segments: list[Segment]  # `start` is the top edge
    is_labelled: bool


class Tick(NamedTuple):
    nanos: int
    y: str


class Period(NamedTuple):
    first: date
    last: date
    short: str
    name: str


class _Unit(NamedTuple):
    word: str
    step: relativedelta
    short: str  # this and `name` are formats for a period's first day
    name: str


_DAY = _Unit("day", relativedelta(days=1), "{0.day} {0:%b}", "{0:%a} {0.day} {0:%b %Y}")
_WEEK = _Unit("week", relativedelta(weeks=1), "{0.day} {0:%b}", "Week of {0.day} {0:%b %Y}")
_MONTH = _Unit("month", relativedelta(months=1), "{:%b %Y}", "{:%B %Y}")
_YEAR = _Unit("year", relativedelta(years=1), "{:%Y}", "{:%Y}")


class Line(NamedTuple):
    name: str
    detail: str
    href: str
    amount: Amount
    bar: list[Segment]


class Breakdown(NamedTuple):
    title: str
    keys: tuple[str, ...]  # each is also a filter
    detail: Callable[..., str] = lambda *_: ""


_BREAKDOWNS = (
    Breakdown("Flow", ("flow", "version"), lambda _, version: f"v{version}"),
    Breakdown("Node", ("node", "flow"), lambda _, flow: flow),
    Breakdown("Model", ("model",)),
    Breakdown("Prompt version", ("prompt",)),
)


@requires(*AUDITORS)
@require_safe
def costs(request: HttpRequest) -> HttpResponse:
    search = SearchPage(request)
    filters = search.filters
    lines = search.selection.cost_lines()
    context: dict[str, Any] = {"too_many": lines is None}
    if lines is not None and (by_day := _grouped(lines, "day")):
        rows = _grouped(lines, "flow", "version", "node", "model", "prompt")
        context |= {
            "total": _total(rows),
            "breakdowns": [(each.title, _lines(each, rows, filters)) for each in _BREAKDOWNS],
            "by_cost": True,
            **_over_time(by_day, filters),
            **search.listing(list(search.selection.entries().order_by(*MOST_EXPENSIVE)[:_MOST_EXPENSIVE_SHOWN])),
        }
    return search.render("vidima/audit/costs.html", context)


def _lines(breakdown: Breakdown, rows: list[Row], filters: Filters) -> list[Line]:
    found = _amounts(rows, lambda row: tuple(row[key] for key in breakdown.keys))
    longest = max((amount.total for amount in found.values()), default=0)
    return [
        Line(
            name=key[0] or "Tools",
            detail=breakdown.detail(*key),
            href=key[0] and filters.link("threads", order="cost", **dict(zip(breakdown.keys, key, strict=True))),
            amount=amount,
            bar=_bar(amount, longest),
        )
        for key, amount in sorted(found.items(), key=lambda pair: (-pair[1].total, pair[0]))
    ]


def _over_time(by_day: list[Row], filters: Filters) -> dict[str, Any]:
    days = [row["day"] for row in by_day]
    given = filters.given
    unit, spans = _periods(min(days), max(days))
    found = _amounts(by_day, lambda row: next(span for span in spans if row["day"] <= span.last))
    longest = max(amount.total for amount in found.values())
    lines = []
    for span in spans:
        # A week or a month can extend past the filter's dates.
        since = max(span.first, given.get("since", span.first))
        until = min(span.last, given.get("until", span.last))
        href = filters.link("threads", since=since, until=until, order="cost") if found[span].calls else ""
        lines.append(Line(span.name, "", href, found[span], _bar(found[span], longest)))
    columns, ticks = _column_chart([line.amount for line in lines])
    return {
        "unit": unit,
        "chart": list(zip(spans, lines, columns, strict=True)),
        "ticks": ticks,
        "over_time": [line for line in reversed(lines) if line.amount.calls],
    }


def _grouped(lines: QuerySet[Any], *keys: str) -> list[Row]:
    sums = lines.values(*keys, "purpose", "stand_in").annotate(
        nanos=Sum("cost_nanos"),
        count=Sum("calls"),
        unpriced=Sum("unpriced_calls"),
        tokens_in=Sum("input_tokens"),
        tokens_out=Sum("output_tokens"),
    )
    return list(sums)


def _amounts(rows: Iterable[Row], key: Callable[[Row], Key]) -> defaultdict[Key, Amount]:
    found: defaultdict[Key, Amount] = defaultdict(Amount)
    for row in rows:
        found[key(row)].add(row)
    return found


def _total(rows: Iterable[Row]) -> Amount:
    return _amounts(rows, lambda row: None)[None]


def _bar(amount: Amount, longest: int) -> list[Segment]:
    """The segments of a horizontal bar."""
    return [Segment(name, _percent(start), _percent(length)) for name, start, length in _stack(amount, longest)]


def _column_chart(amounts: Sequence[Amount]) -> tuple[list[Column], list[Tick]]:
    highest = max(amount.total for amount in amounts)
    step = _tick_step(highest)
    top = max(1, math.ceil(highest / step)) * step
    width = 1 / len(amounts)
    every = math.ceil(len(amounts) / _MAX_LABELS)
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
    return int(next(step for step in steps if step * _MAX_TICKS >= highest))


def _percent(share: float) -> str:
    return f"{share:.3%}"


def _periods(first: date, last: date) -> tuple[str, list[Period]]:
    """Cover the dates with days, weeks, months or years, whichever gives a readable number of bars."""
    unit, start = _unit_and_start(first, last)
    found = []
    while start <= last:
        following = start + unit.step
        found.append(Period(start, following - timedelta(days=1), unit.short.format(start), unit.name.format(start)))
        start = following
    return unit.word, found


def _unit_and_start(first: date, last: date) -> tuple[_Unit, date]:
    days = (last - first).days + 1
    if days <= 62:
        return _DAY, min(first, last - timedelta(days=_MIN_DAYS - 1))
    if days <= 366:
        return _WEEK, first - timedelta(days=first.weekday())
    if days <= 5 * 366:
        return _MONTH, first.replace(day=1)
    return _YEAR, date(first.year, 1, 1)
