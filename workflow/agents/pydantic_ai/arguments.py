"""A tool call's arguments: as a reviewer sees and edits them, and as the tool gets them."""

import json
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, JsonValue, TypeAdapter, ValidationError, create_model
from pydantic_ai.tools import Tool
from pydantic_core import to_json, to_jsonable_python

from workflow.agents.tools import field_names
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.stored_json import Json, plain

# JSON does not tell 5 from 5.0, so a whole number may be edited to a fraction. A float would round a long id.
_SCALARS: dict[type, Any] = {str: str, bool: bool, int: Annotated[Decimal, Field(max_digits=100)], float: float}


def as_json(values: dict[str, Any]) -> dict[str, Json]:
    # A set's order differs from one process to the next.
    ordered = {
        name: sorted(value, key=repr) if isinstance(value, set | frozenset) else value for name, value in values.items()
    }
    stored: dict[str, Json] = to_jsonable_python(ordered, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
    return stored


def as_approved(asked: dict[str, Any], approved: dict[str, Json], validator: Any, context: Any) -> dict[str, Any]:
    """The values that `approved` shows. An edit, or a default such as a time, makes them differ from `asked`."""
    if not (changed := _changed(as_json(asked), approved)):
        return asked
    validated = validator.validate_json(to_json(approved), context=context, by_name=True)
    values = {name: (validated if name in changed else asked)[name] for name in approved}
    if altered := _changed(as_json(values), approved):
        raise ValueError(f"a validator changes the approved value of `{min(altered)}`")
    return values


def _changed(before: dict[str, Json], after: dict[str, Json]) -> set[str]:
    """Compared as text, since to Python 1 equals both 1.0 and True."""
    old, new = ({name: json.dumps(value, sort_keys=True) for name, value in each.items()} for each in (before, after))
    return {name for name in old | new if old.get(name) != new.get(name)}


class Arguments(Codec):
    """Checks an edit. An MCP server's types are not known when a flow loads, so a value keeps the type that it has."""

    def __init__(self, tool: Tool[Any] | None) -> None:
        super().__init__(dict[str, JsonValue])
        self._schema = tool.function_schema if tool else None

    def stored_path(self, path: str) -> tuple[str, ...]:
        keys = tuple(path.split("."))
        if schema := self._schema:
            names = [schema.single_arg_name] if schema.single_arg_name else list(schema.parameter_fields)
            if keys[0] not in names and not schema.json_schema.get("additionalProperties"):
                raise Unstorable(f"the tool has no argument `{keys[0]}`; it has {', '.join(names) or 'none'}")
        return keys

    def revise(self, stored: Json, edited: Any) -> Json:
        if not isinstance(edited, dict):
            raise Unstorable("the arguments must be an object")
        given = as_json(edited)
        try:
            if self._schema:
                checked = as_json(self._schema.validator.validate_json(to_json(given), by_name=True))
            else:
                checked = _like(stored, given)
        except ValidationError as error:
            raise Unstorable.of(error) from None
        if plain(checked) != checked:
            raise Unstorable("the arguments hold a reserved key")
        changed = _changed(stored, given)
        return {
            name: value if name in changed or name not in stored else stored[name] for name, value in checked.items()
        }

    def for_value(self, stored: Json) -> Codec:
        return _Form(self, stored)


class _Form(Codec):
    """The types that a form is made from."""

    def __init__(self, arguments: Arguments, stored: Json) -> None:
        super().__init__(_model_for(stored))
        self._arguments = arguments

    def revise(self, stored: Json, edited: Any) -> Json:
        return self._arguments.revise(stored, _like(stored, edited) if self._arguments._schema else edited)


def _model_for(members: dict[str, Json]) -> Any:
    fields: dict[str, Any] = {}
    for number, (key, name) in enumerate(field_names(members).items()):
        value = members[key]
        kind = _model_for(value) if value and isinstance(value, dict) else _SCALARS.get(type(value), JsonValue)
        fields[name if key.isidentifier() else f"parameter {number}"] = (kind, Field(alias=key))
    return create_model("Arguments", **fields)


def _like(old: Json, new: Json, path: tuple[str, ...] = ()) -> Json:
    """`new`, with each scalar converted to the JSON type of the one that it replaces."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: _like(old.get(key), value, (*path, key)) for key, value in new.items()}
    if type(old) not in _SCALARS or type(new) is type(old):
        return new
    try:
        value = TypeAdapter[Any](_SCALARS[type(old)], config={"allow_inf_nan": False}).validate_python(new)
    except ValidationError as error:
        raise Unstorable(f"{'.'.join(path)}: {error.errors()[0]['msg']}") from None
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value
