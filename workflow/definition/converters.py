"""One converter for each kind of type. It writes a value as JSON and reads the same value back.

Reading runs none of the type's validators, so the result does not depend on when it is read. Writing runs none of its
serializers, so the stored and displayed value is the real one.
"""

from __future__ import annotations

import copy
import dataclasses
import datetime as dt
import inspect
import math
import re
import sys
import types
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache, cached_property
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

import annotated_types
import pydantic
from pydantic import BaseModel, ConfigDict, RootModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, PydanticUndefined, from_json, to_json
from typing_extensions import get_type_hints, is_typeddict
from typing_inspection import typing_objects

from workflow.definition.attachments import Attachment, Holding, InlineFile, from_stored, to_stored
from workflow.definition.stored_json import FILE, HTTP_URL, TAG, Json, plain, split_unset, tag_of, tagged, with_unset
from workflow.definition.types import describe
from workflow.signing.canonical import digest_of, sha256, source_digest

Location = tuple[str | int, ...]
Config = Mapping[str, Any]
Layout = Iterator[tuple[str, str]]  # a member's path, and a fact that affects how it is read

BYTES_AS_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")  # the default accepts only UTF-8
NEW: Any = object()  # marks a member with no stored value, such as one that an edit adds

# The settings of a model that change the JSON of its members.
_JSON_SETTINGS = ("ser_json_bytes", "val_json_bytes", "ser_json_timedelta", "ser_json_temporal", "val_temporal_unit")
_VALIDATORS = (pydantic.AfterValidator, pydantic.BeforeValidator, pydantic.WrapValidator, pydantic.PlainValidator)
_SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
_NOT_DATA = (abc.Callable, abc.Iterable, abc.Iterator, abc.Generator, type)
_UNCONSTRAINED: dict[Any, type] = {
    **dict.fromkeys([pydantic.AwareDatetime, pydantic.NaiveDatetime], dt.datetime),
    **dict.fromkeys([pydantic.FutureDatetime, pydantic.PastDatetime], dt.datetime),
    **dict.fromkeys([pydantic.FutureDate, pydantic.PastDate], dt.date),
}
_COLLECTIONS: dict[Any, type] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, deque)},
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_MAPPINGS: dict[Any, type] = {
    **{cls: cls for cls in (dict, OrderedDict, defaultdict, Counter)},
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}
# What a value under `Any` may be, beyond JSON's own types. These names are part of the stored format.
_SCALARS: dict[str, type] = {
    "datetime": dt.datetime,
    "date": dt.date,
    "time": dt.time,
    "timedelta": dt.timedelta,
    "decimal": Decimal,
    "fraction": Fraction,
    "float": float,
    "complex": complex,
    "uuid": UUID,
    "bytes": bytes,
    "path": Path,
    "posix_path": PurePosixPath,
    "http_url": pydantic.HttpUrl,
    "url": pydantic.AnyUrl,
    "ipv4": IPv4Address,
    "ipv6": IPv6Address,
}
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}

_instance_converters: dict[tuple[str, str], Converter] = {}  # by class name and structure


class Unstorable(ValueError):
    """A type or a value that cannot be stored. `problems` has a message for each invalid member."""

    def __init__(self, problems: str | Mapping[Location, str]) -> None:
        self.problems = {(): problems} if isinstance(problems, str) else dict(problems)
        some = [(".".join(map(str, at)), message) for at, message in list(self.problems.items())[:5]]
        super().__init__("; ".join(f"{where}: {message}" if where else message for where, message in some))

    @classmethod
    def of(cls, error: ValidationError, *, skip: int = 0) -> Unstorable:
        """Pydantic's error messages, without the invalid values."""
        return cls({found["loc"][skip:]: found["msg"] for found in error.errors()})

    def within(self, key: str | int) -> Unstorable:
        return Unstorable({(key, *at): message for at, message in self.problems.items()})


def same(ours: object, theirs: object) -> bool:
    """Like `==`, but time zones and decimal scale must match, and a NaN or an ambiguous local time equals itself."""
    if type(ours) is not type(theirs) and {type(ours), type(theirs)} != {dict, Holding}:
        return False
    if isinstance(ours, float | complex | Decimal):
        return repr(ours) == repr(theirs)
    if isinstance(ours, dt.datetime | dt.time) and isinstance(theirs, dt.datetime | dt.time):
        return bool(_write_time(ours) == _write_time(theirs))
    parts, others = _parts(ours), _parts(theirs)
    if parts is None or others is None:
        return bool(ours == theirs)
    return len(parts) == len(others) and all(map(same, parts, others))


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, BaseModel):
        return [*(value.__dict__.get(name) for name in type(value).model_fields), value.model_extra]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return list(value) if isinstance(value, list | tuple | deque) else None


def _write_time(value: dt.datetime | dt.time) -> Json:
    zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)  # zoneinfo's name, or pytz's
    if found := re.fullmatch(r"tzfile\('(?:.*/zoneinfo/)?([^/].*)'\)", repr(value.tzinfo)):  # dateutil's
        zone = found[1]
    fold = value.fold if zone or value.tzinfo is None else 0
    return tagged("time" if isinstance(value, dt.time) else "datetime", value.isoformat(), zone=zone, fold=fold)


def _read_time(stored: Json) -> dt.datetime | dt.time:
    value = (dt.time if stored[TAG] == "time" else dt.datetime).fromisoformat(stored["value"])
    zone = ZoneInfo(stored["zone"]) if "zone" in stored else value.tzinfo
    return value.replace(tzinfo=zone, fold=stored.get("fold", 0))


class Converter:
    annotation: Any

    def write(self, value: Any) -> Json:
        """Raises `Unstorable` for a value of another type."""
        raise NotImplementedError

    def read(self, stored: Json) -> Any:
        if isinstance(stored, dict) and tag_of(stored) == "any":
            return ANYTHING.read(stored["value"])
        return self._read(stored)

    def _read(self, stored: Json) -> Any:
        raise NotImplementedError

    def could_have_written(self, stored: Json) -> bool:
        """Whether the outer level of `stored` has the form that `write` produces."""
        return True

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        yield path, describe(self.annotation)

    def member(self, name: str) -> tuple[str, Converter] | None:
        """The stored key and the converter of the member with this name or alias. `*` stands for each item."""
        return None

    def edited(self, stored: Json, edit: Json) -> Any:
        """An edited copy of `plain(stored)` as input for pydantic, with what is unchanged as it was stored."""
        return self.read(stored) if _is_unchanged(stored, edit) else edit

    @cached_property
    def structure(self) -> str:
        return digest_of(dict(self.layout("", ())))[:16]


def _type_tag(stored: Json) -> str | None:
    """The tag of a stored value, unless all it lists is a model's unset members."""
    return tag_of(split_unset(stored)[0])


def _is_unchanged(stored: Json, edit: Json) -> bool:
    return stored is not NEW and same(plain(stored), edit)


def _at_key(key: str | int, convert: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return convert(*arguments)
    except Unstorable as error:
        raise error.within(key) from None


def _require(value: object, cls: type) -> None:
    if not isinstance(value, cls):
        raise Unstorable(f"it should be a {cls.__name__}, and is a {type(value).__name__}")


class Scalar(Converter):
    """A type without members, which pydantic writes and reads."""

    def __init__(self, annotation: Any, config: Config) -> None:
        self.annotation = annotation
        self.settings = {name: config[name] for name in _JSON_SETTINGS if name in config}
        settings = typing.cast(ConfigDict, {"allow_inf_nan": True, **self.settings})
        self.adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=settings)
        self._native = annotation if annotation in (str, int, bool, types.NoneType) else None

    def write(self, value: Any) -> Json:
        if type(value) is self._native:
            return value
        try:
            checked = self.adapter.validate_python(value, strict=True)
        except ValidationError as error:
            raise Unstorable.of(error) from None
        value = checked if checked == value else value  # 1 for a float is 1.0
        stored = self._as_json(value)
        if stored is not NEW and same(self._or_new(stored), value):
            return stored
        return tagged("any", ANYTHING.write(value))

    def _read(self, stored: Json) -> Any:
        return stored if type(stored) is self._native else self.adapter.validate_json(to_json(stored))

    def could_have_written(self, stored: Json) -> bool:
        if self._native:
            return type(stored) is self._native
        return (value := self._or_new(stored)) is not NEW and same(self._as_json(value), stored)

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        if isinstance(self.annotation, type) and issubclass(self.annotation, Enum):
            yield path, ", ".join(sorted(f"{each.name}={each.value!r}" for each in self.annotation))
            return
        is_set = self.annotation in (bytes, dt.datetime, dt.date, dt.time, dt.timedelta)
        settings = sorted(f"{name}={value}" for name, value in self.settings.items() if is_set)
        yield path, ", ".join([describe(self.annotation), *settings])

    def _as_json(self, value: Any) -> Json:
        try:
            return from_json(self.adapter.dump_json(value, round_trip=True, warnings="error"))
        except PydanticSerializationError:
            return NEW

    def _or_new(self, stored: Json) -> Any:
        try:
            return self._read(stored)
        except ValidationError:
            return NEW


class Anything(Converter):
    """`Any`: the value's own type decides, and a tag names it."""

    annotation = Any

    def write(self, value: Any) -> Json:
        if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, Enum) or _is_record(type(value)):
            return _write_instance(value)
        if isinstance(value, dict):
            return self._mapping.write(value)
        if isinstance(value, dt.datetime | dt.time):
            return _write_time(value)
        if isinstance(value, str | int):
            return str.__str__(value) if isinstance(value, str) else int(value)
        return self._write_other(value)

    def _write_other(self, value: Any) -> Json:
        if isinstance(value, Attachment):
            return to_stored(value)
        for kind, cls in _CONTAINERS.items():
            if isinstance(value, cls):
                items = Collection(cls, cls, self).write(value)
                return items if cls is list else tagged(kind, items)
        for kind, cls in _SCALARS.items():
            if isinstance(value, cls):
                is_number = cls in (float, complex)
                return tagged(
                    kind, str(cls(value)) if is_number else _scalar(cls).adapter.dump_python(value, mode="json")
                )
        raise Unstorable(f"a {type(value).__name__} cannot be stored without a declared type")

    def _read(self, stored: Json) -> Any:
        kind = tag_of(stored)
        if kind is None or kind == "pairs":
            if isinstance(stored, list):
                return [self.read(item) for item in stored]
            return self._mapping.read(stored) if isinstance(stored, dict) else stored
        if kind == "instance":
            return _instance_converter(stored).read(stored["value"])
        if kind in ("datetime", "time", FILE):
            return from_stored(stored) if kind == FILE else _read_time(stored)
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(self.read, stored["value"]))
        cls = _SCALARS[kind]
        return cls(stored["value"]) if cls in (float, complex) else _scalar(cls).read(stored["value"])

    def member(self, name: str) -> tuple[str, Converter] | None:
        return name, self

    def edited(self, stored: Json, edit: Json) -> Any:
        if _is_unchanged(stored, edit) or not isinstance(edit, dict | list):
            return _like_stored(stored, super().edited(stored, edit))
        if tag_of(stored) == "instance":
            return _validated(_instance_converter(stored), stored["value"], edit)
        if isinstance(edit, dict):
            return self._mapping.edited(stored, edit)
        cls = _CONTAINERS.get(tag_of(stored) or "", list)
        return cls(Collection(cls, cls, self).edited(stored, edit))

    @cached_property
    def _mapping(self) -> Converter:
        return Dictionary(dict, dict, self, self)


ANYTHING = Anything()


@cache
def _scalar(cls: type) -> Scalar:
    return Scalar(cls, BYTES_AS_BASE64)


def _like_stored(stored: Json, edit: Any) -> Any:
    """JSON gives a Decimal or a date as text. Where the type allows both, an edit stays what the value was."""
    if isinstance(edit, str) and (kind := tag_of(stored)) in ("decimal", "date", "datetime", "uuid"):
        value = _scalar(_SCALARS[kind])._or_new(edit)
        return edit if value is NEW else value
    return edit


class Collection(Converter):
    def __init__(self, annotation: Any, cls: type, item: Converter) -> None:
        self.annotation, self.cls, self.item = annotation, cls, item

    def write(self, value: Any) -> Json:
        _require(value, get_origin(self.annotation) or self.annotation)
        items = [_at_key(index, self.item.write, item) for index, item in enumerate(value)]
        if isinstance(value, abc.Set):
            items.sort(key=to_json)  # a set's order differs from one process to the next
        # A Sequence may be a tuple.
        kind = next((kind for kind, cls in _CONTAINERS.items() if type(value) is cls), None)
        return tagged(kind, items) if kind and type(value) is not self.cls else items

    def _read(self, stored: Json) -> Any:
        kind = tag_of(stored)
        return _CONTAINERS.get(kind or "", self.cls)(map(self.item.read, stored["value"] if kind else stored))

    def could_have_written(self, stored: Json) -> bool:
        return isinstance(stored, list)

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        yield path, self.cls.__name__
        yield from self.item.layout(f"{path}.*", within)

    def member(self, name: str) -> tuple[str, Converter] | None:
        return (name, self.item) if name == "*" else None

    def edited(self, stored: Json, edit: Json) -> Any:
        if not isinstance(edit, list):
            return edit
        while tag_of(stored):
            stored = stored["value"]
        before = stored if isinstance(stored, list) else []
        sources = [NEW if index is None else before[index] for index in match_rows(plain(before), edit)]
        return [_at_key(index, self.item.edited, *pair) for index, pair in enumerate(zip(sources, edit, strict=True))]


class TracedRows(list[Any]):
    """An edited list whose editor knows where each row comes from."""

    def __init__(self, rows: abc.Iterable[Any], sources: list[int | None]) -> None:
        super().__init__(rows)
        self.sources = sources


def match_rows(before: list[Json], after: list[Json]) -> list[int | None]:
    """For each row of `after`, the index of the row of `before` that it comes from."""
    if isinstance(after, TracedRows):
        return [at if at is not None and at < len(before) else None for at in after.sources]
    unused: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, row in enumerate(before):
        unused[repr(row)].append(index)
    sources = [alike.popleft() if (alike := unused.get(repr(row))) else None for row in after]
    left = sorted(index for alike in unused.values() for index in alike)
    changed = [position for position, source in enumerate(sources) if source is None]
    in_order = len(left) == len(changed)
    for position in changed[: len(left)]:
        source = left[0] if in_order else max(left, key=lambda index: _in_common(before[index], after[position]))
        sources[position] = source
        left.remove(source)
    return sources


def _in_common(ours: Json, theirs: Json) -> int:
    both = isinstance(ours, dict) and isinstance(theirs, dict)
    return sum(theirs.get(key, NEW) == member for key, member in ours.items()) if both else 0


class Dictionary(Converter):
    def __init__(self, annotation: Any, cls: type, key: Converter, value: Converter) -> None:
        self.annotation, self.cls, self.key, self.value = annotation, cls, key, value

    def write(self, value: Any) -> Json:
        _require(value, abc.Mapping)
        # A key may be content, so errors give its position.
        pairs = [
            [_at_key(index, self.key.write, key), _at_key(index, self.value.write, member)]
            for index, (key, member) in enumerate(value.items())
        ]
        texts = [self._as_text(stored, key) for (stored, _), key in zip(pairs, value, strict=True)]
        if None in texts or TAG in texts:
            return tagged("pairs", pairs)
        return {text: member for text, (_, member) in zip(texts, pairs, strict=True)}

    def _as_text(self, stored: Json, key: Any) -> str | None:
        if isinstance(self.key, WebAddress):
            return str(stored["value"])
        if isinstance(stored, str | dict | list):
            return stored if isinstance(stored, str) else None
        text = to_json(stored).decode()
        return text if isinstance(self.key, Scalar) and same(self.key._or_new(text), key) else None

    def _read(self, stored: Json) -> Any:
        if tag_of(stored) == "pairs":
            return self._of({self.key.read(key): self.value.read(member) for key, member in stored["value"]})
        return self._of({self.key.read(key): self.value.read(member) for key, member in stored.items()})

    def _of(self, members: dict[Any, Any]) -> Any:
        if self.cls is defaultdict:
            return defaultdict(get_origin(self.value.annotation) or self.value.annotation, members)
        return members if self.cls is dict else self.cls(members)

    def could_have_written(self, stored: Json) -> bool:
        return isinstance(stored, dict)

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        yield path, self.cls.__name__
        yield from self.key.layout(f"{path}.(key)", within)
        yield from self.value.layout(f"{path}.*", within)

    def member(self, name: str) -> tuple[str, Converter] | None:
        return name, self.value

    def edited(self, stored: Json, edit: Json) -> Any:
        if tag_of(stored) or not isinstance(edit, dict):
            return super().edited(stored, edit)
        before = stored if isinstance(stored, dict) else {}
        return {key: _at_key(key, self.value.edited, before.get(key, NEW), member) for key, member in edit.items()}


class Member(NamedTuple):
    name: str
    key: str  # in stored JSON
    converter: Converter
    info: FieldInfo
    any_type: bool  # a validator or a setting may leave a value of another type in it
    constraints: TypeAdapter[Any] | None

    @property
    def input_key(self) -> str:
        return self.info.validation_alias if isinstance(self.info.validation_alias, str) else self.name

    def write(self, value: Any) -> Json:
        is_default = self.info.default is not PydanticUndefined and same(value, self.info.default)
        try:
            stored = self.converter.write(value)
            # Assignment and `model_copy` check nothing.
            if self.constraints and value is not None and not is_default:
                self.constraints.validate_python(value)
        except ValidationError as error:
            raise Unstorable.of(error).within(self.name) from None
        except Unstorable as error:
            # Pydantic does not check defaults either: `fee: Decimal = 0` leaves an int.
            if not (is_default or self.any_type or (self.info.default_factory and _is_blank(value))):
                raise error.within(self.name) from None
            return tagged("any", _at_key(self.name, ANYTHING.write, value))
        return stored

    def is_left_out(self, value: Any) -> bool:
        return bool(self.info.exclude_if and same(value, self.info.default) and self.info.exclude_if(value))


def _is_blank(value: Any) -> bool:
    return isinstance(value, abc.Sized | int | float) and not value


class Record(Converter):
    """A model, a dataclass or a TypedDict."""

    members: list[Member]  # set after construction, since a member may refer to this type
    extra: Converter | None = None

    def __init__(self, annotation: Any) -> None:
        self.annotation, self.cls = annotation, get_origin(annotation) or annotation
        self._is_dict = is_typeddict(self.cls)

    def write(self, value: Any) -> Json:
        stored = self._write_members(value)
        if tag_of(stored) or not isinstance(value, BaseModel):
            return stored
        unset = (member.key for member in self.members if member.name not in value.model_fields_set)
        return with_unset(stored, [key for key in unset if key in stored])

    def _write_members(self, value: Any) -> Json:
        _require(value, dict if self._is_dict else _generic_origin(self.cls))
        if not self._is_dict and type(value) not in (self.cls, _generic_origin(self.cls)):
            return _write_instance(value)
        values = dict(value) if self._is_dict else self._values_of(value)
        stored = {}
        for member in self.members:
            if member.name not in values:
                if not self._is_dict:
                    raise Unstorable({(member.name,): "it has no value"})
            elif not member.is_left_out(given := values.pop(member.name)):
                stored[member.key] = member.write(given)
        if values and not self.extra:
            raise Unstorable("it has a member that its type does not declare")
        if stored.keys() & values.keys() or TAG in values:
            raise Unstorable("an extra member has a name that is taken")
        return stored | (Dictionary(dict, dict, ANYTHING, self.extra).write(values) if values and self.extra else {})

    def _values_of(self, value: Any) -> dict[str, Any]:
        if isinstance(value, BaseModel):
            declared = {each.name: value.__dict__[each.name] for each in self.members if each.name in value.__dict__}
            return (value.model_extra or {}) | declared
        return {each.name: getattr(value, each.name) for each in self.members if hasattr(value, each.name)}

    def _read(self, stored: Json) -> Any:
        if tag_of(stored) == "instance":
            return _instance_converter(stored).read(stored["value"])
        stored, unset = split_unset(stored)
        if not (isinstance(stored, dict) and (self.extra or stored.keys() <= self._by_key.keys())):
            raise Unstorable(f"it was stored with other members than {self.cls.__name__} now has")
        values: dict[str, Any] = {}
        for member in self.members:
            if member.key in stored:
                values[member.name] = member.converter.read(stored[member.key])
            elif not member.info.is_required():
                values[member.name] = member.info.get_default(call_default_factory=True, validated_data=values)
            elif not self._is_dict:
                raise Unstorable({(member.name,): "it was not stored"})
        others = stored.keys() - self._by_key.keys()
        extra = {key: self.extra.read(stored[key]) for key in stored if key in others} if self.extra else None
        if self._is_dict:
            return values | (extra or {})
        # Built without `__init__`, so that no validator runs.
        instance = object.__new__(self.cls)
        if isinstance(instance, BaseModel):
            given = {each.name for each in self.members if each.key in stored and each.key not in unset} | others
            state = {"__pydantic_fields_set__": given, "__pydantic_extra__": extra, "__pydantic_private__": None}
            instance.__setstate__({"__dict__": values, **state})
        else:
            _fill(instance, _derived_attributes(self.cls, values) | values)
        return instance

    @cached_property
    def _by_key(self) -> dict[str, Member]:
        return {member.key: member for member in self.members}

    def could_have_written(self, stored: Json) -> bool:
        stored, _ = split_unset(stored)
        if not isinstance(stored, dict) or not (self.extra or stored.keys() <= self._by_key.keys()):
            return False
        for member in self.members:
            if member.key not in stored:
                if not (self._is_dict or member.info.exclude_if):
                    return False
            elif _is_literal(member.converter) and not member.converter.could_have_written(stored[member.key]):
                return False
        return True

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        if self in within:
            yield path, f"the type {len(within) - within.index(self)} levels up"
            return
        for member in self.members:
            yield f"{path}.{member.name} (stored as)", member.key
            if member.info.exclude_if:
                yield f"{path}.{member.name} (when left out)", repr(member.info.default)
            yield from member.converter.layout(f"{path}.{member.name}", (*within, self))
        if self.extra:
            yield from self.extra.layout(f"{path}.(extra)", (*within, self))

    def member(self, name: str) -> tuple[str, Converter] | None:
        by_name = {each.name: each for each in self.members}
        by_alias = {each.input_key: each for each in self.members} | self._by_key
        if found := by_name.get(name) or by_alias.get(name):
            return found.key, found.converter
        return (name, self.extra) if self.extra else None

    def edited(self, stored: Json, edit: Json) -> Any:
        if not isinstance(edit, dict) or (_is_unchanged(stored, edit) and not self._is_dict):
            return super().edited(stored, edit)  # pydantic does not check an instance again
        if tag_of(stored) == "instance":
            return _validated(_instance_converter(stored), stored["value"], edit)
        before, given = split_unset(stored)[0] if isinstance(stored, dict) else {}, {}
        for key, value in edit.items():
            member = self._by_key.get(key)
            converter = member.converter if member else self.extra or ANYTHING
            given[member.input_key if member else key] = _at_key(key, converter.edited, before.get(key, NEW), value)
        return given


def _fill(instance: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def _derived_attributes(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a dataclass's `__post_init__` sets. It runs on a copy, and its errors are ignored.

    The value was valid when it was stored, and must stay readable if a check in `__post_init__` would fail now.
    """
    scratch: Any = object.__new__(cls)
    if not (hasattr(scratch, "__post_init__") and hasattr(scratch, "__dict__")):
        return {}
    _fill(scratch, copy.deepcopy(values))
    with suppress(Exception):
        scratch.__post_init__()
    return dict(vars(scratch))


def _is_literal(converter: Converter) -> bool:
    return typing_objects.is_literal(get_origin(converter.annotation))


def _generic_origin(cls: type) -> type:
    return (issubclass(cls, BaseModel) and cls.__pydantic_generic_metadata__["origin"]) or cls


class Root(Record):
    """A RootModel, which is stored as its one member."""

    def write(self, value: Any) -> Json:
        stored = self._write_members(value)
        if tag_of(stored):  # an instance of a subclass
            return stored
        # A tag of the root value is wrapped, so that it is not read as the tag of a subclass.
        return tagged("root", stored["root"]) if _type_tag(stored["root"]) else stored["root"]

    def _read(self, stored: Json) -> Any:
        kind = _type_tag(stored)
        return super()._read(stored if kind == "instance" else {"root": stored["value"] if kind else stored})

    def could_have_written(self, stored: Json) -> bool:
        return self.members[0].converter.could_have_written(stored)

    def member(self, name: str) -> tuple[str, Converter] | None:
        return self.members[0].converter.member(name)

    def edited(self, stored: Json, edit: Json) -> Any:
        if _is_unchanged(stored, edit):
            return self.read(stored)
        return self.members[0].converter.edited(stored["value"] if _type_tag(stored) else stored, edit)


class Row(Record):
    """A NamedTuple, or a tuple of fixed length. It is stored as a list."""

    def write(self, value: Any) -> Json:
        _require(value, tuple)
        if len(value) != len(self.members):
            raise Unstorable(f"it should have {len(self.members)} items, and has {len(value)}")
        return [member.write(item) for member, item in zip(self.members, value, strict=True)]

    def _read(self, stored: Json) -> Any:
        items = [member.converter.read(item) for member, item in zip(self.members, stored, strict=True)]
        return tuple.__new__(self.cls, items)

    def could_have_written(self, stored: Json) -> bool:
        return isinstance(stored, list) and len(stored) == len(self.members)

    def edited(self, stored: Json, edit: Json) -> Any:
        if not self.could_have_written(edit):
            return edit
        before = stored if self.could_have_written(stored) else [NEW] * len(edit)
        return [
            _at_key(each.name, each.converter.edited, *pair)
            for each, *pair in zip(self.members, before, edit, strict=True)
        ]


class Union(Converter):
    def __init__(self, annotation: Any, options: list[Converter], validate: Callable[[Json], Any]) -> None:
        self.annotation, self.validate = annotation, validate
        self.options = [option for option in options if option.annotation is not types.NoneType]
        self.is_optional = len(self.options) < len(options)

    def write(self, value: Any) -> Json:
        if value is None and self.is_optional:
            return None
        if len(self.options) == 1:
            stored = self.options[0].write(value)
            return tagged("option", stored) if stored is None or tag_of(stored) == "option" else stored
        for option in sorted(self.options, key=lambda option: not _is_own_class(value, option)):
            try:
                stored = option.write(value)
            except Unstorable:
                continue
            if not _type_tag(stored) and stored is not None and self._writers_of(stored) == [option]:
                return stored
            return tagged("option", stored, structure=option.structure, name=_class_name(option))
        raise Unstorable(f"a {type(value).__name__} like this fits no member of its union")

    def _read(self, stored: Json) -> Any:
        if stored is None and self.is_optional:
            return None
        option = self._writer(stored)
        if option is None:
            return self.validate(stored)  # format 1 had no tags, and left the choice to pydantic
        return option.read(stored["value"] if tag_of(stored) == "option" else stored)

    def _writer(self, stored: Json) -> Converter | None:
        if len(self.options) == 1:
            return self.options[0]
        if tag_of(stored) == "option":
            alike = [option for option in self.options if option.structure == stored["structure"]]
            if not alike:
                raise Unstorable("it was stored as a member that its union no longer has")
            return next((option for option in alike if _class_name(option) == stored.get("name")), alike[0])
        writers = self._writers_of(stored)
        return writers[0] if len(writers) == 1 else None

    def _writers_of(self, stored: Json) -> list[Converter]:
        return [option for option in self.options if option.could_have_written(stored)]

    def could_have_written(self, stored: Json) -> bool:
        return (stored is None and self.is_optional) or bool(self._writers_of(stored))

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        if self.is_optional:
            yield f"{path} (may be None)", "yes"
        if len(self.options) == 1:
            yield from self.options[0].layout(path, within)
            return
        alike: defaultdict[str, list[Converter]] = defaultdict(list)
        for option in self.options:
            alike[sha256(describe(option.annotation).encode())[:8]].append(option)
        for digest, options in alike.items():
            for option in options:  # members with the same structure differ only by name
                yield from option.layout(f"{path}({_class_name(option) if len(options) > 1 else digest})", within)

    def member(self, name: str) -> tuple[str, Converter] | None:
        return next(filter(None, (option.member(name) for option in self.options)), None)

    def edited(self, stored: Json, edit: Json) -> Any:
        if edit is None:
            return None
        is_known = stored is not NEW and stored is not None and tag_of(stored) != "any"
        option = self._writer(stored) if is_known else None
        if option and tag_of(stored) == "option":
            if isinstance(option, Record) and option.could_have_written(edit):
                return _validated(option, stored["value"], edit)  # pydantic might choose another member
            if isinstance(option, Scalar) and option.could_have_written(edit):
                return option.read(edit)  # likewise, for a Decimal beside str
            stored = stored["value"]
        if option and (len(self.options) == 1 or _is_unchanged(stored, edit) or option.could_have_written(edit)):
            return option.edited(stored, edit)
        writers = self.options if len(self.options) == 1 else self._writers_of(edit)
        return (
            writers[0].edited(NEW, edit)
            if len(writers) == 1 and not _is_unchanged(stored, edit)
            else super().edited(stored, edit)
        )


def _is_own_class(value: Any, option: Converter) -> bool:
    while isinstance(option, Serialized):
        option = option.exact
    return type(value) is (get_origin(option.annotation) or option.annotation)


def _class_name(option: Converter) -> str | None:
    cls = option.exact.annotation if isinstance(option, Serialized) else option.annotation
    return cls.__name__ if isinstance(cls, type) and (_is_record(cls) or issubclass(cls, Enum)) else None


class Serialized(Converter):
    """A type with a serializer of its own, which may round or mask. Its values are stored without it, under a tag."""

    def __init__(self, annotation: Any, exact: Converter, config: Config) -> None:
        self.annotation, self.exact, self.config = annotation, exact, config

    @cached_property
    def adapter(self) -> TypeAdapter[list[Any]]:
        return list_adapter(self.annotation, self.config)

    def write(self, value: Any) -> Json:
        return tagged("exact", self.exact.write(value))

    def _read(self, stored: Json) -> Any:
        if tag_of(stored) == "exact":
            return self.exact.read(stored["value"])
        return self.adapter.validate_json(to_json([stored]))[0]  # format 1 stored what the serializer gave

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        yield f"{path} (has a serializer)", "yes"
        yield from self.exact.layout(path, within)

    def member(self, name: str) -> tuple[str, Converter] | None:
        return self.exact.member(name)

    def edited(self, stored: Json, edit: Json) -> Any:
        if tag_of(stored) != "exact":
            return edit
        given = self.exact.edited(stored["value"], edit)
        if get_origin(self.annotation) is Annotated and any(map(_decodes, get_args(self.annotation)[1:])):
            return self.adapter.dump_python([given], round_trip=True, warnings=False)[0]
        return given


def _decodes(metadata: Any) -> bool:
    """Whether validation takes an encoded form of the value, and nothing else."""
    encodings = (pydantic.EncodedStr, pydantic.EncodedBytes, typing.cast(type, pydantic.Json))
    return isinstance(metadata, encodings)


class Opaque(Converter):
    """A type that can be read and written only by its own validator and serializer."""

    may_hold_tags = False

    def __init__(self, annotation: Any, config: Config) -> None:
        self.annotation, self.adapter = annotation, list_adapter(annotation, config)

    def write(self, value: Any) -> Json:
        try:
            text = self.adapter.dump_json([value], by_alias=True, round_trip=True, warnings="error")
            comes_back = self.adapter.validate_json(text) == [value]
        except ValueError as error:
            raise Unstorable(f"its own serializer or validator raised {type(error).__name__}") from None
        if not comes_back:
            raise Unstorable("its own serializer and validator do not bring it back as it is")
        if TAG.encode() in text and not self.may_hold_tags:
            raise Unstorable(f"it holds the reserved text {TAG}")
        return from_json(text)[0]

    def _read(self, stored: Json) -> Any:
        return self.adapter.validate_json(to_json([stored]))[0]

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        functions = [each.func for each in get_args(self.annotation)[1:] if isinstance(each, _VALIDATORS)]
        yield path, ", ".join([describe(self.annotation), *map(source_digest, functions)])


class WebAddress(Opaque):
    """It is tagged, so that a page can show it as a link without the flow's code."""

    def write(self, value: Any) -> Json:
        return tagged(HTTP_URL, super().write(value))

    def _read(self, stored: Json) -> Any:
        return super()._read(plain(stored))


class File(Converter):
    annotation = Attachment

    def write(self, value: Any) -> Json:
        _require(value, Attachment)
        return to_stored(value)

    def _read(self, stored: Json) -> Any:
        return from_stored(stored)

    def could_have_written(self, stored: Json) -> bool:
        return tag_of(stored) == FILE or _converter_of_class(InlineFile).could_have_written(stored)

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        return _converter_of_class(InlineFile).layout(path, within)


class AlreadyStored(Opaque):
    """In `Annotated`, it marks a type that holds JSON which another codec wrote. Its tags are kept."""

    may_hold_tags = True


def list_adapter(annotation: Any, config: Config) -> TypeAdapter[list[Any]]:
    """An adapter for `list[annotation]`, since an adapter for a model itself accepts no configuration."""
    return TypeAdapter(list[annotation], config=typing.cast(ConfigDict, config))


def _validated(converter: Converter, stored: Json, edit: Json) -> Any:
    given = converter.edited(stored, edit)
    try:
        return list_adapter(converter.annotation, BYTES_AS_BASE64).validate_python([given], by_name=True)[0]
    except ValidationError as error:
        raise Unstorable.of(error, skip=1) from None


# An instance of a class that the declared type does not name: a subclass, or a model under `Any`.


def _write_instance(value: Any) -> Json:
    cls: type = type(value)
    converter = _converter_of_class(cls)
    name, structure = cls.__name__, converter.structure
    _instance_converters[name, structure] = converter
    return tagged("instance", converter.write(value), name=name, structure=structure)


def _instance_converter(stored: Json) -> Converter:
    """Find the class among those already loaded. Stored data never causes an import."""
    name, structure = wanted = stored["name"], stored["structure"]
    if wanted not in _instance_converters:
        named = (
            cls for cls in _subclasses(object) if cls.__name__ == name and (_is_record(cls) or issubclass(cls, Enum))
        )
        found = next((each for each in map(_converter_of_class, named) if each.structure == structure), None)
        if found is None:
            raise Unstorable(f"it was stored as a {name}, and no class of that name and structure is loaded")
        _instance_converters[wanted] = found
    return _instance_converters[wanted]


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for cls in direct:
        yield cls
        yield from _subclasses(cls)


@cache
def _converter_of_class(cls: type) -> Converter:
    return converter_for(cls)


# From an annotation to its converter.


def converter_for(annotation: Any) -> Converter:
    """Raises `Unstorable` for a type whose values cannot be read back unchanged."""
    return _Builder().build(annotation, BYTES_AS_BASE64)


def _is_record(cls: type) -> bool:
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls) or is_typeddict(cls) or _is_named_tuple(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _has_serializer(metadata: Any) -> bool:
    serializers = (pydantic.PlainSerializer, pydantic.WrapSerializer, pydantic.GetPydanticSchema)
    is_foreign = not (metadata if isinstance(metadata, type) else type(metadata)).__module__.startswith("pydantic.")
    return (
        isinstance(metadata, serializers)
        or _decodes(metadata)
        or (is_foreign and hasattr(metadata, "__get_pydantic_core_schema__"))
    )


class _Alias(Converter):
    """A `type` statement, which may be recursive."""

    target: Converter

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def write(self, value: Any) -> Json:
        return self.target.write(value)

    def read(self, stored: Json) -> Any:
        return self.target.read(stored)

    def could_have_written(self, stored: Json) -> bool:
        return self.target.could_have_written(stored)

    def layout(self, path: str, within: tuple[Converter, ...]) -> Layout:
        if self not in within:
            yield from self.target.layout(path, (*within, self))

    def member(self, name: str) -> tuple[str, Converter] | None:
        return self.target.member(name)

    def edited(self, stored: Json, edit: Json) -> Any:
        return self.target.edited(stored, edit)


class _Builder:
    def __init__(self) -> None:
        self._named: dict[tuple[Any, str], Converter] = {}

    def build(self, annotation: Any, config: Config) -> Converter:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return self._annotated(annotation, arguments[0], arguments[1:], config)
        if annotation in (Any, object, abc.Hashable, typing.Hashable) or annotation is pydantic.JsonValue:
            return ANYTHING
        if origin in (typing.Union, types.UnionType):
            return self._union(annotation, arguments, config)
        if isinstance(annotation, typing.TypeVar):
            return self.build(_bound_of(annotation), config)
        if isinstance(annotation, typing.NewType):
            return self.build(annotation.__supertype__, config)
        if typing_objects.is_typealiastype(origin):
            return self._alias(annotation, origin, arguments, config)
        if isinstance(origin, type):
            return self._class(annotation, origin, arguments, config)
        return Scalar(types.NoneType if annotation is None else annotation, config)

    def _class(self, annotation: Any, cls: type, arguments: tuple[Any, ...], config: Config) -> Converter:
        if issubclass(cls, _SECRETS):
            raise Unstorable(f"a {cls.__name__} would be stored unencrypted and shown on pages; keep its name instead")
        if cls in _NOT_DATA:
            raise Unstorable(f"a value of the type {cls.__name__} cannot be stored")
        if cls is pydantic.Json:
            return Serialized(typing.cast(Any, pydantic.Json)[Any], ANYTHING, config)
        if _is_record(cls):
            return self._record(annotation, cls, arguments, config)
        if cls is tuple and annotation not in (tuple, typing.Tuple) and ... not in arguments:  # noqa: UP006
            row = Row(annotation)
            row.members = [
                self._member(str(n), FieldInfo.from_annotation(each), config) for n, each in enumerate(arguments)
            ]
            return row
        if cls in _COLLECTIONS:
            return Collection(annotation, _COLLECTIONS[cls], self.build(arguments[0] if arguments else Any, config))
        if cls in _MAPPINGS:
            key, value = (*arguments, int)[:2] if arguments else (Any, Any)  # a Counter has only a key type
            return Dictionary(annotation, _MAPPINGS[cls], self.build(key, config), self.build(value, config))
        if hasattr(cls, "__get_pydantic_core_schema__") and cls not in _UNCONSTRAINED and not issubclass(cls, Enum):
            return _with_own_schema(annotation, config)
        return Scalar(_UNCONSTRAINED.get(cls, annotation), config)

    def _annotated(self, annotation: Any, base: Any, metadata: tuple[Any, ...], config: Config) -> Converter:
        if AlreadyStored in metadata:
            return AlreadyStored(base, config)
        if not any(map(_has_serializer, metadata)):
            converter = self.build(base, config)
            if isinstance(converter, Union):
                converter.validate = _validator(annotation, config)  # with its discriminator
            return converter
        return self._serialized(annotation, lambda: self.build(base, config), config)

    def _serialized(self, annotation: Any, exact: Callable[[], Converter], config: Config) -> Converter:
        known = dict(self._named)
        try:
            return Serialized(annotation, exact(), config)
        except (Unstorable, pydantic.PydanticSchemaGenerationError):
            self._named = known
            return Opaque(annotation, config)

    def _union(self, annotation: Any, arguments: Iterable[Any], config: Config) -> Converter:
        return Union(annotation, [self.build(each, config) for each in arguments], _validator(annotation, config))

    def _alias(self, annotation: Any, alias: Any, arguments: tuple[Any, ...], config: Config) -> Converter:
        key = (annotation, repr(config))
        if key not in self._named:
            self._named[key] = converter = _Alias(annotation)
            holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
            names = vars(sys.modules[alias.__module__]) | {alias.__name__: alias}
            value = get_type_hints(holder, names, include_extras=True)["value"]
            converter.target = self.build(_substitute(value, alias.__type_params__, arguments), config)
        return self._named[key]

    def _record(self, annotation: Any, cls: type, arguments: tuple[Any, ...], outer: Config) -> Converter:
        config = cls.model_config if issubclass(cls, BaseModel) else getattr(cls, "__pydantic_config__", None) or outer
        key = (annotation, repr(config))
        if key in self._named:
            return self._named[key]
        if issubclass(cls, BaseModel) and cls.__private_attributes__:
            name = min(cls.__private_attributes__)
            raise Unstorable(
                f"the private attribute {cls.__name__}.{name} would be lost; make it a field or a property"
            )
        record = (Root if issubclass(cls, RootModel) else Row if _is_named_tuple(cls) else Record)(annotation)
        decorators = getattr(cls, "__pydantic_decorators__", None)
        serializes = config.get("json_encoders") or (
            decorators and (decorators.field_serializers or decorators.model_serializers)
        )

        def filled() -> Converter:
            self._named[key] = Serialized(annotation, record, outer) if serializes else record
            record.members = []
            for index, (name, info) in enumerate(_fields_of(cls, arguments, config).items()):
                if info.exclude:
                    raise Unstorable(f"{cls.__name__}.{name} has exclude=True, so it would be lost")
                member = _at_key(name, self._member, name, info, config, _has_validator(cls, name))
                record.members.append(member._replace(key=str(index)) if isinstance(record, Row) else member)
            if config.get("extra") == "allow" and (issubclass(cls, BaseModel) or is_typeddict(cls)):
                record.extra = self.build(_extra_type(cls), config)
            return record

        return self._serialized(annotation, filled, outer) if serializes else filled()

    def _member(self, name: str, info: FieldInfo, config: Config, has_validator: bool = False) -> Member:
        metadata = [*info.metadata, *([pydantic.Field(discriminator=info.discriminator)] if info.discriminator else [])]
        annotation = Annotated[info.annotation, *metadata] if metadata else info.annotation
        any_type = has_validator or bool(config.get("use_enum_values")) or _is_transformed(annotation)
        limits = [each for each in info.metadata if _is_constraint(each)]
        is_as_checked = not (any_type or any(map(_has_serializer, info.metadata)))
        constraints = TypeAdapter(Annotated[Any, *limits]) if limits and is_as_checked else None
        return Member(
            name, info.serialization_alias or name, self.build(annotation, config), info, any_type, constraints
        )


def _with_own_schema(annotation: Any, config: Config) -> Converter:
    if annotation is Attachment:
        return File()
    return (WebAddress if annotation in (pydantic.HttpUrl, pydantic.AnyHttpUrl) else Opaque)(annotation, config)


def _validator(annotation: Any, config: Config) -> Callable[[Json], Any]:
    return lambda stored: list_adapter(annotation, config).validate_json(to_json([stored]))[0]


def _is_constraint(metadata: Any) -> bool:
    bounds = (annotated_types.Gt, annotated_types.Ge, annotated_types.Lt, annotated_types.Le)
    lengths = (annotated_types.MinLen, annotated_types.MaxLen, annotated_types.Interval, annotated_types.Len)
    return isinstance(metadata, (*bounds, *lengths))


def _is_transformed(annotation: Any) -> bool:
    return isinstance(annotation, _VALIDATORS) or any(map(_is_transformed, get_args(annotation)))


def _has_validator(cls: type, name: str) -> bool:
    """Whether code of the class may have replaced this member after pydantic checked it."""
    post_init = getattr(cls, "__pydantic_post_init__", None) or getattr(cls, "__post_init__", None)
    if (decorators := getattr(cls, "__pydantic_decorators__", None)) is None:
        return bool(post_init)
    of_fields = [*decorators.field_validators.values(), *decorators.validators.values()]
    of_member = any({name, "*"} & set(each.info.fields) for each in of_fields)
    return bool(post_init or of_member or decorators.model_validators or decorators.root_validators)


def _fields_of(cls: Any, arguments: tuple[Any, ...], config: Config) -> dict[str, FieldInfo]:
    if issubclass(cls, BaseModel):
        cls.model_rebuild()
        return dict(cls.model_fields)
    hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    defaults: dict[str, Any]
    if dataclasses.is_dataclass(cls):
        defaults = {
            each.name: each.default if isinstance(each.default, FieldInfo) else each for each in dataclasses.fields(cls)
        }
    elif is_typeddict(cls):
        defaults = dict.fromkeys(hints, PydanticUndefined)
    else:
        defaults = {name: cls._field_defaults.get(name, PydanticUndefined) for name in cls._fields}
    parameters = getattr(cls, "__parameters__", ())
    members: dict[str, Any] = {}
    for name, default in defaults.items():
        hint = _substitute(_without_qualifiers(hints.get(name, Any)), parameters, arguments)
        info = (
            FieldInfo.from_annotated_attribute(hint, default)
            if default is not PydanticUndefined
            else FieldInfo.from_annotation(hint)
        )
        members[name] = _with_generated_alias(name, info, config.get("alias_generator"))
    return members


def _with_generated_alias(name: str, info: FieldInfo, generator: Any) -> FieldInfo:
    if generator:
        if not isinstance(generator, pydantic.AliasGenerator):
            generator = pydantic.AliasGenerator(generator)
        alias, for_input, for_output = generator.generate_aliases(name)
        info.validation_alias = info.validation_alias or for_input or alias
        info.serialization_alias = info.serialization_alias or for_output or alias
    return info


def _without_qualifiers(hint: Any) -> Any:
    origin = get_origin(hint)
    is_qualifier = (
        typing_objects.is_required(origin)
        or typing_objects.is_notrequired(origin)
        or typing_objects.is_readonly(origin)
    )
    return _without_qualifiers(get_args(hint)[0]) if is_qualifier else hint


def _extra_type(cls: type) -> Any:
    for base in cls.__mro__:
        if base is not BaseModel and (hint := inspect.get_annotations(base).get("__pydantic_extra__")):
            return get_args(
                inspect.get_annotations(base, eval_str=True)["__pydantic_extra__"] if isinstance(hint, str) else hint
            )[1]
    return Any


def _substitute(hint: Any, parameters: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    given = dict(zip(parameters, arguments, strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    used = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(each, each) for each in used)] if given and used else hint


def _bound_of(variable: typing.TypeVar) -> Any:
    if variable.__constraints__:
        return typing.Union[variable.__constraints__]  # noqa: UP007
    return variable.__bound__ or Any
