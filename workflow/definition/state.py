import inspect
import typing
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from workflow.definition.converters import Unstorable
from workflow.definition.fields import UNSET, Field, Input, Replace
from workflow.definition.loans import Loans
from workflow.definition.stored_json import Json
from workflow.errors import FlowError, StateError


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
        self.__dict__.update(_values=stored, _visible=visible, _loans=None)

    def _lend_through(self, loans: Loans) -> Self:
        self.__dict__["_loans"] = loans
        return self

    def _read(self, field: Field[Any]) -> Any:
        name, values, visible = field.name, self.__dict__["_values"], self.__dict__["_visible"]
        if visible is not None and name not in visible:
            raise StateError(f"the field `{name}` is not among the node's reads")
        if name not in values:
            raise StateError(f"the field `{name}` was read before it was set")
        # Kept on the instance, so that a function which changes a value in place can return it in a patch.
        value = self.__dict__[name] = field.decode(values[name])
        return loans.lend(name, value) if (loans := self.__dict__["_loans"]) else value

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
