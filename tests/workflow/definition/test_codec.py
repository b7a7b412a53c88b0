"""A value of a declared type comes back the same, or the type is refused when the flow loads."""

import dataclasses
import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar

import pydantic
import pytest
from dateutil import tz
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    FutureDatetime,
    Json,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    TypeAdapter,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json
from typing_extensions import TypeAliasType, TypedDict

from tests.workflow.definition.generated import LISBON, REPEATED_HOUR, Colour, kinds, models
from vidima import FlowError, Replace, State
from workflow.definition.codec import Codec
from workflow.definition.converters import BYTES_AS_BASE64, Unstorable, same
from workflow.definition.stored_json import labelled, plain, read_json

T = TypeVar("T")
seeded = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stored(annotation, value):
    return from_json(to_json(Codec(annotation).encode([value])[0]))


def after_restart(annotation, value):
    return Codec(annotation).decode([stored(annotation, value)])[0]


def fields_set_in(value):
    """The set members of every model in a value, at any depth."""
    if isinstance(value, BaseModel):
        return [value.model_fields_set, fields_set_in(dict(value))]
    if dataclasses.is_dataclass(value):
        return fields_set_in(vars(value))
    if isinstance(value, dict):
        return fields_set_in(list(value.values()))
    return [fields_set_in(item) for item in value] if isinstance(value, list | tuple | deque) else None


@seeded
@given(models(kinds), st.data())
def test_a_generated_model_comes_back_the_same(kind, data):
    value = data.draw(kind.values)
    back = after_restart(kind.annotation, value)
    assert same(back, value)
    assert back == value or "nan" in repr(value)
    assert fields_set_in(back) == fields_set_in(value)


@seeded
@given(models(kinds), st.data())
def test_what_the_released_format_could_store_reads_as_it_did(kind, data):
    adapter = TypeAdapter(list[kind.annotation], config=BYTES_AS_BASE64)
    value = data.draw(kind.values)
    try:
        text = adapter.dump_json([value], by_alias=True, round_trip=True, warnings="error")
        (then,) = adapter.validate_json(text)
    except (ValueError, TypeError):
        return
    if then == value and b"$vidima" not in text:
        assert same(Codec(kind.annotation).decode(from_json(text))[0], then)


@seeded
@given(models(kinds), st.data())
def test_an_edit_of_one_member_leaves_a_generated_one_as_it_was(kind, data):
    subject = create_model("Subject", title=(str, ...), rest=(kind.annotation, ...))
    before = stored(subject, subject(title="old", rest=data.draw(kind.values)))
    assert Codec(subject).revise(before, plain(before) | {"title": "new"}) == before | {"title": "new"}


class Point:
    def __init__(self, x):
        self.x = x

    def __eq__(self, other):
        return isinstance(other, Point) and other.x == self.x


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Puppy(Dog):
    weeks: int = 3


class Card(BaseModel):
    kind: Literal["card"] = "card"
    last: str


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
    last: str


class Tree(BaseModel):
    children: list["Tree"] = []
    weight: Decimal | None = None


class Loose(BaseModel):
    model_config = ConfigDict(use_enum_values=True)
    fee: Decimal = 0
    note: str = None
    tags: tuple[str, ...] = Field(default_factory=list)
    colour: Colour = Colour.RED
    scan: bytes = b""


class Split(BaseModel):
    words: list[str]

    @field_validator("words", mode="before")
    @classmethod
    def split(cls, text):
        return text.split()


class Rounded(BaseModel):
    amount: Decimal

    @field_serializer("amount")
    def cents(self, amount):
        return f"{amount:.2f}"


class Encoded(BaseModel):
    text: Base64Str
    numbers: Json[list[int]]


class Extras(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Decimal]


class Box(BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass
class Pair(Generic[T]):
    left: T
    rest: list[T]
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.rest = [*self.rest, self.left]
        self.total = len(self.rest)
        self.label = f"pair of {self.left}"


@pydantic.dataclasses.dataclass(config=ConfigDict(alias_generator=to_camel, populate_by_name=True))
class Checked:
    paid_to: str
    cents: int = Field(0, serialization_alias="amountCents")


class Partial(TypedDict):
    paid_on: Annotated[dt.date, Field(alias="paidOn")]
    note: NotRequired[str]


Nested = TypeAliasType("Nested", "Decimal | list[Nested]")
WrittenPoint = Annotated[
    Point, PlainValidator(lambda x: x if isinstance(x, Point) else Point(x)), PlainSerializer(lambda point: point.x)
]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((dt.datetime, moment) for moment in REPEATED_HOUR),
        (float, float("inf")),
        (Fraction, Fraction(1, 3)),
        (str | dt.date, dt.date(2026, 1, 1)),
        (dt.date | str, "2026-01-01"),
        (float | Decimal | int, Decimal("1.0")),
        (Cat | Dog, Dog(name="Rex")),
        (Dog, Puppy(name="Rex")),
        (Annotated[Card | Bank, Field(discriminator="kind")], Bank(last="12")),
        (Tree, Tree(children=[Tree(weight="1.50")])),
        (Loose, Loose(scan=b"\xff\x00")),
        (Loose, Loose(colour=Colour.BLUE)),
        (Split, Split(words="a b")),
        (Rounded, Rounded(amount="1.005")),
        (Encoded, Encoded(text="aGk=", numbers="[1]")),
        (Extras, Extras(tip="1.50")),
        (Box[Decimal], Box[Decimal](item="2.0")),
        (Pair[Decimal], Pair(Decimal(1), [])),
        (Checked, Checked(paid_to="Ana", cents=500)),
        (Partial, {"paid_on": dt.date(2026, 1, 1)}),
        (Nested, [Decimal(1), [Decimal("2.0")]]),
        (NewType("Cents", int), 5),
        (WrittenPoint, Point(3)),
        (Counter[str], Counter("aab")),
        (OrderedDict[str, int], OrderedDict(b=1, a=2)),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (dict[str, Any], {"paid": Decimal("1.50"), "pair": (1, 2), "pet": Cat(name="Tom"), "colour": Colour.RED}),
        (JsonValue, {"$vidima": "decimal", "value": "1"}),
    ],
)
def test_it_comes_back_the_same(annotation, value):
    assert same(after_restart(annotation, value), value)


@pytest.mark.parametrize("zone", [LISBON, tz.gettz("Europe/Lisbon")])
def test_a_day_after_a_stored_time_is_the_same_hour_across_a_clock_change(zone):
    back = after_restart(dt.datetime, dt.datetime(2026, 3, 28, 9, tzinfo=zone))
    assert (back + dt.timedelta(days=1)).isoformat() == "2026-03-29T09:00:00+01:00"


def test_other_programs_get_plain_json_and_reviewers_see_the_zone_and_the_class():
    moment = stored(dt.datetime, dt.datetime(2026, 7, 1, 9, tzinfo=LISBON))
    assert (plain(moment), labelled(moment)) == (
        "2026-07-01T09:00:00+01:00",
        "2026-07-01T09:00:00+01:00 (Europe/Lisbon)",
    )
    pet = stored(Cat | Dog, Dog(name="Rex"))
    assert (plain(pet), labelled(pet)) == ({"name": "Rex"}, {"(type)": "Dog", "name": "Rex"})
    assert labelled(stored(Card | Bank | None, Bank(last="12"))) == {"kind": "bank", "last": "12"}


class Address(BaseModel):
    city: str = ""
    floor: int | None = None


class Update(BaseModel):
    id: str
    email: str | None = None
    phone: str | None = Field(None, alias="tel")
    address: Address = Address()
    others: list[Address] = []


@pytest.mark.parametrize("annotation", [Update, Update | None, Update | Cat, Any, pydantic.RootModel[Update]])
@pytest.mark.parametrize(
    ("edit", "added"),
    [
        ({}, {}),
        ({"id": "2"}, {"id": "2"}),
        ({"tel": "123"}, {"phone": "123"}),
        ({"address": {"city": "Porto", "floor": None}}, {"address": {"city": "Porto"}}),
        ({"others": [{"city": "Faro"}, {"city": "", "floor": 2}]}, {"others": [{"city": "Faro"}, {"floor": 2}]}),
    ],
)
def test_an_edit_sets_the_members_that_it_changes_and_no_others(annotation, edit, added):
    given = {"id": "1", "email": None, "others": [{"floor": 2}]}
    value = annotation(given) if annotation is pydantic.RootModel[Update] else Update(**given)
    before = stored(annotation, value)
    after = from_json(to_json(Codec(annotation).revise(before, plain(before) | edit)))
    assert Codec(annotation).decode([after])[0].model_dump(exclude_unset=True) == given | added
    assert plain(after) == plain(before) | plain(stored(Update, Update(**plain(before) | edit)))


def test_unset_members_are_shown_like_the_rest_and_an_untagged_model_has_them_all_set():
    shown = {"city": "", "floor": 2}
    assert plain(stored(Address, Address(floor=2))) == labelled(stored(Address | Cat, Address(floor=2))) == shown
    assert Codec(Address).decode([shown])[0].model_fields_set == {"city", "floor"}


def test_a_dataclass_keeps_what_it_derives_beside_its_fields():
    assert after_restart(Pair[int], Pair(1, [])).label == "pair of 1"


def test_reading_runs_no_validator():
    runs = []

    class Due(BaseModel):
        at: FutureDatetime

        @model_validator(mode="after")
        def count(self):
            runs.append(self)
            return self

    (back,) = Codec(Annotated[Due, AfterValidator(runs.append)]).decode([{"at": "2001-01-01T00:00:00Z"}])
    assert (back.at.year, runs) == (2001, [])


class Private(BaseModel):
    _token: str = PrivateAttr("")


class Excluded(BaseModel):
    token: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (list[SecretStr], "SecretStr would be stored unencrypted"),
        (Private, "private attribute Private._token"),
        (Box[Excluded], "Excluded.token has exclude=True"),
        (Callable[[], int], "Callable cannot be stored"),
        (Iterable[int], "Iterable cannot be stored"),
        (Point, "Unable to generate"),
    ],
)
def test_a_type_that_would_not_come_back_is_refused_when_the_state_is_declared(annotation, cause):
    with pytest.raises(FlowError, match=f"Job.result: .*{cause}"):

        class Job(State):
            result: Replace[annotation]


class Line(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    at: dt.datetime = REPEATED_HOUR[1]
    note: str = Field("", max_length=5, alias="Note")


class Invoice(BaseModel):
    lines: list[Line] = Field(min_length=1)
    count: int = 0

    @model_validator(mode="after")
    def counted(self):
        self.count = len(self.lines)
        return self


def test_a_bound_that_a_copy_got_round_is_refused():
    with pytest.raises(Unstorable, match=r"lines: .*at least 1"):
        stored(Order := create_model("Order", lines=(list[int], Field(min_length=1))), Order.model_construct(lines=[]))


def test_an_edit_keeps_untouched_members_of_moved_rows_and_derives_the_rest():
    codec, before = Codec(Invoice), stored(Invoice, Invoice(lines=[Line(cents=1), Line(cents=2), Line(cents=3)]))
    edit = plain(before)
    edit["lines"] = [edit["lines"][1] | {"Note": "hi"}, edit["lines"][2]]
    (after,) = codec.decode([codec.revise(before, edit)])
    assert same(after, Invoice(lines=[Line(cents=2, Note="hi"), Line(cents=3)]))


def test_an_edit_is_checked_by_the_type():
    before = stored(Invoice, Invoice(lines=[Line(cents=1)]))
    with pytest.raises(Unstorable) as refusal:
        Codec(Invoice).revise(before, {"lines": [plain(before)["lines"][0] | {"Note": "far too long"}]})
    assert list(refusal.value.problems) == [("lines", 0, "Note")]


@pytest.mark.parametrize(("annotation", "pet"), [(Cat | Dog, Dog(name="Rex")), (Dog, Puppy(name="Rex", weeks=9))])
def test_an_edit_keeps_the_class(annotation, pet):
    codec, before = Codec(annotation), stored(annotation, pet)
    (after,) = codec.decode([codec.revise(before, plain(before) | {"name": "Max"})])
    assert same(after, pet.model_copy(update={"name": "Max"}))


def test_a_path_names_a_member_by_its_name_or_its_alias():
    codec = Codec(Invoice | None)
    assert codec.stored_path("lines.*.note") == codec.stored_path("lines.*.Note") == ("lines", "*", "Note")
    with pytest.raises(Unstorable, match=r"no member `lines\.note`"):
        codec.stored_path("lines.note")


def test_a_strict_type_takes_its_json_from_outside():
    class Strict(NamedTuple):
        day: Annotated[dt.date, Field(strict=True)]
        count: pydantic.StrictInt

    assert Codec(Strict).parse(["2026-01-02", 1]) == (dt.date(2026, 1, 2), 1)
    with pytest.raises(Unstorable):
        Codec(Strict).parse(["2026-01-02", "1"])


def test_json_keeps_the_digits_of_a_long_number():
    assert read_json("[12345678901234567.89, 0.1, 1e400]") == [Decimal("12345678901234567.89"), 0.1, Decimal("1e400")]
