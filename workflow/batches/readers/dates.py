"""Dates and times as people write them. Every word and number of a cell must have a known meaning."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = ORDERS = ("day-first", "month-first", "year-first")

# A year of two digits is from 1969 to a few years from now. The others may be births or due dates.
EARLIEST_SHORT_YEAR = 1969
SHORT_YEARS_AHEAD = 5

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_FILLERS = {"at", "of", "on", "the", "年", "月", "日"}

# Narrower than fromisoformat, which finds a time in 2026-04-03+02:00 and a date in a count of milliseconds.
_ISO = re.compile(
    r"""\d{4} (?: -\d\d-\d\d | \d{4} | -?W\d\d-?\d )
    (?: (?: T | [ ](?=\d{4}) ) \d\d (?: :?\d\d (?: :?\d\d (?:[.,]\d+)? )? )? (?: Z | [-+]\d\d(?::?[0-5]\d)? )? )?""",
    re.VERBOSE,
)
_TIME = re.compile(
    r"""(?: (?<=\d)[t_] | (?<=/\d{4}): | (?<![\w:./+-]) ) (?P<hour>\d\d?)
    (?: (?: [:h] | \.(?=\d\d(?:$|\s*[ap]\.?m)) | (?: (?<=\d{4}[ ]\d\d) | (?<=\d{4}[ ]\d) ) \. ) (?P<minute>\d\d)
        (?: [:.](?P<second>\d\d) (?:[.,](?P<fraction>\d+))? )?
      | (?=\s*[ap]\.?m\b) )
    (?: \s* (?P<half>[ap])\.?m\b\.? )?
    (?: \s* \(? (?P<utc>utc|gmt|z)(?![a-z]) \)? )?
    (?: \s* (?P<sign>[-+]) \s? (?P<hours>\d\d?) (?: (?P<colon>:)? (?P<minutes>[0-5]\d) )? \)?
        (?! [\d./-] | \s*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) )  # that number is a day
        (?: \s* (?: \([a-z ]+\) | [a-z]{2,4}[tc] )$ )? )?  # the zone's name adds nothing to its offset
    (?![\w:])""",
    re.VERBOSE,
)
_WORD = re.compile(r"(\d+)(?:st|nd|rd|th)?|([a-z]+|[^-\s.,/()'])")


def date_readings(text: str) -> dict[str, datetime]:
    """What `text` means in each order that it fits. A ValueError may say why it fits none."""
    if _ISO.fullmatch(text):
        return dict.fromkeys(ORDERS, datetime.fromisoformat(text))
    text, clock = text.lower(), time()
    if found := _TIME.search(text):
        text, clock = f"{text[: found.start()]} {text[found.end() :]}", _time(found)
    words = [number or word for number, word in _WORD.findall(text) if word not in _FILLERS]
    weekdays = {word: number for word in words if (number := _position(word, _WEEKDAYS))}
    words = [word for word in words if word not in weekdays]
    if found and len(words) > 3 and any(word.isalpha() and not _position(word, _MONTHS) for word in words):
        raise ValueError("if it names a time zone, write the offset in its place, as in +02:00")
    days = _days(words)
    fitting = {order: day for order, day in days.items() if set(weekdays.values()) <= {day.isoweekday()}}
    if days and not fitting:
        raise ValueError("the date does not fall on that day of the week")
    return {order: datetime.combine(day, clock) for order, day in fitting.items()}


def _position(word: str, names: list[str]) -> int | None:
    return next((number for number, name in enumerate(names, 1) if len(word) >= 3 and name.startswith(word)), None)


def _time(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"] == "a" and hour > 12:
        raise ValueError("a time with am has an hour of 12 at most")
    if found["half"] and hour <= 12:
        hour = hour % 12 + (12 if found["half"] == "p" else 0)
    microsecond = int((found["fraction"] or "").ljust(6, "0")[:6])
    return time(hour, int(found["minute"] or 0), int(found["second"] or 0), microsecond, _zone(found))


def _zone(found: re.Match[str]) -> timezone | None:
    """GMT+2 is two hours ahead, as people mean it, although POSIX has it behind."""
    if not found["sign"]:
        return UTC if found["utc"] else None
    hours = int(found["hours"])
    if found["sign"] == "-" and not (found["utc"] or found["second"] or (found["minutes"] and not found["colon"])):
        is_padded = len(found["hours"]) == 2
        if hours >= int(found["hour"]) or not is_padded:
            raise ValueError("it may be a range of times; write one time, and an offset as in UTC-05:00")
    if hours > 14:
        raise ValueError("no time zone has that offset")
    offset = timedelta(hours=hours, minutes=int(found["minutes"] or 0))
    return timezone(-offset if found["sign"] == "-" else offset)


def _days(words: list[str]) -> dict[str, date]:
    days, errors = {}, []
    for order, (year, month, day) in _arrangements(words).items():
        if len(year) in (2, 4) and len(month) <= 2 and len(day) <= 2 and f"{year}{month}{day}".isdecimal():
            try:
                days[order] = date(_year(year), int(month), int(day))
            except ValueError as error:
                errors.append(error)
    if errors and not days:
        raise errors[0]
    return days


def _arrangements(words: list[str]) -> dict[str, tuple[str, str, str]]:
    """The year, month and day in each order."""
    if len(words) != 3:
        return {}
    first, second, third = words
    months = [_position(word, _MONTHS) for word in words]
    if len(first) == 4 and not months[0]:
        return dict.fromkeys(ORDERS, (first, str(months[1] or second), third))
    if months[0] or months[1]:
        # 03-Apr-26 is how spreadsheets write 3 April, so it is read with the year last or not at all.
        orders = ORDERS if len(third) == 4 else (DAY_FIRST, MONTH_FIRST)
        return dict.fromkeys(orders, (third, str(months[0] or months[1]), second if months[0] else first))
    return {DAY_FIRST: (third, second, first), MONTH_FIRST: (third, first, second), YEAR_FIRST: (first, second, third)}


def _year(digits: str) -> int:
    if len(digits) == 4:
        return int(digits)
    past, future = 1900 + int(digits), 2000 + int(digits)
    if future <= datetime.now(UTC).year + SHORT_YEARS_AHEAD:
        return future
    if past >= EARLIEST_SHORT_YEAR:
        return past
    raise ValueError(f"the year could be {past} or {future}; write all four digits")
