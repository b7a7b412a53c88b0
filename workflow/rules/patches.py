"""The stored form of a patch, and state as the fold of patches. Neither needs a flow's types."""

from collections.abc import Iterable
from decimal import MAX_PREC, Context, Decimal
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from workflow.rules import places

PATCH_FORMAT = 1
_EXACT = Context(prec=MAX_PREC)


class Verb(StrEnum):
    SET = "set"
    SET_LOCAL = "set_local"
    APPEND = "append"
    CLEAR = "clear"
    ADD = "add"


class Change(NamedTuple):
    verb: str
    field: str
    value: Any


class StoredPatch(NamedTuple):
    place: str
    step: int  # 0 for the inputs
    body: bytes


def pack(changes: Iterable[Change]) -> bytes:
    return to_json({"format": PATCH_FORMAT, "changes": list(changes)})


def unpack(body: bytes) -> list[Change]:
    return [Change(*change) for change in from_json(body)["changes"]]


class Fold:
    """The state that the branch at `path` sees, as JSON values."""

    def __init__(self, path: str, patches: Iterable[StoredPatch] = ()) -> None:
        self.path = path
        self.values: dict[str, Any] = {}
        self.writers: dict[str, list[int]] = {}  # field to the steps that its value comes from
        for patch in sorted(patches, key=lambda patch: places.order(patch.place)):
            self.apply(unpack(patch.body), patch.place, patch.step)

    def apply(self, changes: Iterable[Change], place: str, step: int) -> None:
        for verb, field, value in changes:
            if verb == Verb.SET_LOCAL and not places.within(self.path, places.path_of(place)):
                continue
            if verb == Verb.APPEND:
                self.values[field].extend(value)
            elif verb == Verb.ADD:
                self.values[field] = _add(self.values[field], value)
            else:
                self.values[field] = [] if verb == Verb.CLEAR else value
                self.writers[field] = []
            self.writers[field].append(step)


def fold_before(place: str, patches: Iterable[StoredPatch]) -> Fold:
    """The exact state that the visit at `place` was given."""
    return Fold(places.path_of(place), (patch for patch in patches if places.precedes(patch.place, place)))


def _add(total: int | str, amount: int | str) -> int | str:
    if isinstance(total, int) and isinstance(amount, int):
        return total + amount
    return str(_EXACT.add(Decimal(total), Decimal(amount)))
