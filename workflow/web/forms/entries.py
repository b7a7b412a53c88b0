"""What a form asks for, and the questions about a type that decide how it is asked."""

from collections import abc
from dataclasses import dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticUndefined

REQUIRED: Any = PydanticUndefined


@dataclass(frozen=True)
class Entry:
    name: str
    annotation: Any
    default: Any = REQUIRED
    help: str = ""
    title: str = ""


def unwrap(annotation: Any) -> tuple[Any, bool]:
    """The type without its constraints and without `| None`, and whether None was allowed."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return unwrap(arguments[0])
    if origin in (Union, UnionType) and NoneType in arguments:
        others = [argument for argument in arguments if argument is not NoneType]
        return (unwrap(others[0])[0] if len(others) == 1 else annotation), True
    return annotation, False


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel) and not issubclass(kind, RootModel)


def entries_of(model: type[BaseModel]) -> list[Entry]:
    return [
        Entry(
            name,
            field.annotation,
            # A factory that needs the other fields has no answer yet; pydantic calls it when the field is left out.
            None if field.default_factory_takes_validated_data else field.get_default(call_default_factory=True),
            field.description or "",
            field.title or "",
        )
        for name, field in model.model_fields.items()
    ]


def item_type(kind: Any) -> Any:
    """`T`, for any collection of `T` alone; else None."""
    origin, arguments = get_origin(kind), get_args(kind)
    alike = origin in (list, set, frozenset, abc.Sequence) or (origin is tuple and arguments[1:] == (...,))
    return unwrap(arguments[0])[0] if alike and arguments else None


def choices_of(kind: Any) -> tuple[Any, ...] | None:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(kind) if isinstance(kind, type) and issubclass(kind, Enum) else None
