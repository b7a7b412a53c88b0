"""Noticing a change made in place to a value that was read from the state. Only a patch changes the thread."""

import dataclasses
import operator
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from workflow.definition.converters import same
from workflow.errors import StateError

T = TypeVar("T")

_IMMUTABLE = (str, int, float, bytes, type(None), Decimal, date, time, timedelta, Enum, type)

Parts = list[Any]


class _Loan(NamedTuple):
    field: str
    value: object
    containers: list[tuple[object, Parts]]  # the value and each container in it, with what each held when read


class Loans:
    """The values that one call of a flow's function has read."""

    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def lend(self, field: str, value: T) -> T:
        if not isinstance(value, _IMMUTABLE):
            self._loans.append(_Loan(field, value, list(_containers(value))))
        return value

    def check(self, *, but: Collection[str] = (), returned: Mapping[str, Sequence[object]] | None = None) -> None:
        """Raises `StateError` for a change that would be lost.

        The fields in `but` may change. `returned` holds the values of a patch, by field: what is among them is kept.
        """
        patch = _Returned(returned or {})
        for loan in self._loans:
            if loan.field not in but and not all(patch.keeps(loan, *each) for each in loan.containers):
                raise StateError(
                    f"the field `{loan.field}` was changed in place, which the thread does not see; "
                    "return the change in a patch, or change a copy"
                )


class _Returned:
    def __init__(self, values: Mapping[str, Sequence[object]]) -> None:
        self._values = values

    @cached_property
    def _contents(self) -> dict[int, Parts]:
        return {id(each): parts for values in self._values.values() for each, parts in _containers(values)}

    def keeps(self, loan: _Loan, container: object, before: Parts) -> bool:
        now = _parts(container)
        if _alike(now, before) or id(container) in self._contents:
            return True
        if container is loan.value and _alike(now, [*before, *self._values.get(loan.field, ())]):
            return True  # the patch appends what was appended in place
        # A copy counts too, since a model copies the lists that it is made from.
        return bool(now) and any(_alike(now, parts) for parts in self._contents.values())


def _alike(ours: Parts, theirs: Parts) -> bool:
    return len(ours) == len(theirs) and (all(map(operator.is_, ours, theirs)) or all(map(same, ours, theirs)))


def _containers(value: object) -> Iterator[tuple[object, Parts]]:
    todo, seen = [value], set()
    while todo:
        if id(container := todo.pop()) not in seen:
            seen.add(id(container))
            parts = _parts(container)
            yield container, parts
            todo += [part for part in parts if not isinstance(part, _IMMUTABLE)]


def _parts(value: object) -> Parts:
    """What a value holds directly. A mapping's keys and an object's names each come before their value."""
    if isinstance(value, list | tuple | set | frozenset | deque | bytearray):
        return list(value)
    members = value if isinstance(value, Mapping) else _members(value)
    return [part for pair in members.items() for part in pair]


def _members(value: Any) -> dict[str, Any]:
    """Private attributes and cached properties are left out, since they are not stored."""
    cls, attributes = type(value), getattr(value, "__dict__", {})
    if isinstance(value, BaseModel):
        return {name: attributes.get(name) for name in cls.__pydantic_fields__} | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {name: each for name, each in attributes.items() if not name.startswith("_") and not hasattr(cls, name)}
