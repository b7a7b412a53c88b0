"""Changes that need no new version, and those that only look like one."""

from dataclasses import make_dataclass
from decimal import Decimal
from enum import Enum
from typing import Literal, NamedTuple
from uuid import UUID, uuid4

import pytest
from pydantic import ConfigDict, Field, create_model

from tests.workflow.moves.flows import refunds, state_with
from vidima import Append, Input, Replace, Sum
from workflow.runtime.differences import StoredFlow, breaking


def model(config=None, **more):
    return create_model("Refund", __config__=config, usd=(Decimal, ...), **more)


def changes(old, new):
    before, after = (refunds(state=state_with(**fields)) for fields in (old, new))
    return breaking(StoredFlow.of(before), after)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (model(), model(fee=(int, 3))),
        (model(), model(tags=(list[str], Field(default_factory=list)))),
        (model(), model(inner=(model(more=(int, ...)) | None, None))),
        (list[model()], list[model(fee=(int, 3))]),
        (dict[str, model() | None], dict[str, model(fee=(int, 3)) | None]),
        (make_dataclass("A", [("a", int)]), make_dataclass("A", [("a", int), ("b", str, "")])),
        (Literal["a"], Literal["a", "b"]),
        (Enum("Way", {"IN": 1}), Enum("Way", {"IN": 1, "OUT": 2})),
        (int, int | None),
    ],
)
def test_a_type_may_grow_and_may_not_shrink(old, new):
    assert changes({"value": Replace[old]}, {"value": Replace[new]}) == []
    assert changes({"value": Replace[new]}, {"value": Replace[old]}) != []


class Pair(NamedTuple):
    a: int


class Triple(NamedTuple):
    a: int
    b: int = 0


ALLOW = ConfigDict(extra="allow")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (model(), model(fee=(int, ...)), "`value.fee` was added"),
        (model(), model(id=(UUID, Field(default_factory=uuid4))), "`value.id` was added"),
        (model(ALLOW), model(ALLOW, fee=(int, 3)), "`value.fee` was added"),
        (Pair, Triple, "`value.b` was added"),
        (model() | int, model(fee=(int, 3)) | int, "usd"),
        (int, float, "`value` was int and is now float"),
    ],
)
def test_a_change_that_could_alter_a_stored_value_is_named(old, new, named):
    assert named in "\n".join(changes({"value": Replace[old]}, {"value": Replace[new]}))


def test_a_new_field_needs_a_default():
    assert changes({}, {"a": (Input[int], 1), "b": (Replace[str], ""), "c": Append[int], "d": Sum[int]}) == []
    assert changes({}, {"a": Input[int]}) == ["the field a was added, and has no default"]
    assert changes({"a": Sum[int]}, {}) == ["the field a was removed"]
    assert changes({"a": Sum[int]}, {"a": Replace[int]}) == ["`rule` of the field a was sum and is now replace"]
