"""From the text of a column's cells to values of its input's type."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from workflow.batches.spellings import COMMA, POINT, date_readings, number_readings


class BadCell(ValueError):
    """A cell that cannot be read as its input's type."""


@dataclass(frozen=True)
class Conventions:
    """What the user says of a file that does not show it."""

    encoding: str = "utf-8"
    decimal: str | None = None
    dates: str | None = None


def plain_types(annotation: Any) -> list[Any]:
    """The alternatives that `annotation` allows, without their constraints."""
    if get_origin(annotation) is Annotated:
        return plain_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [plain for member in get_args(annotation) for plain in plain_types(member)]
    return [annotation]


def cell_reader(
    annotation: Any, column: Iterable[str], conventions: Conventions, *, decimal_comma_likely: bool
) -> Callable[[str], object]:
    """How to read a filled cell of `column`. Validation comes later; this only undoes spelling."""
    kinds = [kind for kind in plain_types(annotation) if kind is not NoneType]
    if not kinds or str in kinds or Any in kinds:
        return str
    kind = kinds[0]
    if kind in (int, float, Decimal):
        spelling = _Spelling(number_readings, "a number", f"--decimal {POINT} or --decimal {COMMA}")
        spelling.settle(column, conventions.decimal, usual=None if decimal_comma_likely else _point_if_plain)
        return lambda text: _as_number(spelling.read(text), kinds)
    if kind in (date, datetime):
        spelling = _Spelling(date_readings, "a whole date", "--dates day-first or --dates month-first")
        spelling.settle(column, conventions.dates)
        return spelling.read
    if choices := _choices(kind):
        return lambda text: choices.get(text, choices.get(text.strip().casefold(), text))
    return _as_structure


class _Spelling:
    """A column keeps to one convention: the one the user named, or the one that any of its cells requires."""

    def __init__(self, readings: Callable[[str], Mapping[str, Any]], noun: str, remedy: str) -> None:
        self._readings, self._noun, self._remedy = readings, noun, remedy

    def settle(
        self, column: Iterable[str], named: str | None, usual: Callable[[str], str | None] | None = None
    ) -> None:
        self._known = {text: self._readings(text.strip()) for text in column}
        required = {next(iter(readings)) for readings in self._known.values() if len(readings) == 1}
        self._convention = named or (next(iter(required)) if len(required) == 1 else None)
        self._usual = None if required else usual

    def read(self, text: str) -> Any:
        readings = self._known[text]
        if convention := self._convention or (self._usual and self._usual(text)):
            readings = {name: value for name, value in readings.items() if name == convention}
        values = list(dict.fromkeys(readings.values()))
        if not values:
            raise BadCell(f"{text[:70]!r} is not {self._noun}" + (f" ({convention})." if self._known[text] else "."))
        if len(values) > 1:
            first, second = (str(value).removesuffix(" 00:00:00") for value in values)
            raise BadCell(f"{text!r} could mean {first} or {second}. Say which with {self._remedy}.")
        return values[0]


def _point_if_plain(text: str) -> str | None:
    return None if "," in text else POINT


def _as_number(number: Decimal, kinds: list[Any]) -> object:
    if int in kinds and number == number.to_integral_value():
        return int(number)
    return number if Decimal in kinds else float(number)


def _choices(kind: Any) -> dict[str, object]:
    if get_origin(kind) is Literal:
        values = get_args(kind)
    elif isinstance(kind, type) and issubclass(kind, Enum):
        values = tuple(member.value for member in kind)
    else:
        return {}
    return {str(value).casefold(): value for value in values} | {str(value): value for value in values}


def _as_structure(text: str) -> object:
    if not (text := text.strip()).startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadCell(f"the cell is not valid JSON: {error}.") from error
