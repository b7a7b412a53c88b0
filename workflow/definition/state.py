"""A flow's typed state: its fields and their merge rules, patches, and the detection of changes made in place."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import typing
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

from pydantic import BaseModel

from workflow.definition.codec import Codec, Stored
from workflow.definition.converters import Unstorable, same
from workflow.definition.graph import Change, Rule, Verb
from workflow.definition.stored_json import Json
from workflow.errors import FlowError, InvalidInput, StateError

_IMMUTABLE = (str, int, float, bytes, type(None), Decimal, date, time, timedelta, Enum, type)

Parts = list[Any]

UNSET: Any = object()

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
N = TypeVar("N", int, Decimal)


class Write(NamedTuple):
    field: Field[Any]
    verb: Verb
    values: list[Any]


class Patch:
    """What a node changes. `Patch()` changes nothing, and `|` joins two."""

    __slots__ = ("_writes",)

    def __init__(self, *writes: Write) -> None:
        self._writes = writes

    def __or__(self, other: Patch) -> Patch:
        return Patch(*self._writes, *other._writes) if isinstance(other, Patch) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patch) and self._writes == other._writes

    def __repr__(self) -> str:
        return f"Patch({', '.join(f'{verb} {field.name} {values!r}' for field, verb, values in self._writes)})"


class Field(Generic[T_co]):
    rule: ClassVar[Rule]
    default: Any = UNSET
    help = ""
    name: str
    annotation: Any  # for an Append, that of one item
    codec: Codec

    def bind(self, name: str, annotation: Any) -> None:
        self.name = name
        self.annotation = annotation
        self.codec = Codec(annotation)

    @property
    def has_default(self) -> bool:
        return self.default is not UNSET

    def decode(self, stored: Json) -> Any:
        return self.codec.decode([stored])[0]

    @overload
    def __get__(self, state: None, owner: type) -> Self: ...
    @overload
    def __get__(self, state: State, owner: type) -> T_co: ...
    def __get__(self, state: State | None, owner: type) -> Any:
        return self if state is None else state._read(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '?')}>"


class Input(Field[T]):
    """Given at the start, never written. With a default: `tone: Input[str] = Input("plain")`."""

    rule = "input"

    def __init__(self, default: T = UNSET, *, help: str = "") -> None:
        self.default, self.help = default, help


class Replace(Field[T]):
    """The newest value wins. Reading it before it is set, when it has no default, is an error."""

    rule: ClassVar[Rule] = "replace"

    def __init__(self, default: T = UNSET) -> None:
        self.default = default

    def set(self, value: T) -> Patch:
        return Patch(Write(self, Verb.SET_LOCAL if self.rule == "local" else Verb.SET, [value]))


class Local(Replace[T]):
    """Private to one branch or map item, and dropped at its join."""

    rule = "local"


class Append(Field[Sequence[T]]):
    """A list that starts empty and grows."""

    rule = "append"

    def add(self, *items: T) -> Patch:
        return Patch(Write(self, Verb.APPEND, list(items)))

    def clear(self) -> Patch:
        """Refused inside a branch."""
        return Patch(Write(self, Verb.CLEAR, []))

    def decode(self, stored: Json) -> Any:
        return self.codec.decode(stored)


class Sum(Field[N]):
    """A total that starts at zero."""

    rule = "sum"

    def bind(self, name: str, annotation: Any) -> None:
        if annotation not in (int, Decimal):
            raise StateError("a Sum holds int or Decimal, since floats do not add up exactly")
        super().bind(name, annotation)
        self.default = annotation(0)

    def add(self, amount: N) -> Patch:
        return Patch(Write(self, Verb.ADD, [amount]))


class State:
    """Subclass this, and annotate each field with its merge rule. Nodes read an instance and return a Patch."""

    _fields: ClassVar[dict[str, Field[Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls._fields = {name: field for base in cls.__mro__[:0:-1] for name, field in fields_of(base).items()}
        try:
            annotations = inspect.get_annotations(cls, eval_str=True)
        except NameError as error:
            raise FlowError(f"{cls.__name__}: {error}. Define each type above the state that uses it.") from None
        for name, annotation in annotations.items():
            try:
                cls._fields[name] = _declare(name, annotation, cls.__dict__.get(name, UNSET))
            except (StateError, Unstorable) as error:
                raise FlowError(f"{cls.__name__}.{name}: {error}") from None
            setattr(cls, name, cls._fields[name])

    def __init__(self, stored: Mapping[str, Json], *, visible: Collection[str] | None = None) -> None:
        self.__dict__.update(_values=stored, _visible=visible, _tracker=None)

    def _tracked_by(self, tracker: ReadTracker) -> Self:
        self.__dict__["_tracker"] = tracker
        return self

    def _read(self, field: Field[Any]) -> Any:
        name, values, visible = field.name, self.__dict__["_values"], self.__dict__["_visible"]
        if visible is not None and name not in visible:
            raise StateError(f"the field `{name}` is not among the node's reads")
        if name not in values:
            raise StateError(f"the field `{name}` was read before it was set")
        # Kept on the instance, so that a function which changes a value in place can return it in a patch.
        value = self.__dict__[name] = field.decode(values[name])
        return tracker.track(name, value) if (tracker := self.__dict__["_tracker"]) else value

    def __setattr__(self, name: str, value: object) -> None:
        raise StateError(f"state cannot be assigned to; return a patch for `{name}`")

    def __repr__(self) -> str:
        values, visible = self.__dict__["_values"], self.__dict__["_visible"]
        shown = (name for name in self._fields if name in values and (visible is None or name in visible))
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def fields_of(state: type) -> dict[str, Field[Any]]:
    return getattr(state, "_fields", {})


def _declare(name: str, annotation: Any, assigned: Any) -> Field[Any]:
    rule = typing.get_origin(annotation)
    if not (isinstance(rule, type) and issubclass(rule, Field)) or rule is Field:
        raise StateError(
            "annotate it with its merge rule and type: Input[T], Replace[T], Local[T], Append[T] or Sum[T]"
        )
    if name.startswith("_"):
        raise StateError("a field's name cannot start with an underscore")
    field: Field[Any]
    if type(assigned) is rule:
        field = assigned
    elif assigned is UNSET:
        field = rule()
    elif issubclass(rule, Input | Replace) and not isinstance(assigned, Field):
        field = rule(assigned)
    else:
        raise StateError(f"{rule.__name__} cannot take that default")
    field.bind(name, typing.get_args(annotation)[0])
    if field.has_default:
        field.codec.encode([field.default])
    return field


Fields = Mapping[str, Field[Any]]


def encode_patch(patch: object, fields: Fields, *, writes: Collection[str], in_branch: bool) -> list[Change]:
    if not isinstance(patch, Patch):
        raise StateError(f"it returned {type(patch).__name__}, not a Patch; `Patch()` changes nothing")
    changes = []
    for field, verb, values in patch._writes:
        if fields.get(field.name) is not field or field.name not in writes:
            raise StateError(f"the field `{field.name}` is not among the node's writes")
        if verb == Verb.CLEAR and in_branch:
            raise StateError(f"the field `{field.name}` cannot be cleared inside a branch")
        try:
            stored = field.codec.encode(values)
        except Unstorable as error:
            raise StateError(f"the value for the field `{field.name}` was refused: {error}") from None
        changes.append(Change(verb, field.name, stored if isinstance(field, Append) else stored[0]))
    return changes


def encode_outside_value(field: Field[Any], value: object) -> Any:
    """The stored JSON of a value that a person or another program gave for a field; for an Append, of one item."""
    if isinstance(value, Stored):
        return value.json
    try:
        return field.codec.store([field.codec.parse(value)])[0]
    except Unstorable as error:
        raise InvalidInput({field.name: str(error)}) from None


def encode_inputs(fields: Fields, values: Mapping[str, object]) -> list[Change]:
    """The patch that a thread starts from. It includes the defaults, so changing them later does not affect it."""
    inputs = [name for name, field in fields.items() if isinstance(field, Input)]
    known = f"the inputs are {', '.join(inputs)}" if inputs else "the flow takes none"
    problems = {str(name): f"no such input; {known}" for name in values if name not in inputs}
    changes = []
    for name, field in fields.items():
        if name in values and name in inputs:
            try:
                changes.append(Change(Verb.SET, name, encode_outside_value(field, values[name])))
            except InvalidInput as error:
                problems |= error.problems
        elif field.has_default:
            verb = Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET
            changes.append(Change(verb, name, field.codec.encode([field.default])[0]))
        elif isinstance(field, Append):
            changes.append(Change(Verb.CLEAR, name, []))
        elif name in inputs:
            problems[name] = "this input is required"
    if problems:
        raise InvalidInput(problems)
    return changes


class ReadTracker:
    """Remembers the values that one call of a flow's function has read, to detect changes made to them in place."""

    def __init__(self) -> None:
        self._reads: list[_Read] = []

    def track(self, field: str, value: T) -> T:
        if not isinstance(value, _IMMUTABLE):
            self._reads.append(_Read(field, value, list(_containers(value))))
        return value

    @property
    def has_reads(self) -> bool:
        """Of values that can be changed in place."""
        return bool(self._reads)

    def check(self, *, but: Collection[str] = (), returned: Mapping[str, Sequence[object]] | None = None) -> None:
        """Raises `StateError` for a change that would be lost.

        The fields in `but` may change. `returned` holds the values of a patch, by field. A change to those is stored.
        """
        patch = _Returned(returned or {})
        for read in self._reads:
            if read.field not in but and not all(patch.keeps(read, *each) for each in read.containers):
                raise StateError(
                    f"the field `{read.field}` was changed in place, which the thread does not see; "
                    "return the change in a patch, or change a copy"
                )


class _Read(NamedTuple):
    field: str
    value: object
    containers: list[tuple[object, Parts]]  # the value and each container in it, with what each held when read


class _Returned:
    def __init__(self, values: Mapping[str, Sequence[object]]) -> None:
        self._values = values

    @cached_property
    def _contents(self) -> dict[int, Parts]:
        return {id(each): parts for values in self._values.values() for each, parts in _containers(values)}

    def keeps(self, read: _Read, container: object, before: Parts) -> bool:
        now = _parts(container)
        if _same_parts(now, before) or id(container) in self._contents:
            return True
        if container is read.value and _same_parts(now, [*before, *self._values.get(read.field, ())]):
            return True  # the patch appends what was appended in place
        # A copy counts too, since a model copies the lists that it is made from.
        return bool(now) and any(_same_parts(now, parts) for parts in self._contents.values())


def _same_parts(ours: Parts, theirs: Parts) -> bool:
    return len(ours) == len(theirs) and (all(map(operator.is_, ours, theirs)) or all(map(same, ours, theirs)))


def _containers(value: object) -> Iterator[tuple[object, Parts]]:
    todo, seen = [value], set()
    while todo:
        if id(container := todo.pop()) not in seen:
            seen.add(id(container))
            parts = _parts(container)
            yield container, parts
            todo += [part for part in parts if not isinstance(part, _IMMUTABLE)]


def _parts(value: object) -> Parts:
    """What a value holds directly. For a mapping or an object, each key is followed by its value."""
    if isinstance(value, list | tuple | set | frozenset | deque | bytearray):
        return list(value)
    members = value if isinstance(value, Mapping) else _members(value)
    return [part for pair in members.items() for part in pair]


def _members(value: Any) -> dict[str, Any]:
    """Private attributes and cached properties are left out, since they are not stored."""
    cls, attributes = type(value), getattr(value, "__dict__", {})
    if isinstance(value, BaseModel):
        return {name: attributes.get(name) for name in cls.__pydantic_fields__} | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {name: each for name, each in attributes.items() if not name.startswith("_") and not hasattr(cls, name)}
