"""A tool's parameters: those that a model fills in, and those that the engine supplies."""

import inspect
import typing
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic_core import to_json

from workflow.calls.messages import Offer, ToolCall
from workflow.calls.tools import Tool
from workflow.definition.state import State
from workflow.errors import FlowError
from workflow.running.context import Context


class Parameters:
    """One annotated as the flow's state or as `Context` is supplied, and the model never hears of it."""

    def __init__(self, tool: Tool[..., Any]) -> None:
        hints = typing.get_type_hints(tool.function, include_extras=True)
        self._supplied = {name: hint for name, hint in hints.items() if _is_supplied(hint) and name != "return"}
        asked = [
            each for name, each in inspect.signature(tool.function).parameters.items() if name not in self._supplied
        ]
        for parameter in asked:
            is_by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.name not in hints or not is_by_name:
                raise FlowError(f"The tool {tool.name}: give `{parameter.name}` a type, and let it be passed by name.")
        # Aliases, since a parameter may be called `json` or `model_id`, and a pydantic field may not.
        self._names = {f"field_{index}": parameter.name for index, parameter in enumerate(asked)}
        fields: dict[str, Any] = {
            field: (hints[each.name], Field(... if each.default is each.empty else each.default, alias=each.name))
            for field, each in zip(self._names, asked, strict=True)
        }
        try:
            self._model = create_model(tool.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.offer = Offer(tool.name, inspect.getdoc(tool.function) or "", self._model.model_json_schema())
        except PydanticUserError as error:
            raise FlowError(f"The tool {tool.name} has a parameter that a model cannot fill in: {error}") from None

    def spelt_out(self, call: ToolCall) -> ToolCall:
        """The call as it will run, with defaults filled in and values converted. Raises `ValidationError`."""
        arguments = self._model.model_validate_json(to_json(call.arguments))
        return call.model_copy(update={"arguments": arguments.model_dump(mode="json", by_alias=True)})

    def values(self, call: ToolCall) -> dict[str, Any]:
        arguments = self._model.model_validate_json(to_json(call.arguments))
        return {name: getattr(arguments, field) for field, name in self._names.items()}

    def supplied(self, state: State, ctx: Context) -> dict[str, Any]:
        return {name: ctx if hint is Context else state for name, hint in self._supplied.items()}


def _is_supplied(hint: object) -> bool:
    return hint is Context or (typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, State))
