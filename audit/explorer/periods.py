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
        unit = "day"
        step = relativedelta(days=1)
        short = "{0.day} {0:%b}"
        name = "{0:%a} {0.day} {0:%b %Y}"
    elif days <= 366:
        start = first - timedelta(days=first.weekday())
        unit = "week"
        step = relativedelta(weeks=1)
        short = "{0.day} {0:%b}"
        name = "Week of {0.day} {0:%b %Y}"
    elif days <= 5 * 366:
        start = first.replace(day=1)
        unit = "month"
        step = relativedelta(months=1)
        short = "{:%b %Y}"
        name = "{:%B %Y}"
    else:
        start = date(first.year, 1, 1)
        unit = "year"
        step = relativedelta(years=1)
        short = "{:%Y}"
        name = "{:%Y}"
    found = []
    while start <= last:
        found.append(Period(start, start + step - timedelta(days=1), short.format(start), name.format(start)))
        start += step
    return unit, found
