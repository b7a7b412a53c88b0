from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from html.parser import HTMLParser
from typing import Annotated, Literal
from uuid import UUID

import pytest
from django.http import QueryDict
from django.template.loader import render_to_string
from django.utils.http import urlencode
from pydantic import BaseModel, Field, model_validator

from workflow.web.forms.typed import Entry, TypedForm

pytestmark = pytest.mark.sqlite


class Tier(Enum):
    FREE = 1
    PAID = 2


class Line(BaseModel):
    sku: str
    count: int = Field(default=1, gt=0)


class Order(BaseModel):
    lines: list[Line]
    gift: Line | None = None
    total_usd: Decimal = Field(alias="total", decimal_places=2)

    @model_validator(mode="after")
    def has_lines(self):
        if not self.lines:
            raise ValueError("an order needs a line")
        return self


class Tree(BaseModel):
    values: int
    branches: list["Tree"] = []


class Submitted(HTMLParser):
    """What a browser would send for a form left as it was drawn."""

    def __init__(self, form):
        super().__init__()
        self.data, self.open = {}, None
        self.feed(render_to_string("vidima/parts/typed_form.html", {"form": form}))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "input" and (attrs["type"] != "checkbox" or "checked" in attrs):
            self.data.setdefault(attrs["name"], []).append(attrs.get("value", "on" * ("checked" in attrs)))
        elif tag in ("textarea", "select"):
            self.open = attrs["name"]
        elif tag == "option" and "selected" in attrs:
            self.data[self.open] = [attrs["value"]]

    def handle_data(self, text):
        if self.lasttag == "textarea" and self.open:
            self.data[self.open] = [text.removeprefix("\n").replace("\r\n", "\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        if tag == "textarea":
            self.open = None


def post(annotation, data, initial=None, **entry):
    return TypedForm([Entry("x", annotation, **entry)], QueryDict(urlencode(data, doseq=True)), initial=initial)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "\n  two\nlines <b> "),
        (str | None, None),
        (int, 0),
        (float, -1.5),
        (Decimal, Decimal("12.50")),
        (bool, True),
        (bool, False),
        (bool | None, False),
        (bool | None, None),
        (Literal["a", "b"], "b"),
        (Literal[0, 2], 0),
        (Tier, Tier.PAID),
        (set[Tier], {Tier.FREE}),
        (date, date(2026, 3, 4)),
        (time, time(9, 30, 5)),
        (datetime, datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)),
        (UUID, UUID(int=7)),
        (list[int], [3, 1]),
        (list[str], []),
        (tuple[str, ...], ("a", "b c")),
        (list[str], ["two\nlines", "", " padded "]),
        (dict[str, Decimal], {"a": Decimal("1.10")}),
        (dict[str, int], {}),
        (int | str, "seven"),
        (Order, Order(lines=[Line(sku="a"), Line(sku="b", count=3)], total="4.00")),
        (Order, Order(lines=[Line(sku="a")], gift=Line(sku="g"), total="0")),
        (Tree, Tree(values=1, branches=[Tree(values=2)])),
    ],
)
def test_a_value_comes_back_from_an_untouched_form(annotation, value):
    drawn = TypedForm([Entry("x", annotation)], initial={"x": value})
    form = post(annotation, Submitted(drawn).data, initial={"x": value})
    assert form.is_valid(), form.errors
    assert form.values == {"x": value}
    assert type(form.values["x"]) is type(value)


@pytest.mark.parametrize(
    ("annotation", "typed", "message"),
    [
        (str, " \r\n", "required"),
        (str, "a\x00b", "Null characters"),
        (Annotated[str, Field(max_length=2)], "abc", "at most 2"),
        (int, "1.5", "whole number"),
        (Decimal, "1,5", "Enter a number"),
        (Decimal, "NaN", "Enter a number"),
        (date, "03/04/2026", "valid date"),
        (list[int], "1\r\nx", "Item 2: Input should be a valid integer"),
        (dict[str, int], "{", "valid JSON"),
        pytest.param(dict[str, int], "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_value_is_named_beside_its_field_and_kept(annotation, typed, message):
    form = post(annotation, {"x": typed})
    assert message in form.errors["x"][0]
    assert Submitted(form).data["x"] == [typed]


def test_a_choice_that_was_not_offered_is_refused():
    assert "valid choice" in post(Literal["a"], {"x": "z"}).errors["x"][0]


def test_an_error_deep_in_a_list_lands_on_its_own_row():
    rows = {"_row": ["x.lines.0", "x.lines.4"], "x.lines.0.sku": "a", "x.lines.4.sku": "b", "x.lines.4.count": "0"}
    assert post(Order, rows | {"x.total_usd": "1"}).errors == {"x.lines.4.count": ["Input should be greater than 0"]}


def test_a_rule_over_a_whole_model_is_named_above_the_form():
    assert post(Order, {"x.total_usd": "1"}).non_field_errors() == ["X: an order needs a line"]


def test_rows_are_added_and_removed_without_losing_what_was_typed():
    added = post(list[Line], {"_row": "x.0", "x.0.sku": "a", "x.0.count": "5", "_add": "x"})
    assert not added.is_valid()
    assert not added.errors
    sent = Submitted(added).data
    assert sent == {"_row": ["x.0", "x.1"], "x.0.sku": ["a"], "x.0.count": ["5"], "x.1.sku": [""], "x.1.count": ["1"]}

    removed = post(list[Line], sent | {"x.1.sku": "b", "_remove": "x.0"})
    form = post(list[Line], Submitted(removed).data)
    assert form.is_valid()
    assert form.values == {"x": [Line(sku="b")]}


def test_a_blank_number_takes_its_default_but_erased_text_stays_erased():
    number, text = post(int, {"x": ""}, default=3), post(str, {"x": ""}, default="plain")
    assert number.is_valid() and text.is_valid()
    assert (number.values, text.values) == ({"x": 3}, {"x": ""})
