"""A tool's parameters: those that a model fills in, and those that the engine supplies."""

import inspect
import typing
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from workflow.calls.messages import Offer, ToolCall
from workflow.calls.tools import Tool
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.nodes import type_hints
from workflow.definition.state import State
from workflow.definition.stored_json import Json, plain
from workflow.errors import FlowError
from workflow.running.context import Context


class Parameters:
    """One annotated as the flow's state or as `Context` is supplied, and the model never hears of it.

    The model names the others by their aliases. They are stored, reviewed and edited under their own names.
    """

    def __init__(self, tool: Tool[..., Any]) -> None:
        try:
            hints = type_hints(tool.function)
        except NameError as error:
            raise FlowError(
                f"The tool {tool.name}: {error}. Define each of its types at the top of a module."
            ) from None
        self._supplied = {name: hint for name, hint in hints.items() if _is_supplied(hint) and name != "return"}
        asked = [
            each for name, each in inspect.signature(tool.function).parameters.items() if name not in self._supplied
        ]
        for parameter in asked:
            is_by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.name not in hints or not is_by_name:
                raise FlowError(f"The tool {tool.name}: give `{parameter.name}` a type, and let it be passed by name.")
        self._fields = _field_names(each.name for each in asked)
        declared = {each.name: _declaration(hints[each.name], each.default) for each in asked}
        by_own_name = {name: (Annotated[hint, _named(name)], default) for name, (hint, default) in declared.items()}
        try:
            self._asked, self._stored = self._model(tool.name, declared), self._model(tool.name, by_own_name)
            self.offer = Offer(tool.name, inspect.getdoc(tool.function) or "", self._asked.model_json_schema())
        except (PydanticUserError, TypeError) as error:
            raise FlowError(f"The tool {tool.name} has a parameter that a model cannot fill in: {error}") from None
        self._aliases = {name: _alias(self._asked.model_fields[field]) for name, field in self._fields.items()}
        for name, alias in self._aliases.items():
            if alias is None or list(self._aliases.values()).count(alias) > 1:
                raise FlowError(f"The tool {tool.name}: the alias of `{name}` must be one key that no other has.")
        try:
            self.codec = Codec(self._stored)
        except Unstorable as error:
            raise FlowError(f"The tool {tool.name} has a parameter that cannot be stored: {error}") from None

    def checked(self, call: ToolCall) -> ToolCall:
        """The call as it will run. Validators and default factories run here, and not when it is read back.

        Raises `ValidationError` or `Unstorable`.
        """
        given = self._asked.model_validate_json(to_json(call.arguments))
        values = {name: getattr(given, field) for name, field in self._fields.items()}
        return ToolCall(tool=call.tool, arguments=self.codec.store([self._stored.model_construct(**values)])[0])

    def values(self, call: ToolCall, *, validate: bool) -> dict[str, Any]:
        arguments = self.codec.parse(call.arguments) if validate else self.codec.decode([call.arguments])[0]
        return {name: getattr(arguments, field) for name, field in self._fields.items()}

    def for_the_model(self, call: ToolCall) -> dict[str | None, Json]:
        return {self._aliases.get(name, name): value for name, value in plain(call.arguments).items()}

    def member(self, path: str) -> str:
        """A path that starts with a parameter's name, as the codec knows it."""
        name, dot, rest = path.partition(".")
        return self._fields.get(name, name) + dot + rest

    def supplied(self, state: State, ctx: Context) -> dict[str, Any]:
        return {name: ctx if hint is Context else state for name, hint in self._supplied.items()}

    def _model(self, title: str, declared: dict[str, tuple[Any, Any]]) -> type[BaseModel]:
        names = {field: name for name, field in self._fields.items()}
        config = ConfigDict(extra="forbid", validate_default=True, alias_generator=names.__getitem__)
        fields: dict[str, Any] = {field: declared[name] for field, name in names.items()}
        return create_model(title, __config__=config, **fields)


def _is_supplied(hint: object) -> bool:
    return hint is Context or (typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, State))


def _field_names(names: Iterable[str]) -> dict[str, str]:
    """A parameter may be called `json` or `_id`, and a pydantic field may not."""
    return {
        name: f"parameter {name}" if name.startswith(("_", "model_")) or hasattr(BaseModel, name) else name
        for name in names
    }


def _declaration(hint: Any, default: Any) -> tuple[Any, Any]:
    """A type and a default for `create_model`. A `Field` in the default's place joins the type."""
    if isinstance(default, FieldInfo):
        return Annotated[hint, default], Field()
    return hint, Field() if default is inspect.Parameter.empty else default


def _named(name: str) -> Any:
    return Field(alias=name, validation_alias=name, serialization_alias=name, exclude=False, exclude_if=None)


def _alias(field: FieldInfo) -> str | None:
    """The key that the schema gives it. None where it is read from inside another member, which no schema can say."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    paths = (each.path if isinstance(each, AliasPath) else [each] for each in choices)
    return next((str(path[0]) for path in paths if len(path) == 1), None)
