"""Days, weeks, months or years: whichever gives a chart a readable number of bars."""

from datetime import date, timedelta
from typing import NamedTuple

from dateutil.relativedelta import relativedelta

_FEWEST_DAYS = 14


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


def periods(first: date, last: date) -> tuple[str, list[Period]]:
    """The unit's name, and periods that cover those days."""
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
        return _DAY, min(first, last - timedelta(days=_FEWEST_DAYS - 1))
    if days <= 366:
        return _WEEK, first - timedelta(days=first.weekday())
    if days <= 5 * 366:
        return _MONTH, first.replace(day=1)
    return _YEAR, date(first.year, 1, 1)
