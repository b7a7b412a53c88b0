"""Convert the cells of a column to values of its input's type."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any

from pydantic import AwareDatetime, FutureDate, FutureDatetime, NaiveDatetime, PastDate, PastDatetime

from workflow.batches.readers.locales import (
    DATES,
    DIGITS_IN_FLOAT,
    NUMBERS,
    POINT,
    LocaleFormat,
    currency_clash,
    has_lost_digits,
    split_currency,
    suggests_decimal_comma,
)
from workflow.batches.readers.table import Conventions, Shown, TextOnly, Typed
from workflow.definition.state import Field
from workflow.definition.stored_json import read_json
from workflow.definition.types import choices_of, plain_types

Reader = Callable[[str], object]

_DATE_TYPES = (date, datetime, AwareDatetime, NaiveDatetime, PastDate, FutureDate, PastDatetime, FutureDatetime)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][\d,]*)(\.\d+)?")
_LONGEST_INTEGER = 1_000  # digits
_SHORTEST_CUT_NUMBER = 8  # as an exponent; 2.5E+03 is taken to be exact


class BadCell(ValueError):
    """A cell that cannot be read as its input's type, or not until `convention` is named."""

    def __init__(self, message: str, convention: str = "") -> None:
        super().__init__(message)
        self.convention = convention


def cell_reader(field: Field[Any], column: Sequence[str], conventions: Conventions, *, separator: str) -> Reader:
    """How to read a filled cell of `column`. Validation comes later; this only parses."""
    kinds = [kind for kind in plain_types(field.annotation) if kind is not NoneType]
    texts = {cell.strip() for cell in column if not isinstance(cell, Typed)}
    if kinds == [str]:
        return lambda cell: _as_text(_with_all_digits(cell))
    if not kinds or str in kinds or Any in kinds:
        return _as_any
    if kinds[0] in (int, float, Decimal):
        units = {cell.unit for cell in column if isinstance(cell, Shown)}
        return _number_reader(field.name, kinds, texts, units, conventions.decimal, separator)
    if kinds[0] in _DATE_TYPES:
        read = _column_reader(DATES, texts, named=conventions.dates)
        is_day = kinds[0] in (date, PastDate, FutureDate)
        return lambda cell: _stored_date(cell, is_day=is_day) or read(cell)
    if choices := _choices(kinds[0]):
        return lambda cell: choices.get(cell, choices.get(_folded(cell), cell))
    return lambda cell: _as_in_json(cell.value) if isinstance(cell, Typed) else _as_structure(cell)


def _number_reader(
    name: str, kinds: list[Any], texts: set[str], units: set[str], named: str | None, separator: str
) -> Reader:
    amounts = {text: split_currency(text) for text in texts}
    currencies = ({currency for _, currency in amounts.values()} | units) - {""}
    numbers = {number for number, _ in amounts.values()}
    # 1.250 has a decimal point in a file separated by commas, unless the column or its type suggests otherwise.
    hinted = separator != "," or kinds == [int] or "€" in currencies or suggests_decimal_comma(numbers)
    read = _column_reader(NUMBERS, numbers, named=named, presumed=None if hinted else POINT)

    def read_number(cell: str) -> object:
        if float not in kinds:
            _with_all_digits(cell)
        if isinstance(cell, TextOnly):
            raise BadCell(cell.doubt)
        number, currency = (cell, cell.unit) if isinstance(cell, Shown) else split_currency(cell.strip())
        if currency and (clash := currency_clash(currency, name, currencies)):
            raise BadCell(f"{cell[:70]!r} {clash}.")
        if isinstance(cell, Typed) and isinstance(cell.value, int | Decimal) and not isinstance(cell.value, bool):
            return _as_number(Decimal(cell.value), kinds)
        return _as_number(read(number), kinds)

    return read_number


def _column_reader(
    locale_format: LocaleFormat, column: set[str], *, named: str | None, presumed: str | None = None
) -> Callable[[str], Any]:
    """A column uses one convention: the one that the user named, or one that fits all of its cells."""
    readings = {text: locale_format.readings(text) for text in column}
    fitting = [set(ways) for ways in readings.values() if ways]
    possible = set.intersection(*fitting) if fitting else set()
    if named:
        possible = {named}
    elif presumed in possible:
        possible = {presumed}
    elif possible == {locale_format.rare}:
        possible = set()

    def read(cell: str) -> Any:
        ways = readings.get(text := cell.strip(), {})
        values = list(dict.fromkeys(value for way, value in ways.items() if way in possible or not possible))
        if not values:
            why = f" ({named})." if ways else f". {locale_format.hint(text)}".rstrip()
            raise BadCell(f"{text[:70]!r} is not {locale_format.noun}{why}")
        if not named and set(ways) == {locale_format.rare}:
            raise BadCell(
                f"{text!r} is {locale_format.noun} only if it is {locale_format.rare}.", locale_format.convention
            )
        if len(values) > 1:
            meanings = " or ".join(str(value).removesuffix(" 00:00:00") for value in values)
            raise BadCell(f"{text!r} could mean {meanings}.", locale_format.convention)
        return values[0]

    return read


def _with_all_digits(cell: str) -> str:
    if isinstance(cell, Typed):
        is_cut = has_lost_digits(str(cell.value), least_exponent=DIGITS_IN_FLOAT)
    else:
        is_cut = has_lost_digits(cell, least_exponent=_SHORTEST_CUT_NUMBER)
    if is_cut:
        raise BadCell(
            f"{cell[:70]!r} is a long number that has lost its last digits. "
            "Format the column as text, and fill it in again from its source."
        )
    return cell


def _stored_date(cell: str, *, is_day: bool) -> date | None:
    """A workbook's date. An input that is a day drops a time that the cell's format does not show."""
    if not isinstance(cell, Typed) or not isinstance(cell.value, date):
        return None
    return cell.value.date() if is_day and isinstance(cell.value, datetime) and ":" not in cell else cell.value


def _as_any(cell: str) -> object:
    """For an input that takes text among other types. A number with a unit or padding stays as it is shown."""
    if not isinstance(cell, Typed):
        return str(_with_all_digits(cell))
    is_styled = isinstance(cell, Shown) and isinstance(cell.value, Decimal) and not _PLAIN_NUMBER.fullmatch(cell)
    return str(cell) if is_styled else _as_in_json(cell.value)


def _as_text(cell: str) -> str:
    if isinstance(cell, Typed) and isinstance(cell.value, dict | list):
        raise BadCell("this is a list or an object, and the input is text.")
    return str(cell)


def _as_in_json(value: object) -> object:
    if not isinstance(value, Decimal):
        return value
    number = _as_number(value, [int, float])
    return number if Decimal(repr(number)) == value else value


def _as_number(number: Decimal, kinds: list[Any]) -> object:
    if int in kinds and number.adjusted() < _LONGEST_INTEGER and number == number.to_integral_value():
        return int(number)
    return number if Decimal in kinds else float(number)


def _choices(kind: Any) -> dict[str, object]:
    values = [choice.value if isinstance(choice, Enum) else choice for choice in choices_of(kind) or ()]
    return {_folded(str(value)): value for value in values} | {str(value): value for value in values}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _as_structure(text: str) -> object:
    if not (text := text.strip()).startswith(("[", "{")):
        return text
    try:
        return read_json(text)
    except ValueError as error:
        raise BadCell(f"the cell is not valid JSON: {error}.") from error
