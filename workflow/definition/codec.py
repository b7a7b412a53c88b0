"""Converts typed values to stored JSON and back. A value is validated once, when it is stored."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from workflow.config import config
from workflow.definition.converters import (
    BYTES_AS_BASE64,
    TracedRows,
    Unstorable,
    converter_for,
    list_adapter,
    match_rows,
    same,
)
from workflow.definition.stored_json import FILE, Json, plain, split_unset, tag_of, with_unset

_WRONG_TYPE = re.compile(r"\w+_type|is_instance_of")
_CONTAINERS = (list, dict)
_JSON_TYPES = (str, int, float, *_CONTAINERS)


@dataclass(frozen=True)
class Stored:
    """JSON that is already in stored form. It is accepted in place of a value, and is not validated again."""

    json: Json


def problems_in(error: ValidationError, *, skip: int = 0) -> str:
    """Pydantic's error messages, without the invalid values."""
    return str(Unstorable.of(error, skip=skip))


class Codec:
    def __init__(self, annotation: Any) -> None:
        """Raises `Unstorable` for a type whose values cannot be read back unchanged."""
        self.annotation = annotation
        try:
            self._adapter = list_adapter(annotation, BYTES_AS_BASE64)
            self._converter = converter_for(annotation)
        except (PydanticUserError, NameError) as error:
            raise Unstorable(str(error)) from None

    def encode(self, values: list[Any]) -> list[Json]:
        """Validate and store values from a flow's code, which must already have the declared type."""
        if values and isinstance(values[0], Stored) and all(isinstance(value, Stored) for value in values):
            return [value.json for value in values]
        try:
            checked = self._adapter.validate_python(values, strict=True, by_name=True)
        except ValidationError as error:
            raise Unstorable.of(error, skip=1) from None
        return self.store(checked)

    def parse(self, value: Any) -> Any:
        """Convert an external value, such as JSON or a file's cell, to the declared type."""
        return self._parse(value, by_name=None)

    def store(self, validated: list[Any]) -> list[Json]:
        """The stored JSON of values from `parse` or `decode`."""
        limits = config()
        try:
            stored = list(map(self._converter.write, validated))
            if _deeper_than(stored, limits.max_depth):
                raise _too_deep()
            size = len(to_json(stored)) - len("[]")
        except RecursionError:
            raise _too_deep() from None
        except PydanticSerializationError as error:
            raise Unstorable(f"it cannot be stored as JSON ({error})") from None
        if size > limits.max_value_bytes:
            raise Unstorable(f"it takes {size:,} bytes, and the limit is {limits.max_value_bytes:,}")
        return stored

    def decode(self, stored: list[Json]) -> list[Any]:
        return list(map(self._converter.read, stored))

    def revise(self, stored: Json, edited: Any) -> Json:
        """What to store after an edit of `plain(stored)`. The type checks the edit. Raises `Unstorable`."""
        after = self._validated_again(stored, edited)
        try:
            before = self._validated_again(stored, _marked(plain(stored), edited))
        except Unstorable:
            before = stored  # the edit corrects a value that is no longer valid
        return _merge(stored, before, after, edited)

    def for_value(self, stored: Json) -> "Codec":
        """The codec that a form for this value is made from. It differs where the declared type says too little."""
        return self

    def stored_path(self, path: str) -> tuple[str, ...]:
        """The keys in stored JSON of a member such as `lines.*.amount_usd`. Raises `Unstorable` if there is none."""
        keys, converter = [], self._converter
        for name in path.split("."):
            if not name or (found := converter.member(name)) is None:
                raise Unstorable(f"it has no member `{path}`")
            key, converter = found
            keys.append(key)
        return tuple(keys)

    @cached_property
    def layout(self) -> dict[str, str]:
        """For each member, everything that affects how it is read: types, aliases, positions and enums' names."""
        return dict(self._converter.layout("", ()))

    def _validated_again(self, stored: Json, edited: Any) -> Json:
        try:
            return self.store([self._parse(self._converter.edited(stored, edited), by_name=True)])[0]
        except (AttributeError, LookupError, TypeError) as error:
            raise Unstorable(f"a validator of its type raised {type(error).__name__}") from None

    def _parse(self, value: Any, *, by_name: bool | None) -> Any:
        try:
            return self._adapter.validate_python([value], by_name=by_name)[0]
        except ValidationError as error:
            refusal, problems = Unstorable.of(error, skip=1), error.errors()
        # A strict type accepts text for a date, or a list for a tuple, only when it validates JSON.
        if all(_WRONG_TYPE.fullmatch(each["type"]) and type(each["input"]) in _JSON_TYPES for each in problems):
            try:
                return self._adapter.validate_json(to_json([value]), by_name=by_name)[0]
            except ValueError:
                raise refusal from None
        raise refusal


class _Edited(dict[str, Any]):
    """A copy of a stored object. Its different class makes `same` fail, so it is validated again."""


def _marked(old: Json, new: Any) -> Json:
    """`old`, marked so that it is validated in the same places as `new`."""
    if isinstance(old, dict) and isinstance(new, dict) and not same(old, new):
        return _Edited({key: _marked(member, new.get(key)) for key, member in old.items()})
    if isinstance(old, list) and isinstance(new, list):
        became = dict(zip(match_rows(old, new), new, strict=True))
        return [_marked(row, became.get(index)) for index, row in enumerate(old)]
    return old


def _merge(stored: Json, before: Json, after: Json, edited: Any) -> Json:
    """`stored` with only the changes from `before` to `after`, since a validator may alter a value on each run."""
    if same(before, after):
        return stored
    if all(isinstance(each, dict) for each in (stored, before, after)) and tag_of(after) != FILE:
        return _merge_members(stored, before, after, edited)
    if all(isinstance(each, list) for each in (stored, before, after)) and len(stored) == len(before):
        edits = edited if isinstance(edited, list) and len(edited) == len(after) else [None] * len(after)
        rows = zip(match_rows(before, edits if isinstance(edits, TracedRows) else after), after, edits, strict=True)
        return [new if at is None else _merge(stored[at], before[at], new, edit) for at, new, edit in rows]
    return after


def _merge_members(stored: Json, before: Json, after: Json, edited: Any) -> Json:
    """A member that the edit does not change stays set or unset. One that it changes is set, unless it is left out."""
    (stored, was_unset), (before, _), (after, left_out) = map(split_unset, (stored, before, after))
    if tag_of(stored) and stored.get("structure") != after.get("structure"):  # the edit gives a value of another class
        return with_unset(after, left_out)
    both = stored.keys() & before.keys()
    # The type has gained these since the value was stored. They are left out, unless the edit changes them.
    gained = {key for key in (before.keys() & after.keys()) - both if same(before[key], after[key])}
    after = {key: new for key, new in after.items() if key not in gained}
    edits = edited if isinstance(edited, dict) and not tag_of(stored) else {"value": edited}  # an edit has no tags
    merged = {
        key: _merge(stored[key], before[key], new, edits.get(key)) if key in both else new for key, new in after.items()
    }
    unchanged = {key for key in both & merged.keys() if same(merged[key], stored[key])}
    return with_unset(merged, [key for key in merged if key in (was_unset if key in unchanged else left_out)])


def _too_deep() -> Unstorable:
    return Unstorable(f"it is nested more than {config().max_depth} deep")


def _deeper_than(level: list[Json], limit: int) -> bool:
    for _ in range(limit + 1):
        containers = [split_unset(each)[0] for each in level if isinstance(each, _CONTAINERS)]
        if not containers:
            return False
        level = [part for each in containers for part in (each.values() if isinstance(each, dict) else each)]
    return True
