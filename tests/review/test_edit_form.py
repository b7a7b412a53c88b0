"""Saving a form changes only what was touched."""

import re
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.http import QueryDict
from django.utils.http import urlencode
from playwright.sync_api import expect
from pydantic import BaseModel, ConfigDict, Field

from tests.browser import sign_in
from tests.harness import run
from tests.review.test_editable_members import ARGUMENTS, clerk, drawn, reviewing
from tests.review.test_editing import edit
from tests.workflow.calls.server import server  # noqa: F401
from tests.workflow.calls.wire import Say
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import answer, moved_on
from tests.workflow.web.test_typed_forms import Submitted
from workflow.definition.codec import Codec
from workflow.web.forms.edits import RevisingForm
from workflow.web.forms.typed import Entry, TypedForm

BERLIN, EAST = ZoneInfo("Europe/Berlin"), timezone(timedelta(hours=2))


class Colour(Enum):
    RED = 1
    BLUE = 2
    GREEN = 3


class Stop(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str
    at: datetime


class Visit(BaseModel):
    model_config = ConfigDict(extra="allow")
    title: str
    offset: datetime
    zoned: datetime
    naive: datetime
    call_at: time
    copies: list[str] | None
    nobody: list[str] | None
    no_stops: list[Stop] | None
    note: str | None
    blank: str
    letter: str
    odd_text: str
    ratio: float
    fee_usd: Decimal = Field(alias="fee")
    colours: list[Colour]
    tags: set[str]
    either: int | str
    table: dict[str, Decimal]
    reference: UUID
    stops: list[Stop]


VISIT = Visit(
    title="Boiler",
    offset=datetime(2026, 7, 1, 0, 30, 0, 123456, EAST),
    zoned=datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=1),
    naive=datetime(2026, 7, 1, 9),
    call_at=time(9, 30, 0, 5, EAST),
    copies=[],
    nobody=None,
    no_stops=None,
    note="",
    blank="",
    letter="Dear Ann,\r\nhello\r\n",
    odd_text="\n a\rb\nc\r\n ",
    ratio=0.1 + 0.2,
    fee="1.500",
    colours=[Colour.GREEN, Colour.RED, Colour.GREEN],
    tags={"x", "y", "z"},
    either="7",
    table={"a": Decimal("1.10")},
    reference=UUID(int=7),
    stops=[
        Stop(name="first", at=datetime(2026, 1, 1, 8, 0, 0, 1, UTC)),
        Stop(name="second", at=datetime(2026, 1, 2, 8, 0, 0, 2, BERLIN), bay=4),
    ],
    order_number="PO-88",
)
CODEC = Codec(Visit)
(STORED,) = CODEC.encode([VISIT])


def posted(form, changes):
    return QueryDict(urlencode(Submitted(form).data | changes, doseq=True))


def saved(changes, after=None):
    return RevisingForm("x", CODEC, STORED, posted(after or RevisingForm("x", CODEC, STORED), changes))


def stored_with(**members):
    return CODEC.encode([VISIT.model_copy(update=members)])[0]


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("title", "Boiler repair", "Boiler repair"),
        ("offset", "2026-07-02T01:00", datetime(2026, 7, 2, 1, tzinfo=EAST)),
        ("zoned", "2026-07-01T12:00", datetime(2026, 7, 1, 12, tzinfo=BERLIN)),
        ("zoned", "2026-10-25T02:45", datetime(2026, 10, 25, 2, 45, tzinfo=BERLIN, fold=1)),
        ("naive", "2026-07-01T10:00", datetime(2026, 7, 1, 10)),
        ("call_at", "10:00", time(10, tzinfo=EAST)),
        ("letter", "Dear Bo,\r\nhello", "Dear Bo,\r\nhello"),
        ("colours", ["1", "2", "3"], [Colour.GREEN, Colour.RED, Colour.GREEN, Colour.BLUE]),
        ("fee_usd", "2.50", Decimal("2.50")),
        ("either", "7", 7),
        ("table", '{"a": 12345678901234567.89}', {"a": Decimal("12345678901234567.89")}),
    ],
)
def test_one_member_is_changed_and_no_other(name, typed, value):
    form = saved({f"x.{name}": typed})
    assert form.is_valid(), form.errors
    assert form.revised == stored_with(**{name: value})


def test_a_time_says_which_clock_it_is_on():
    fields = RevisingForm("x", CODEC, STORED).fields
    said = [fields[f"x.{name}"].help_text for name in ("offset", "zoned", "naive", "call_at")]
    assert said == ["Time in UTC+02:00.", "Time in Europe/Berlin.", "", "Time in UTC+02:00."]


def test_a_time_that_the_clocks_skip_is_refused():
    assert saved({"x.zoned": "2026-03-29T02:30"}).errors == {"x.zoned": ["The clocks skip this time in Europe/Berlin."]}


def test_a_row_keeps_its_members_when_the_one_before_it_is_removed():
    form = saved({"x.stops.1.name": "last"}, after=saved({"_remove": "x.stops.0"}))
    assert form.is_valid(), form.errors
    assert form.revised == stored_with(stops=[VISIT.stops[1].model_copy(update={"name": "last"})])


def test_a_new_row_takes_nothing_from_one_that_was_removed():
    added = saved({"_add": "x.stops"}, after=saved({"_remove": "x.stops.1"}))
    form = saved({"x.stops.2.name": "new", "x.stops.2.at": "2026-05-05T05:05"}, after=added)
    assert form.is_valid(), form.errors
    first, new = CODEC.decode([form.revised])[0].stops
    assert (first, new) == (VISIT.stops[0], Stop(name="new", at=datetime(2026, 5, 5, 5, 5, tzinfo=UTC)))


def test_a_form_with_initial_values_keeps_them_too():
    """As when a thread is run again, or an effect is settled with a late result."""
    entries, initial = [Entry("x", Visit)], {"x": VISIT}
    form = TypedForm(entries, posted(TypedForm(entries, initial=initial), {"x.title": "New"}), initial=initial)
    assert form.is_valid(), form.errors
    assert CODEC.encode([form.values["x"]]) == [stored_with(title="New")]


def test_an_untouched_initial_value_must_still_be_valid():
    class Parcel(BaseModel):
        kilos: int = Field(le=20)

    entries, initial = [Entry("x", Parcel)], {"x": Parcel.model_construct(kilos=30)}
    form = TypedForm(entries, posted(TypedForm(entries, initial=initial), {}), initial=initial)
    assert form.errors == {"x.kilos": ["Input should be less than or equal to 20"]}


@pytest.mark.django_db(transaction=True)
def test_a_tools_arguments_are_edited_in_a_form_made_from_its_parameters(rita, server):  # noqa: F811
    flow, paid = clerk(["amount_usd"])
    server.will(Say("", calls=[("refund", ARGUMENTS)]), Say("Done."))
    first = moved_on(run(flow).id)
    fields = rita.get(f"/review/{first.id}/edit/").context["form"].fields
    assert [(each.label, "readonly" in each.widget.attrs) for each in fields.values()] == [
        ("Account", True),
        ("Amount USD", False),
    ]
    form, amount = drawn(rita, first), list(fields)[1]
    assert "less than or equal to 100" in edit(rita, first, **form | {amount: "101"}).context["form"].errors[amount][0]
    edit(rita, first, **form | {amount: "8"})
    answer(rita, moved_on(first.thread_id), "approved")
    moved_on(first.thread_id)
    assert paid == [("A-1", Decimal(8))]


@pytest.mark.browser
@pytest.mark.sqlite
@pytest.mark.parametrize("editable", [True, ["title"]])
def test_in_a_browser_the_title_alone_is_changed(live_server, transactional_db, person, page, editable):
    person("ada", "reviewer")
    thread = run(reviewing(Visit, editable), asked=VISIT)
    before = thread.state["draft"]
    sign_in(page, f"{live_server}/review/{moved_on(thread.id).id}/edit/", "ada", PASSWORD)
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Nothing is changed yet")).to_be_visible()
    page.get_by_label("Title").fill("Boiler repair")
    page.get_by_role("button", name="Save").click()
    expect(page).to_have_url(re.compile("checking"))
    assert thread.state["draft"] == before | {"title": "Boiler repair"}
