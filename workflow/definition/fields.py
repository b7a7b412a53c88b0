"""The fields of a state. A field's class is its merge rule."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

from workflow.definition.codec import Codec
from workflow.definition.graph import Rule
from workflow.definition.stored_json import Json
from workflow.errors import StateError
from workflow.rules.patches import Verb

if TYPE_CHECKING:
    from workflow.definition.state import State

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
N = TypeVar("N", int, Decimal)

UNSET: Any = object()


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
