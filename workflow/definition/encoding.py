"""From typed patches and inputs to the changes that are stored."""

from collections.abc import Collection, Mapping
from typing import Any

from workflow.definition.codec import Stored
from workflow.definition.converters import Unstorable
from workflow.definition.fields import Append, Field, Input, Local, Patch
from workflow.errors import InvalidInput, StateError
from workflow.rules.patches import Change, Verb

Fields = Mapping[str, Field[Any]]


def encode_patch(patch: object, fields: Fields, *, writes: Collection[str], in_branch: bool) -> list[Change]:
    if not isinstance(patch, Patch):
        raise StateError(f"it returned {type(patch).__name__}, not a Patch; `Patch()` changes nothing")
    changes = []
    for field, verb, values in patch._writes:
        if fields.get(field.name) is not field or field.name not in writes:
            raise StateError(f"the field `{field.name}` is not among the node's writes")
        if verb == Verb.CLEAR and in_branch:
            raise StateError(f"the field `{field.name}` cannot be cleared inside a branch")
        try:
            stored = field.codec.encode(values)
        except Unstorable as error:
            raise StateError(f"the value for the field `{field.name}` was refused: {error}") from None
        changes.append(Change(verb, field.name, stored if isinstance(field, Append) else stored[0]))
    return changes


def encode_outside_value(field: Field[Any], value: object) -> Any:
    """A value that a person or another program gave for a field; for an Append, one item."""
    if isinstance(value, Stored):
        return value.json
    try:
        return field.codec.store([field.codec.parse(value)])[0]
    except Unstorable as error:
        raise InvalidInput({field.name: str(error)}) from None


def encode_inputs(fields: Fields, values: Mapping[str, object]) -> list[Change]:
    """The patch that a thread starts from. It holds the defaults too, so a later change of them cannot reach back."""
    inputs = [name for name, field in fields.items() if isinstance(field, Input)]
    known = f"the inputs are {', '.join(inputs)}" if inputs else "the flow takes none"
    problems = {str(name): f"no such input; {known}" for name in values if name not in inputs}
    changes = []
    for name, field in fields.items():
        if name in values and name in inputs:
            try:
                changes.append(Change(Verb.SET, name, encode_outside_value(field, values[name])))
            except InvalidInput as error:
                problems |= error.problems
        elif field.has_default:
            verb = Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET
            changes.append(Change(verb, name, field.codec.encode([field.default])[0]))
        elif isinstance(field, Append):
            changes.append(Change(Verb.CLEAR, name, []))
        elif name in inputs:
            problems[name] = "this input is required"
    if problems:
        raise InvalidInput(problems)
    return changes
