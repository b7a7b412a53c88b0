"""Places, the stored form of a patch, and state as the fold of patches. None of these needs a flow's types.

A place is numbers joined by dots. "4" is the root branch's fourth visit; "4.2.1" is the first visit of branch 2 of the
fork or map after it. So a branch's path has an even count of numbers and a place an odd one. The inputs are at "0".
The patch of a move lies between visits: "4-" is just before "4", and "4+" is just after it, ahead of its branches.
"""

import hashlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal
from functools import lru_cache
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from pydantic_core import from_json, to_json

from workflow.definition.attachments import with_files
from workflow.definition.graph import Change, Verb
from workflow.definition.stored_json import plain

PATCH_FORMAT = 1
_EXACT = Context(prec=MAX_PREC)

ROOT = ""
INPUTS = "0"
_BETWEEN = ("-", "+")


@lru_cache(maxsize=4096)
def order(place: str) -> tuple[int, ...]:
    """The key that sorts patches into the order in which they merge."""
    if place.endswith(_BETWEEN):
        visit = int(place[:-1])
        return (visit, -1) if place.endswith("+") else (visit - 1, sys.maxsize)
    return tuple(map(int, place.split("."))) if place else ()


def extend(prefix: str, number: int) -> str:
    return f"{prefix}.{number}" if prefix else str(number)


def path_of(place: str) -> str:
    return place.rpartition(".")[0]


def parent_path(path: str) -> str:
    return path_of(path_of(path))


def within(place: str, path: str) -> bool:
    """Whether a place or path lies in the branch at `path`, or in one that it split into."""
    return path == ROOT or place == path or place.startswith(path + ".")


def precedes(earlier: str, later: str) -> bool:
    """Whether a visit at `later` sees what was written at `earlier`. Siblings never see each other."""
    theirs, ours = order(earlier), order(later)
    if earlier.endswith(_BETWEEN):
        return theirs < ours
    for slot, (their_number, our_number) in enumerate(zip(theirs, ours, strict=False)):
        if their_number != our_number:
            return slot % 2 == 0 and their_number < our_number
    return len(theirs) < len(ours)


def visit_key(thread: UUID, place: str) -> str:
    return hashlib.sha256(f"vidima-key-1:{thread}:{place}".encode()).hexdigest()[:32]


def facts_in(inputs: Iterable[Change], names: Collection[str]) -> dict[str, Any]:
    """The facts of a thread that starts from these."""
    return {name: plain(value) for _, name, value in inputs if name in names and value is not None}


class StoredPatch(NamedTuple):
    place: str
    step: int  # 0 for the inputs
    body: bytes


class PatchRef(NamedTuple):
    """A completed step, and where its patch is."""

    place: str
    step: int
    node: str
    ref: str  # empty if it changed nothing


class Move(NamedTuple):
    """A move or an upgrade, as its event states it and as `Thread.moves` lists it."""

    seq: int
    from_fingerprint: str
    fingerprint: str
    steps: int  # how many had begun before it
    place: str
    patch_ref: str | None
    inputs_ref: str
    changed: list[str]  # fields
    carried: list[str]  # the gates whose requests and approvals stayed valid
    renamed: dict[str, str]  # nodes
    former_writers: list[str]  # old nodes whose patches the new graph does not account for

    @classmethod
    def of(cls, seq: int, data: Mapping[str, Any]) -> "Move":
        return cls(seq, *(data[name] for name in cls._fields[1:]))


class Movable(Protocol):
    @property
    def moves(self) -> Any: ...


def moves_of(thread: Movable) -> list[Move]:
    return [Move(**each) for each in thread.moves] if thread.moves else []


def moved_since(moves: Iterable[Move], place: str) -> set[str]:
    """The fields that a move has changed since the visit at `place`."""
    return {field for move in moves if not precedes(move.place, place) for field in move.changed}


def current_inputs(input_ref: str, moves: Sequence[Move]) -> str:
    return moves[-1].inputs_ref if moves else input_ref


def is_seen(change: Change, place: str, path: str) -> bool:
    """Whether the branch at `path` sees a change that precedes it. A local value is dropped at its branch's join."""
    return change.verb != Verb.SET_LOCAL or within(path, path_of(place))


def pack(changes: Iterable[Change]) -> bytes:
    # As plain tuples, which are written faster than named ones.
    return with_files(to_json({"format": PATCH_FORMAT, "changes": list(map(tuple, changes))}))


def unpack(body: bytes) -> list[Change]:
    return [Change(*change) for change in from_json(body)["changes"]]


class Fold:
    """The state that the branch at `path` sees, as JSON values."""

    def __init__(self, path: str, patches: Iterable[StoredPatch] = ()) -> None:
        self.path = path
        self.values: dict[str, Any] = {}
        self.writers: dict[str, list[int]] = {}  # field to the steps that its value comes from
        self._own_lists: set[str] = set()  # any other list may be shared, so it is copied before it is extended
        for patch in sorted(patches, key=lambda patch: order(patch.place)):
            self.apply(unpack(patch.body), patch.place, patch.step)

    def restore(self, field: str, values: dict[str, Any], writers: list[int]) -> None:
        """Start a field from its value in another fold, if it has one."""
        if field in values:
            self.values[field], self.writers[field] = values[field], list(writers)
            self._own_lists.discard(field)

    def apply(self, changes: Iterable[Change], place: str, step: int) -> None:
        for change in changes:
            verb, field, value = change
            if not is_seen(change, place, self.path):
                continue
            if verb == Verb.UNSET:
                self.values.pop(field, None)
                self.writers.pop(field, None)
                self._own_lists.discard(field)
                continue
            if verb == Verb.APPEND:
                if field not in self._own_lists:
                    self.values[field] = list(self.values.get(field, ()))
                    self._own_lists.add(field)
                self.values[field].extend(value)
            elif verb == Verb.ADD:
                self.values[field] = _add(self.values.get(field, 0), value)
            else:
                self.values[field] = [] if verb == Verb.CLEAR else value
                self.writers[field] = []
                self._own_lists.discard(field)
            self.writers.setdefault(field, []).append(step)


def fold_before(place: str, patches: Iterable[StoredPatch]) -> Fold:
    """The exact state that the visit at `place` was given."""
    return Fold(path_of(place), (patch for patch in patches if precedes(patch.place, place)))


def _add(total: int | str, amount: int | str) -> int | str:
    if isinstance(total, int) and isinstance(amount, int):
        return total + amount
    return str(_EXACT.add(Decimal(total), Decimal(amount)))
