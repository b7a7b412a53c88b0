"""Generated types, each with a strategy for its valid values."""

import dataclasses
import datetime as dt
from collections import deque
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Optional, Union
from uuid import UUID
from zoneinfo import ZoneInfo

from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, HttpUrl, PlainSerializer, RootModel, create_model
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

LISBON = ZoneInfo("Europe/Lisbon")
ZONES = [None, dt.UTC, LISBON, ZoneInfo("Asia/Kathmandu"), dt.timezone(dt.timedelta(hours=2, seconds=7))]
REPEATED_HOUR = [dt.datetime(2026, 10, 25, 1, 30, tzinfo=LISBON, fold=fold) for fold in (0, 1)]


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Kind(NamedTuple):
    annotation: Any
    values: st.SearchStrategy


texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=6) | st.sampled_from(
    ["$vidima", "value", "1", "red", "2026-01-01", " a\r\nb "]
)
times = st.sampled_from(ZONES)
KEYS = [
    Kind(str, texts),
    Kind(int, st.integers(-(2**70), 2**70)),
    Kind(bool, st.booleans()),
    Kind(Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    Kind(dt.date, st.dates()),
    Kind(UUID, st.uuids()),
    Kind(bytes, st.binary(max_size=5)),
    Kind(Colour, st.sampled_from(Colour)),
    Kind(Level, st.sampled_from(Level)),
    Kind(tuple[int, str], st.tuples(st.integers(0, 3), texts)),
]
SCALARS = [
    *KEYS,
    Kind(float, st.floats()),
    Kind(dt.datetime, st.datetimes(dt.datetime(1800, 1, 1), timezones=times) | st.sampled_from(REPEATED_HOUR)),
    Kind(dt.time, st.times(timezones=times)),
    Kind(dt.timedelta, st.timedeltas(dt.timedelta(days=-9999), dt.timedelta(days=9999))),
    Kind(Literal["a", 1, None], st.sampled_from(["a", 1, None])),
    Kind(Path, st.sampled_from([Path("a/b"), Path("/")])),
    Kind(IPv4Address, st.ip_addresses(v=4)),
    Kind(HttpUrl, st.just(HttpUrl("https://example.test/a?b=1"))),
]
anything = st.recursive(
    st.one_of(st.none(), *(kind.values for kind in SCALARS)),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
# These are valid as members alone: a model's validators have already run when a node returns it.
MEMBERS = [
    Kind(Annotated[int, AfterValidator(lambda cents: cents * 100)], st.integers(0, 9)),
    Kind(Annotated[Decimal, PlainSerializer(lambda amount: round(amount))], st.decimals(0, 9, places=3)),
    Kind(Annotated[str, PlainSerializer(lambda iban: "****")], texts),
]


def _collections(kind):
    items = st.lists(kind.values, max_size=2)
    return st.sampled_from(
        [
            Kind(list[kind.annotation], items),
            Kind(tuple[kind.annotation, ...], items.map(tuple)),
            Kind(Sequence[kind.annotation], items | items.map(tuple)),
            Kind(deque[kind.annotation], items.map(deque)),
            Kind(Optional[kind.annotation], st.none() | kind.values),  # noqa: UP045
        ]
    )


@st.composite
def _keyed(draw, inner):
    keys, value = draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=2)), draw(inner)
    key = _union(keys)
    if draw(st.booleans()):
        return Kind(frozenset[key.annotation], st.frozensets(key.values, max_size=3))
    mapping = draw(st.sampled_from([dict, Mapping]))
    return Kind(mapping[key.annotation, value.annotation], st.dictionaries(key.values, value.values, max_size=2))


def _union(kinds):
    return Kind(Union[tuple(kind.annotation for kind in kinds)], st.one_of(kind.values for kind in kinds))  # noqa: UP007


@st.composite
def _plain_records(draw, inner):
    members = dict(zip(["first_one", "second"], draw(st.lists(inner, min_size=1, max_size=2)), strict=False))
    hints = {name: kind.annotation for name, kind in members.items()}
    cls = draw(
        st.sampled_from(
            [
                dataclasses.make_dataclass("Data", list(hints.items()), frozen=True),
                NamedTuple("Named", list(hints.items())),
                TypedDict("Typed", hints),
            ]
        )
    )
    return Kind(cls, st.builds(cls, **{name: kind.values for name, kind in members.items()}))


@st.composite
def models(draw, inner):
    kinds = draw(st.lists(inner | st.sampled_from(MEMBERS), min_size=1, max_size=3))
    members = dict(zip(["amount_usd", "paid_to", "notes"], kinds, strict=False))
    spellings = [{}, {"alias": "A"}, {"serialization_alias": "S"}, {"validation_alias": "V"}]
    fields = {
        name: (kind.annotation, Field(**{key: name + end for key, end in draw(st.sampled_from(spellings)).items()}))
        for name, kind in members.items()
    }
    fields["remark"] = (
        str | None,
        Field(None, **{key: "remark" + end for key, end in draw(st.sampled_from(spellings)).items()}),
    )
    configs = [{}, {"alias_generator": to_camel}, {"extra": "allow"}, {"ser_json_timedelta": "float"}, {"frozen": True}]
    config = draw(st.sampled_from(configs))
    cls = create_model(draw(st.sampled_from(["Order", "Refund"])), __config__=ConfigDict(**config), **fields)
    given = {name: kind.values for name, kind in members.items()} | ({"other": anything} if "extra" in config else {})
    values = st.fixed_dictionaries(given, optional={"remark": st.none() | texts})
    return Kind(cls, values.map(lambda values: cls.model_validate(values, by_name=True)))


def _root(kind):
    cls = create_model("Wrapped", __base__=RootModel[kind.annotation])
    return Kind(cls, kind.values.map(cls))


def _subclass(kind):
    cls = create_model("Special", __base__=kind.annotation, rush=(bool, True))

    def special(value: BaseModel):
        return cls.model_construct(value.model_fields_set, **value.__dict__, **(value.model_extra or {}))

    return Kind(kind.annotation, kind.values | kind.values.map(special))


kinds = st.recursive(
    st.sampled_from([*SCALARS, Kind(Any, anything)]),
    lambda inner: st.one_of(
        inner.flatmap(_collections),
        _keyed(inner),
        st.lists(inner, min_size=2, max_size=3).map(_union),
        _plain_records(inner),
        models(inner),
        models(inner).map(_subclass),
        inner.map(_root),
    ),
    max_leaves=5,
)
