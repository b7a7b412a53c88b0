"""Parse dates, numbers and amounts, which are written differently in different locales.

A text is parsed under each convention that it fits. Every word and number in it must have a known meaning.
"""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = ORDERS = ("day-first", "month-first", "year-first")

# Two-digit years run from 1969 to a few years from now. Others are ambiguous: a birth or a due date.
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

POINT, COMMA = "point", "comma"
_HAS_DIGITS = re.compile(r"[-+]?\.?\d")  # the patterns above also match a lone sign, mark or exponent
_NO_CENTS = re.compile(r"(?<=\d)[.,](?:--?|\u2014)$")  # 20,- is twenty, and its dash is no minus
_SCIENTIFIC = re.compile(r"[-+]?\d(?:[.,](\d+))?[eE]\+(\d{1,3})")
DIGITS_IN_FLOAT = 15
LONGEST = 64
LONGEST_DATE = 100
# The minus sign, the en dash and full-width forms. NFKC would go further, and make 102 of ten squared.
_AS_ASCII = {0x2212: "-", 0x2013: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}}

_DOLLARS = ("USD", "CAD", "AUD", "NZD", "SGD", "HKD", "MXN")
_SIGNS = {"$": _DOLLARS, "€": ("EUR",), "£": ("GBP",), "¥": ("JPY", "CNY"), "₹": ("INR",)}
# Not all of ISO 4217, which has words such as ALL, TRY and TOP.
_UNSIGNED = ("CHF", "SEK", "NOK", "DKK", "PLN", "CZK", "HUF", "KRW", "BRL", "ZAR", "ILS", "AED")
_CODES = (*(code for codes in _SIGNS.values() for code in codes), *_UNSIGNED)
_CURRENCY = "|".join([*_CODES, *map(re.escape, _SIGNS)])
_AT_EITHER_END = re.compile(rf"^([-+(]?)\s?({_CURRENCY})\s?|\s?({_CURRENCY})(\)?)$")


def _parse_date(text: str) -> dict[str, datetime]:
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


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    gap = f"[{group} '\u2019\xa0\u202f]"
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{2,3}})*{gap}\d{{3}}"  # groups of two are India's
    return re.compile(rf"[-+]?(?:\d*|{grouped})(?:[{mark}]\d*)?(?:[eE][-+]?\d{{1,3}})?")


_NUMBERS = {POINT: (_number_pattern(".", ","), "."), COMMA: (_number_pattern(",", "."), ",")}


def _number_readings(text: str) -> dict[str, Decimal]:
    """What `text` means under each decimal mark that it fits."""
    text, is_whole = _NO_CENTS.subn("", text.translate(_AS_ASCII))
    if text.endswith("-"):  # as ledgers print a debit
        text = f"-{text[:-1]}"
    readings = {}
    for convention, (pattern, mark) in _NUMBERS.items():
        if len(text) <= LONGEST and pattern.fullmatch(text) and not (is_whole and mark in text):
            plain = re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, ".")
            if _HAS_DIGITS.match(plain):
                readings[convention] = Decimal(plain)
    return readings


def suggests_decimal_comma(column: set[str]) -> bool:
    """True if a cell has a comma, or if 1.250 stands beside 950, which a decimal point would not explain."""
    has_whole = any(re.fullmatch(r"[-+]?\d{1,3}", text) for text in column)
    return any("," in text or (has_whole and re.search(r"\.\d\d0$", text)) for text in column)


def has_lost_digits(text: str, *, least_exponent: int) -> bool:
    """Whether `text` is a long number cut short, as a spreadsheet makes 1.23457E+17 of an id."""
    found = _SCIENTIFIC.fullmatch(text.strip())
    if not found or (exponent := int(found[2])) < least_exponent:
        return False
    return exponent >= min(1 + len(found[1] or ""), DIGITS_IN_FLOAT)


def _date_readings(text: str) -> dict[str, datetime]:
    try:
        return _dates_in(text)
    except ValueError:  # _date_hint gives the cause
        return {}


def _dates_in(text: str) -> dict[str, datetime]:
    return _parse_date(text.translate(_AS_ASCII)) if len(text) <= LONGEST_DATE else {}


def _number_hint(text: str) -> str:
    return "Write the number that is meant, without the percent sign." if text.endswith("%") else ""


def _date_hint(text: str) -> str:
    try:
        _dates_in(text)
    except ValueError as error:
        return f"{str(error)[0].upper()}{str(error)[1:]}."
    # Spreadsheets count days from 1900 or from 1904, and the number does not say which.
    is_serial = re.fullmatch(r"\d{5}([.,]\d+)?", text)
    return "If it is a spreadsheet's count of days, format the column as dates and save again." if is_serial else ""


class LocaleFormat(NamedTuple):
    readings: Callable[[str], Mapping[str, object]]
    noun: str
    convention: str
    hint: Callable[[str], str]  # for text that has no reading
    rare: str = ""  # a convention that must be named, since a mistyped cell can fit it by chance


NUMBERS = LocaleFormat(_number_readings, "a number", "decimal", _number_hint)
DATES = LocaleFormat(_date_readings, "a whole date", "dates", _date_hint, rare=YEAR_FIRST)


def split_currency(text: str) -> tuple[str, str]:
    """The number alone, with a minus for an accountant's brackets, and its currency if it shows one."""
    found = _AT_EITHER_END.search(text)
    number = _AT_EITHER_END.sub(r"\1\4", text, count=1)
    if number.startswith("(") and number.endswith(")"):
        number = f"-{number[1:-1]}"
    if not any(map(str.isdigit, number)):
        return text, ""
    return number, (found[2] or found[3]) if found else ""


def currency_clash(currency: str, name: str, column: set[str]) -> str | None:
    """Why an amount in `currency` is not valid in this column. The currency is dropped, so it must be implied."""
    if named := next((word for word in reversed(name.upper().split("_")) if word in _CODES), None):
        return None if named in _SIGNS.get(currency, (currency,)) else f"is not in {named}"
    return f"is in a column that mixes {' and '.join(sorted(column))}" if len(column) > 1 else None
