"""Questions about a field's type, which decide how a form asks for it and how a file's cell is read."""

from collections import abc
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, RootModel


def plain_types(annotation: Any) -> list[Any]:
    """The alternatives that `annotation` allows, without their constraints."""
    if get_origin(annotation) is Annotated:
        return plain_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [plain for member in get_args(annotation) for plain in plain_types(member)]
    return [annotation]


def unwrap(annotation: Any) -> tuple[Any, bool]:
    """The type without its constraints and without `| None`, and whether None was allowed."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return unwrap(arguments[0])
    if origin in (Union, UnionType) and NoneType in arguments:
        others = [argument for argument in arguments if argument is not NoneType]
        return (unwrap(others[0])[0] if len(others) == 1 else annotation), True
    return annotation, False


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel) and not issubclass(kind, RootModel)


def item_type(kind: Any) -> Any:
    """`T`, for any collection of `T` alone; else None."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    alike = origin in (list, set, frozenset, abc.Sequence) or (origin is tuple and arguments[1:] == (...,))
    return unwrap(arguments[0])[0] if alike and arguments else None


def choices_of(kind: Any) -> tuple[Any, ...] | None:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(kind) if isinstance(kind, type) and issubclass(kind, Enum) else None
