"""The changes to a type that leave its stored values reading as before. Each is found by its path in the layout."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pydantic_core import to_json

from workflow.definition.converters import (
    Collection,
    Converter,
    Dictionary,
    Member,
    Record,
    Scalar,
    Serialized,
    Union,
    Unstorable,
    _Alias,
    _is_literal,
    converter_for,
)

STORED_AS, MAY_BE_NONE = " (stored as)", " (may be None)"
_LEFT_OUT = "left out"  # in place of the default of a TypedDict's optional key


@dataclass
class Widenings:
    """Where a type may have grown since a value was stored.

    No place inside a union of several types is one: the structure of its members tells which of them was stored.
    """

    defaults: dict[str, str] = field(default_factory=dict)  # members that a stored value may lack, as stored JSON
    choices: dict[str, str] = field(default_factory=dict)  # enums and literals, to what separates their choices
    optional: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, annotation: Any) -> "Widenings":
        found = cls()
        for path, converter in _reachable(converter_for(annotation), "", ()):
            if isinstance(converter, Union) and converter.is_optional:
                found.optional.add(path + MAY_BE_NONE)
            elif isinstance(converter, Scalar) and _is_literal(converter):
                found.choices[path] = " | "
            elif isinstance(converter, Scalar) and _is_enum(converter.annotation):
                found.choices[path] = ", "
            elif type(converter) is Record and _may_gain_members(converter):
                defaults = {f"{path}.{each.name}": _fixed_default(converter, each) for each in converter.members}
                found.defaults |= {member: default for member, default in defaults.items() if default is not None}
        return found

    def allows(self, path: str, was: str | None, now: str | None) -> bool:
        """Whether an entry of the layout may change in this way. Members are judged by `defaults`."""
        if was is None:
            return path in self.optional
        separator = self.choices.get(path)
        return bool(separator and now and set(was.split(separator)) <= set(now.split(separator)))


def added_members(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The paths of the members that only the new layout has, without the members inside those."""
    added = [path.removesuffix(STORED_AS) for path in new if path.endswith(STORED_AS) and path not in old]
    return [path for path in added if not any(other != path and is_within(path, other) for other in added)]


def is_within(path: str, member: str) -> bool:
    return path == member or path.startswith((f"{member}.", f"{member} ", f"{member}("))


def _reachable(converter: Converter, path: str, within: tuple[Converter, ...]) -> Iterator[tuple[str, Converter]]:
    if converter in within:
        return
    yield path, converter
    for suffix, inner in _inner(converter):
        yield from _reachable(inner, path + suffix, (*within, converter))


def _inner(converter: Converter) -> list[tuple[str, Converter]]:
    match converter:
        case Collection():
            return [(".*", converter.item)]
        case Dictionary():
            return [(".*", converter.value)]
        case Record():
            return [(f".{member.name}", member.converter) for member in converter.members]
        case Union() if len(converter.options) == 1:
            return [("", converter.options[0])]
        case Serialized():
            return [("", converter.exact)]
        case _Alias():
            return [("", converter.target)]
    return []


def _is_enum(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Enum)


def _may_gain_members(record: Record) -> bool:
    """An extra member may already have the new name, and an instance of a subclass is stored with its structure."""
    return record.extra is None and not record.cls.__subclasses__()


def _fixed_default(record: Record, member: Member) -> str | None:
    """None if there is no default, or if a factory may give another one each time."""
    info = member.info
    if member.name in getattr(record.cls, "__optional_keys__", ()):
        return _LEFT_OUT
    if info.is_required() or info.default_factory_takes_validated_data:
        return None
    default = info.get_default(call_default_factory=True)
    if info.default_factory and not (isinstance(default, Sized) and not default):
        return None
    try:
        return to_json(member.write(default)).decode()
    except Unstorable:
        return None
