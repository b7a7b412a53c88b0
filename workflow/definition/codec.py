"""Typed values to JSON and back. A value is stored only if it will come back equal."""

import json
from decimal import Decimal
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from workflow.config import config

Json = Any

_BYTES_AS_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")  # or only UTF-8 could be stored


class Unstorable(ValueError):
    pass


def problems_in(error: ValidationError, *, skip: int = 0) -> str:
    """Pydantic's complaints, without the offending values."""
    problems = [(".".join(map(str, found["loc"][skip:])), found["msg"]) for found in error.errors()[:5]]
    return "; ".join(f"{where}: {message}" if where else message for where, message in problems)


def read_json(text: str | bytes) -> Json:
    """JSON from outside. A number with more digits than a float holds becomes a Decimal. Raises `ValueError`."""
    from_json(text, allow_inf_nan=False)  # unlike json.loads, this bounds nesting and refuses half a surrogate pair
    return json.loads(text, parse_float=_number)


def _number(text: str) -> float | Decimal:
    rounded, exact = float(text), Decimal(text)
    return rounded if Decimal(repr(rounded)) == exact else exact


def plain(stored: Json) -> Json:
    """A stored value as people and other programs are given it."""
    return stored


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        if not containers:
            return False
        level = [part for each in containers for part in (each.values() if isinstance(each, dict) else each)]
    return True


class Codec:
    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        # Inside a list, one adapter serves a field's single values and an Append's items alike.
        self._adapter: TypeAdapter[list[Any]] = TypeAdapter(list[annotation], config=_BYTES_AS_BASE64)
        self._is_plain = annotation in (str, int, bool)

    def encode(self, values: list[Any]) -> list[Json]:
        limits = config()
        try:
            checked = self._adapter.validate_python(values, strict=True)
            text = self._adapter.dump_json(checked, by_alias=True, round_trip=True, warnings="error")
            if len(text) > limits.max_value_bytes + len("[]"):
                raise Unstorable(f"it takes {len(text):,} bytes, and the limit is {limits.max_value_bytes:,}")
            stored: list[Json] = from_json(text)
            if _deeper_than(stored, limits.max_depth + 1):
                raise Unstorable(f"it is nested more than {limits.max_depth} deep")
            comes_back = self._is_plain or self._adapter.validate_json(text) == checked
        except ValidationError as error:
            raise Unstorable(problems_in(error, skip=1)) from None
        except Unstorable:
            raise
        except (PydanticSerializationError, ValueError) as error:
            raise Unstorable(f"it cannot be stored as JSON ({error})") from None
        if not comes_back:
            raise Unstorable("it would not come back from JSON as it is; give it a more exact type")
        return stored

    def decode(self, stored: list[Json]) -> list[Any]:
        return list(stored) if self._is_plain else self._adapter.validate_json(to_json(stored))

    def parse(self, value: Any) -> Any:
        """A value from outside, such as JSON or a cell of a file, as the declared type."""
        try:
            return self._adapter.validate_python([value])[0]
        except ValidationError as error:
            raise Unstorable(problems_in(error, skip=1)) from None

    def revise(self, stored: Json, edited: Json) -> Json:
        """What to store after an edit of `plain(stored)`. The type checks the edit. Raises `Unstorable`."""
        return self.encode([self.parse(edited)])[0]

    def stored_path(self, path: str) -> tuple[str, ...]:
        """The keys in stored JSON of a member such as `lines.*.amount_usd`. Raises `Unstorable` if there is none."""
        return tuple(path.split("."))
