"""Inspects type annotations, for forms, file readers and fingerprints."""

import dataclasses
import typing
from collections import abc
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, RootModel
from typing_extensions import is_typeddict

from workflow.definition.attachments import Attachment, InlineFile
from workflow.definition.values import Passage, PolicyResult

# Pages recognise these by name, even without the flow's code.
KNOWN: dict[type, str] = {Passage: "Passage", PolicyResult: "PolicyResult"}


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
    """`T` for a collection whose items are all `T`; otherwise None."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    alike = origin in (list, set, frozenset, abc.Sequence) or (origin is tuple and arguments[1:] == (...,))
    return unwrap(arguments[0])[0] if alike and arguments else None


def list_item(annotation: Any) -> Any:
    """`T`, with its constraints, for a list, tuple or Sequence of any number of `T`; otherwise None."""
    kind, optional = unwrap(annotation)
    is_list = not optional and get_origin(kind) not in (set, frozenset) and item_type(kind) is not None
    return get_args(kind)[0] if is_list else None


def choices_of(kind: Any) -> tuple[Any, ...] | None:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(kind) if isinstance(kind, type) and issubclass(kind, Enum) else None


def describe(annotation: Any, within: tuple[Any, ...] = ()) -> str:
    """A type's structure as text. Fingerprints include it, so it must not depend on a library's schema format."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return describe(arguments[0], within)
    if origin is Literal:
        return _one_of(arguments)
    if origin in (Union, UnionType):
        return " | ".join(sorted(describe(argument, within) for argument in arguments))
    if origin is not None:
        return f"{_name(origin)}[{', '.join(describe(argument, within) for argument in arguments)}]"
    if not isinstance(annotation, type) or annotation in within:
        return _name(annotation)
    return KNOWN.get(annotation) or _describe_class(annotation, (*within, annotation))


def _describe_class(cls: type, within: tuple[Any, ...]) -> str:
    if cls is Attachment:
        return _describe_class(InlineFile, within)
    if issubclass(cls, Enum):
        return _one_of(tuple(cls))
    if issubclass(cls, BaseModel):
        members = {name: field.annotation for name, field in cls.model_fields.items()}
    elif dataclasses.is_dataclass(cls) or is_typeddict(cls):
        members = typing.get_type_hints(cls)
    else:
        return _name(cls)
    return "{" + ", ".join(f"{name}: {describe(members[name], within)}" for name in sorted(members)) + "}"


def _one_of(choices: tuple[Any, ...]) -> str:
    return " | ".join(sorted(repr(choice.value if isinstance(choice, Enum) else choice) for choice in choices))


def _name(annotation: Any) -> str:
    return "None" if annotation in (None, NoneType) else str(getattr(annotation, "__name__", annotation))
