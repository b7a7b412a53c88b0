"""A type's structure as text. Fingerprints rest on it, so it depends on no library's idea of a schema."""

import dataclasses
import enum
import types
import typing
from typing import Annotated, Any, Literal, Union

from pydantic import BaseModel
from typing_extensions import is_typeddict

from workflow.definition.values import Passage, PolicyResult

# Pages recognise these by name, even where the flow's code is gone.
KNOWN: dict[type, str] = {Passage: "Passage", PolicyResult: "PolicyResult"}


def describe(annotation: Any, within: tuple[Any, ...] = ()) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return describe(arguments[0], within)
    if origin is Literal:
        return _one_of(arguments)
    if origin in (Union, types.UnionType):
        return " | ".join(sorted(describe(argument, within) for argument in arguments))
    if origin is not None:
        return f"{_name(origin)}[{', '.join(describe(argument, within) for argument in arguments)}]"
    if not isinstance(annotation, type) or annotation in within:
        return _name(annotation)
    return KNOWN.get(annotation) or _describe_class(annotation, (*within, annotation))


def _describe_class(cls: type, within: tuple[Any, ...]) -> str:
    if issubclass(cls, enum.Enum):
        return _one_of(tuple(cls))
    if issubclass(cls, BaseModel):
        members = {name: field.annotation for name, field in cls.model_fields.items()}
    elif dataclasses.is_dataclass(cls) or is_typeddict(cls):
        members = typing.get_type_hints(cls)
    else:
        return _name(cls)
    return "{" + ", ".join(f"{name}: {describe(members[name], within)}" for name in sorted(members)) + "}"


def _one_of(choices: tuple[Any, ...]) -> str:
    return " | ".join(sorted(repr(choice.value if isinstance(choice, enum.Enum) else choice) for choice in choices))


def _name(annotation: Any) -> str:
    return "None" if annotation in (None, types.NoneType) else str(getattr(annotation, "__name__", annotation))
