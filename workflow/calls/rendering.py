"""Jinja templates that write data as text, and refuse to write Python's internals."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from json import dumps
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, Undefined, nodes, pass_environment
from jinja2.environment import Environment
from jinja2.filters import make_attrgetter
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from workflow.definition.attachments import Attachment

_DICT_METHODS = frozenset(dir(dict))
# These filters call `str` on their value.
_TEXT_FILTERS = ("string", "trim", "upper", "lower", "title", "capitalize", "replace", "center", "escape", "e", "safe")


def compiled(source: str) -> Template:
    """Raises `TemplateSyntaxError`."""
    return _ENVIRONMENT.from_string(_Rewriter().visit(_ENVIRONMENT.parse(source)).set_environment(_ENVIRONMENT))


def compiled_as_in_0_1(source: str) -> Template:
    """Version 0.1 wrote every value with `str`. Its threads can be replayed only with the texts that they sent."""
    return _environment().from_string(source)


def as_text(value: object) -> str:
    """What `{{ value }}` writes."""
    if value is None:
        return ""
    if isinstance(value, Enum) and type(value).__str__ is Enum.__str__:
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, str | Undefined):
        return str(value)  # raises for a missing value
    if isinstance(value, Iterator):
        value = list(value)
    if _has_own_text(value) or _is_literal(value):
        return str(value)
    data = _as_data(value)
    return data if isinstance(data, str) else dumps(data, ensure_ascii=False)


def _has_own_text(value: object) -> bool:
    return type(value).__str__ not in (object.__str__, BaseModel.__str__, bytes.__str__, bytearray.__str__)


def _is_literal(value: object) -> bool:
    """Whether its `repr` holds nothing but text and numbers."""
    if type(value) is dict:
        return all(map(_is_literal, (*value, *value.values())))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in (str, int, float, bool)


def _as_data(value: object) -> Any:
    if isinstance(value, Undefined):
        return str(value)
    if isinstance(value, bytes | bytearray):
        raise TemplateError("it writes bytes; decode them, or send them as an attachment")
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        raise TemplateError(f"it writes the function `{name}`; call it, as in `{name}()`")
    value = _members_of(value)
    if isinstance(value, Mapping):
        return {_as_key(key): _as_data(member) for key, member in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_as_data, value), key=str)  # a set's own order differs between processes
    if isinstance(value, Collection | Iterator) and not isinstance(value, str | Enum):
        return [_as_data(item) for item in value]
    return to_jsonable_python(value, fallback=_own_text)


def _members_of(value: object) -> object:
    """A record as a dict. A member with `repr=False` is left out, since it may be a secret or a whole file."""
    if isinstance(value, RootModel):
        return _members_of(value.root)
    if isinstance(value, Attachment):
        return {"name": value.name, "media_type": value.media_type, "size": value.size}
    if isinstance(value, BaseModel):
        return dict(value.__repr_args__())
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value


def _as_key(key: object) -> object:
    return key if type(key) is int else as_text(key)


def _own_text(value: object) -> str:
    if not _has_own_text(value):
        raise TemplateError(f"it writes a {type(value).__name__}, which has no text; write one of its attributes")
    return str(value)


@pass_environment
def _join(environment: Environment, value: Any, d: str = "", attribute: str | int | None = None) -> str:
    items = value if attribute is None else map(make_attrgetter(environment, attribute), value)
    return str(d).join(map(as_text, items))


class _Rewriter(NodeTransformer):
    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        """`order.items` is the dict's member of that name, where it has one."""
        self.generic_visit(node)
        if node.attr not in _DICT_METHODS:
            return node
        return nodes.Getitem(node.node, nodes.Const(node.attr), node.ctx).set_lineno(node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        """`order.items()` is still the method."""
        called = node.node
        self.generic_visit(node)
        if isinstance(called, nodes.Getattr):
            node.node = called
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through_as_text(part) for part in node.nodes]
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name in _TEXT_FILTERS and node.node is not None:
            node.node = _through_as_text(node.node)
        return node


def _through_as_text(value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, "string", [], [], None, None, lineno=value.lineno)


def _environment(**options: Any) -> Environment:
    return ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)


_ENVIRONMENT = _environment(finalize=as_text)
_ENVIRONMENT.filters.update(string=as_text, join=_join)
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"sort_keys": True, "default": _as_data}
