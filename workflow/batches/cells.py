"""From the text of a column's cells to values of its input's type."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from workflow.batches.spellings import DATES, NUMBERS, POINT, Spelling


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
    annotation: Any, column: Sequence[str], conventions: Conventions, *, decimal_comma_likely: bool
) -> Callable[[str], object]:
    """How to read a filled cell of `column`. Validation comes later; this only undoes spelling."""
    kinds = [kind for kind in plain_types(annotation) if kind is not NoneType]
    if not kinds or str in kinds or Any in kinds:
        return str
    kind = kinds[0]
    if kind in (int, float, Decimal):
        # 1.000 is in doubt only where something hints at a decimal comma.
        presumed = None if decimal_comma_likely or any("," in text for text in column) else POINT
        read_number = _one_way(NUMBERS, column, named=conventions.decimal, presumed=presumed)
        return lambda text: _as_number(read_number(text), kinds)
    if kind in (date, datetime):
        return _one_way(DATES, column, named=conventions.dates)
    if choices := _choices(kind):
        return lambda text: choices.get(text, choices.get(text.strip().casefold(), text))
    return _as_structure


def _one_way(
    spelling: Spelling, column: Sequence[str], *, named: str | None, presumed: str | None = None
) -> Callable[[str], Any]:
    """A column keeps to one convention: the one that the user named, or the one that any of its cells requires."""
    readings = {text: spelling.readings(text.strip()) for text in set(column)}
    required = {convention for ways in readings.values() if len(ways) == 1 for convention in ways}
    shown = min(required) if len(required) == 1 else None
    chosen = named or (shown if required else presumed)

    def read(text: str) -> Any:
        values = list(dict.fromkeys(value for way, value in readings[text].items() if chosen in (None, way)))
        if not values:
            raise BadCell(f"{text[:70]!r} is not {spelling.noun}" + (f" ({chosen})." if readings[text] else "."))
        if len(values) > 1:
            first, second = (str(value).removesuffix(" 00:00:00") for value in values)
            raise BadCell(f"{text!r} could mean {first} or {second}. Say which with {spelling.remedy}.")
        return values[0]

    return read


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
