"""Validates the values that an admin gives for a patch or a fork, and puts them in stored form."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from workflow.definition.codec import Codec, Stored
from workflow.definition.converters import Unstorable, same
from workflow.definition.state import Append, Field, Input
from workflow.definition.stored_json import Json, plain
from workflow.errors import InvalidInput, Refused
from workflow.machine import repairs
from workflow.machine.patches import StoredPatch, extend, fold_before, order
from workflow.machine.state import BranchRecord, ThreadState
from workflow.runtime.flow import Flow


def state_at(branch: BranchRecord, patches: Iterable[StoredPatch]) -> dict[str, Json]:
    """The state that the branch's next visit would be given."""
    following = extend(branch.path, order(branch.place)[-1] + 1)
    return fold_before(following, patches).values


def plan_patch(
    flow: Flow[Any], state: ThreadState, branch: BranchRecord, before: Mapping[str, Json], given: Mapping[str, object]
) -> repairs.Plan:
    if not (values := changed_values(flow, before, given, with_inputs=False)):
        raise Refused("The state already has these values, so there is nothing to patch.")
    if added := sorted(values.keys() - state.graph.fields.keys()):
        raise Refused(f"`{added[0]}` is new in the code, and this thread gets it with its next step.")
    return repairs.plan_patch(state, branch, values)


def settable_fields(flow: Flow[Any], *, with_inputs: bool) -> list[str]:
    """The arguments of an agent's call are checked by its tool's types, which only an edit at its gate applies."""
    calls = {flow.graph.gate(flow.graph.tool_gate(tool)).subject for tool in flow.graph.agent_effects}
    return [
        name
        for name, field in flow.fields.items()
        if name not in calls and (with_inputs or not isinstance(field, Input))
    ]


def whole_codec(field: Field[Any]) -> Codec:
    """For the field's whole value. An Append's own codec is for one item."""
    return Codec(list[field.annotation]) if isinstance(field, Append) else field.codec  # type: ignore[name-defined]


def changed_values(
    flow: Flow[Any], state: Mapping[str, Json], given: Mapping[str, object], *, with_inputs: bool
) -> dict[str, Json]:
    """The new value of each field that `given` changes. A key is a field, or a member such as `lines.0.sku`."""
    settable, values, problems = settable_fields(flow, with_inputs=with_inputs), dict(state), {}
    for key, value in given.items():
        name, *member = key.split(".")
        if name not in settable:
            problems[key] = _why_not(flow, name, settable)
            continue
        codec = whole_codec(flow.fields[name])
        try:
            if member:
                values[name] = _revised(codec, values, name, member, value)
            else:
                values[name] = value.json if isinstance(value, Stored) else codec.store([codec.parse(value)])[0]
        except Unstorable as error:
            problems[key] = str(error)
    if problems:
        raise InvalidInput(problems)
    return {name: value for name, value in values.items() if name not in state or not same(value, state[name])}


def _why_not(flow: Flow[Any], name: str, settable: list[str]) -> str:
    if name not in flow.fields:
        return f"no such field; those that can be set are {', '.join(settable) or 'none'}"
    if isinstance(flow.fields[name], Input):
        return "an input is never written; fork the thread to give it another value"
    return "a call is changed by a reviewer's edit, at its gate"


def _revised(codec: Codec, values: Mapping[str, Json], name: str, member: list[str], value: object) -> Json:
    if name not in values:
        raise Unstorable(f"`{name}` is not set, so give all of it")
    holder = edited = deepcopy(plain(values[name]))
    for part in member[:-1]:
        holder = holder[_key_in(holder, part)]
    holder[_key_in(holder, member[-1])] = value
    return codec.revise(values[name], edited)


def _key_in(holder: Json, part: str) -> str | int:
    if isinstance(holder, dict) and part in holder:
        return part
    if isinstance(holder, list) and part.isdecimal() and len(part) < 10 and int(part) < len(holder):
        return int(part)
    raise Unstorable(f"it has no member `{part}`")
