"""The ways to read a number or a date that people spell differently from place to place."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from dateutil import parser

POINT, COMMA = "point", "comma"
DAY_FIRST, MONTH_FIRST = "day-first", "month-first"


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    gap = f"[{group} '\u2019\xa0\u202f]"
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{2,3}})*{gap}\d{{3}}"  # groups of two are India's
    return re.compile(rf"[-+]?(?:\d*|{grouped})(?:[{mark}]\d*)?(?:[eE][-+]?\d{{1,3}})?")


_NUMBERS = {POINT: (_number_pattern(".", ","), "."), COMMA: (_number_pattern(",", "."), ",")}
LONGEST = 64
# The minus sign and full-width forms. NFKC would go further, and make 102 of ten squared.
_AS_ASCII = {0x2212: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}}


def _number_readings(text: str) -> dict[str, Decimal]:
    """What `text` means under each decimal mark that it fits."""
    text = text.translate(_AS_ASCII)
    if text.endswith("-"):  # as ledgers print a debit
        text = f"-{text[:-1]}"
    readings = {}
    for convention, (pattern, mark) in _NUMBERS.items():
        if len(text) <= LONGEST and pattern.fullmatch(text):
            with suppress(ArithmeticError):
                readings[convention] = Decimal(re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, "."))
    return readings


def _date_readings(text: str) -> dict[str, datetime]:
    """What `text` means under each order of day and month that it fits."""
    text = text.translate(_AS_ASCII)
    with suppress(ValueError):
        return dict.fromkeys((DAY_FIRST, MONTH_FIRST), datetime.fromisoformat(text))
    if len(text) > LONGEST or text.isdigit():
        return {}
    numbers = re.match(r"(\d{1,2})[-./ ]+(\d{1,2})[-./ ]+\d", text)
    readings = {}
    for convention in (DAY_FIRST, MONTH_FIRST):
        moment = _parse(text, day_first=bool(numbers) and convention == DAY_FIRST)
        # dateutil swaps day and month unasked when it must, which here means that the order does not fit.
        if moment and (not numbers or moment.day == int(numbers[1 if convention == DAY_FIRST else 2])):
            readings[convention] = moment
    return readings


def _parse(text: str, *, day_first: bool) -> datetime | None:
    try:
        # dateutil fills in what is missing from its default. Two defaults give two answers when it has.
        first, second = (
            parser.parse(text, dayfirst=day_first, default=default, tzinfos=_known_offset)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
    except (ValueError, OverflowError):
        return None
    return first if first == second else None


def _known_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may stand for several time zones")
    return offset


def _number_hint(text: str) -> str:
    return "Write the number that is meant, without the percent sign." if text.endswith("%") else ""


def _date_hint(text: str) -> str:
    # Spreadsheets count days from 1900 or from 1904, and the number does not say which.
    is_serial = re.fullmatch(r"\d{5}([.,]\d+)?", text)
    return "If it is a spreadsheet's count of days, format the column as dates and save again." if is_serial else ""


class Spelling(NamedTuple):
    readings: Callable[[str], Mapping[str, object]]
    noun: str
    convention: str
    hint: Callable[[str], str]  # for text that has no reading


NUMBERS = Spelling(_number_readings, "a number", "decimal", _number_hint)
DATES = Spelling(_date_readings, "a whole date", "dates", _date_hint)
