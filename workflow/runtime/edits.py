"""Validates a reviewer's edit, and builds the edited subject in stored form."""

from functools import reduce
from operator import getitem
from typing import Any

from workflow.definition.codec import Stored
from workflow.definition.converters import Unstorable
from workflow.definition.graph import Path
from workflow.definition.nodes import EditedPart, Gate
from workflow.definition.stored_json import Json, plain, split_unset
from workflow.definition.types import unwrap
from workflow.errors import InvalidInput, Refused
from workflow.runtime.flow import Flow


def edited_part(flow: Flow[Any], gate: str) -> EditedPart:
    node = flow.nodes[gate]
    assert isinstance(node, Gate)
    return node.edited_part


def part_of(subject: Json, path: Path) -> Json:
    return reduce(getitem, path, subject)


def edited_subject(flow: Flow[Any], gate: str, stored: Json, given: object) -> Json:
    """`given` is the new subject, typed or as JSON, or just its edited part. Raises `InvalidInput`.

    A `Stored` is the edited part as `Codec.revise` gave it, so it is not checked a second time.
    """
    spec = flow.graph.gate(gate)
    if not spec.editable:
        raise Refused(f"{gate} does not take that answer.")
    (path, codec), field = edited_part(flow, gate), flow.fields[spec.subject]
    if isinstance(given, Stored):
        return _with_part(stored, path, given.json)
    try:
        subject = stored
        if path and _is_whole(given, unwrap(field.annotation)[0], path, stored):
            # A member that is left out or has its default, such as a call's id, stays as it is.
            whole = field.codec.parse(given)
            subject = stored | whole.model_dump(mode="json", exclude_defaults=True, exclude={path[0]})
            given = plain(reduce(getattr, path, whole))
        return _with_part(subject, path, codec.revise(part_of(stored, path), given))
    except Unstorable as error:
        raise InvalidInput({field.name: str(error)}) from None


def _is_whole(given: object, kind: type, path: Path, stored: Json) -> bool:
    """A dict is the whole subject where its keys are those of the whole, and not those of the part."""
    if isinstance(given, dict):
        is_like_whole = path[0] in given and len(given.keys() & stored.keys()) > 1
        return is_like_whole and not given.keys() <= part_of(stored, path).keys()
    return isinstance(given, kind)


def _with_part(subject: Json, path: Path, part: Json) -> Json:
    if not path:
        return part
    # A part is a tool's arguments. The tool is passed all of them, so none counts as unset.
    return subject | {path[0]: _with_part(subject[path[0]], path[1:], split_unset(part)[0])}
