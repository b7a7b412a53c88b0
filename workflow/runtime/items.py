"""Checks a person's changes to a list's items against the flow's types, and against the gate's own functions."""

import logging
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from pydantic_core import to_json

from workflow.definition.codec import Codec, Stored
from workflow.definition.converters import Unstorable
from workflow.definition.nodes import Gate
from workflow.definition.stored_json import Json, plain
from workflow.errors import InvalidInput
from workflow.machine.items import ItemChanges, check_positions, items_in
from workflow.machine.manifest import Manifest
from workflow.runtime.approvals import quorum_for, role_for
from workflow.runtime.flow import Flow

logger = logging.getLogger("vidima.runtime")


def item_codec(flow: Flow[Any], gate: str) -> Codec:
    codec = _gate(flow, gate).item_codec
    assert codec is not None
    return codec


def checked_changes(flow: Flow[Any], gate: str, subject: Json, given: ItemChanges) -> ItemChanges:
    """With each edit in stored form, and without those that change nothing. Raises `Refused`.

    An edit is given as a whole item, as a dict of the members to change, or as a `Stored` that is not checked again.
    """
    spec = flow.graph.gate(gate)
    items = items_in(subject) if spec.per_item else []
    check_positions(flow.graph, gate, len(items), given.rejected, given.edited)
    edited = {}
    for at, edit in given.edited.items():
        try:
            edited[at] = _revised(item_codec(flow, gate), items[at], edit)
        except Unstorable as error:
            raise InvalidInput({f"{spec.subject}.{at}": str(error)}) from None
    changes = ItemChanges(given.rejected, {at: new for at, new in edited.items() if to_json(new) != to_json(items[at])})
    result, codec = changes.apply(subject), flow.fields[spec.subject].codec
    try:
        codec.revise(result, plain(result))  # the list's type may have rules of its own, such as a least length
    except Unstorable as error:
        raise InvalidInput({spec.subject: str(error)}) from None
    return changes


def for_decision(
    flow: Flow[Any], manifest: Manifest, subject: Json, given: ItemChanges, state: Callable[[], Mapping[str, Json]]
) -> ItemChanges:
    """As `checked_changes`, with `changes_rules` set. `state` gives the values that the gate was opened with."""
    changes, gate = checked_changes(flow, manifest.gate, subject, given), _gate(flow, manifest.gate)
    if not (changes and (gate.role or callable(gate.quorum))):
        return changes
    after = flow.state(ChainMap({manifest.subject.field: changes.apply(subject)}, cast(Any, state())))
    try:
        is_same = quorum_for(gate, after) == 1 and (gate.role is None or role_for(gate, after) == manifest.role)
    except Exception as error:
        # The gate opens again, and its step records the error.
        logger.warning("The role or quorum of %s failed (%s) on changed items.", gate.name, type(error).__name__)
        is_same = False
    return replace(changes, changes_rules=not is_same)


def as_recorded(flow: Flow[Any], gate: str, changes: ItemChanges) -> ItemChanges:
    """Recorded changes as the current code would store them, with any member that the items' type has gained."""
    edited, codec = dict(changes.edited), _gate(flow, gate).item_codec
    for at, item in changes.edited.items():
        with suppress(LookupError, TypeError, ValueError):  # the type has changed, which a replay reports
            edited[at] = codec.store(codec.decode([item]))[0] if codec else item
    return ItemChanges(changes.rejected, {at: Stored(item) for at, item in edited.items()})


def _revised(codec: Codec, stored: Json, edit: Any) -> Json:
    if isinstance(edit, Stored):
        return edit.json
    shown = plain(stored)
    if isinstance(edit, dict) and isinstance(shown, dict):
        edit = shown | {_key_of(codec, shown, name): value for name, value in edit.items()}
    return codec.revise(stored, edit)


def _key_of(codec: Codec, shown: dict[str, Json], name: object) -> str:
    """A member is named as it is shown, or by its Python name."""
    if isinstance(name, str) and name in shown:
        return name
    if len(path := codec.stored_path(str(name))) > 1:
        raise Unstorable(f"give `{path[0]}` as a whole, and not `{name}`")
    return path[0]


def _gate(flow: Flow[Any], name: str) -> Gate[Any]:
    gate = flow.nodes[name]
    assert isinstance(gate, Gate)
    return gate
