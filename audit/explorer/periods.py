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


def periods(first: date, last: date) -> tuple[str, list[Period]]:
    """The unit's name, and periods that cover those days."""
    days = (last - first).days + 1
    if days <= 62:
        start = min(first, last - timedelta(days=_FEWEST_DAYS - 1))
        unit, step, short, name = "day", relativedelta(days=1), "{0.day} {0:%b}", "{0:%a} {0.day} {0:%b %Y}"
    elif days <= 366:
        start = first - timedelta(days=first.weekday())
        unit, step, short, name = "week", relativedelta(weeks=1), "{0.day} {0:%b}", "Week of {0.day} {0:%b %Y}"
    elif days <= 5 * 366:
        start, unit, step, short, name = first.replace(day=1), "month", relativedelta(months=1), "{:%b %Y}", "{:%B %Y}"
    else:
        start, unit, step, short, name = date(first.year, 1, 1), "year", relativedelta(years=1), "{:%Y}", "{:%Y}"
    found = []
    while start <= last:
        found.append(Period(start, start + step - timedelta(days=1), short.format(start), name.format(start)))
        start += step
    return unit, found
