"""The ways to read a number, an amount or a date that people spell differently from place to place."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from workflow.batches.readers.dates import YEAR_FIRST, date_readings

POINT, COMMA = "point", "comma"


def _number_pattern(mark: str, group: str) -> re.Pattern[str]:
    gap = f"[{group} '\u2019\xa0\u202f]"
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{2,3}})*{gap}\d{{3}}"  # groups of two are India's
    return re.compile(rf"[-+]?(?:\d*|{grouped})(?:[{mark}]\d*)?(?:[eE][-+]?\d{{1,3}})?")


_NUMBERS = {POINT: (_number_pattern(".", ","), "."), COMMA: (_number_pattern(",", "."), ",")}
_SCIENTIFIC = re.compile(r"[-+]?\d(?:[.,](\d+))?[eE]\+(\d{1,3})")
DIGITS_IN_FLOAT = 15
LONGEST = 64
LONGEST_DATE = 100
# The minus sign, the en dash and full-width forms. NFKC would go further, and make 102 of ten squared.
_AS_ASCII = {0x2212: "-", 0x2013: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}}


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


def suggests_decimal_comma(column: set[str]) -> bool:
    """A comma does. So does 1.250 beside 950, since with a decimal point they would be 1.25, or 950.000."""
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
    return date_readings(text.translate(_AS_ASCII)) if len(text) <= LONGEST_DATE else {}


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


class Spelling(NamedTuple):
    readings: Callable[[str], Mapping[str, object]]
    noun: str
    convention: str
    hint: Callable[[str], str]  # for text that has no reading
    rare: str = ""  # a convention that must be named, since a mistyped cell can fit it by chance


NUMBERS = Spelling(_number_readings, "a number", "decimal", _number_hint)
DATES = Spelling(_date_readings, "a whole date", "dates", _date_hint, rare=YEAR_FIRST)


_CODES = ("USD", "EUR", "GBP", "JPY", "INR", "CHF", "CAD", "AUD")
_SIGNS = {"$": ("USD", "CAD", "AUD"), "€": ("EUR",), "£": ("GBP",), "¥": ("JPY",), "₹": ("INR",)}
_CURRENCY = "|".join([*_CODES, *map(re.escape, _SIGNS)])
_AT_EITHER_END = re.compile(rf"^([-+(]?)\s?({_CURRENCY})\s?|\s?({_CURRENCY})(\)?)$")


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
    """Why an amount in `currency` cannot stand in this input's column. The sign is dropped, so it must say nothing."""
    named = name.rpartition("_")[2].upper()
    if named in _CODES:
        return None if named in _SIGNS.get(currency, (currency,)) else f"is not in {named}"
    return f"is in a column that mixes {' and '.join(sorted(column))}" if len(column) > 1 else None
