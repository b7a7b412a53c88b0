"""A form changes just what the person changed, and a heading or a total states no amount that could mislead."""

import re
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Flag
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import QueryDict
from playwright.sync_api import expect
from pydantic import AfterValidator, BaseModel, create_model

from review.models import ReviewRequest, UnknownOutcome
from tests.browser import sign_in
from tests.harness import pass_time, run, start, work
from tests.workflow.web.people import PASSWORD
from vidima import END, START, Attachment, Flow, Patch, Replace, State
from workflow.definition.codec import Codec
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.store.queries import typed_state
from workflow.web.forms.edits import RevisingForm

pytestmark = pytest.mark.sqlite

RECEIPT = Attachment.of(b"hello", "text/plain", name="receipt.txt")


@pytest.fixture
def rita(transactional_db, person, client_of):
    return client_of(person("rita", "reviewer", "admin"))


def gated(kind, value, **options):
    class Things(State):
        things: Replace[kind]

    flow, paid = Flow("things", Things), []
    read = flow.pure(name="read", writes=[Things.things])(lambda state, ctx: Things.things.set(value))
    gate = flow.gate("look", subject=Things.things, **options)
    pay = flow.non_idempotent(name="pay", approval=gate)(lambda state, ctx, it: paid.append(it.value) or Patch())
    flow.chain(START, read, gate)
    flow.outcomes(gate, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow, paid


def approve_first_item_at(client, amount):
    request = ReviewRequest.objects.get()
    answer = {"outcome": "approved", "manifest_digest": request.manifest_digest}
    assert client.post(f"/review/{request.id}/", answer | {"edit": 0, "item0.amount_usd": amount}).status_code == 302
    work()


@pytest.mark.parametrize("editable", [True, ["*.amount_usd"]])
def test_an_item_that_is_edited_in_the_table_keeps_its_files(rita, editable):
    class Expense(BaseModel):
        amount_usd: Decimal
        receipt: Attachment
        bill: Attachment | None
        more: list[Attachment]
        lost: Attachment | None = None
        at: datetime = datetime(2026, 7, 1, 9)
        tags: dict[str, str] = {"trip": "Oslo"}

    expense = Expense(amount_usd=10, receipt=RECEIPT, bill=RECEIPT, more=[RECEIPT])
    flow, paid = gated(list[Expense], [expense], per_item=True, editable=editable)
    run(flow)
    approve_first_item_at(rita, "8")
    assert paid == [[expense.model_copy(update={"amount_usd": 8})]]


def test_and_the_default_of_a_member_that_a_deploy_has_added(rita):
    old = create_model("Line", amount_usd=Decimal)
    run(gated(list[old], [old(amount_usd=10)], per_item=True, editable=True)[0])
    forget_added_flows()
    flow, paid = gated(
        list[create_model("Line", amount_usd=Decimal, taxed=(bool, True))], [], per_item=True, editable=True
    )
    add_flow(flow)
    approve_first_item_at(rita, "8")
    assert [(line.amount_usd, line.taxed) for line in paid[0]] == [(8, True)]


class Line(BaseModel):
    quantity: int
    unit_price_usd: Decimal


class Order(BaseModel):
    vendor: str
    lines: list[Line]
    shipping_usd: Decimal


LAPTOPS = [Line(quantity=10, unit_price_usd=900)]


@pytest.mark.parametrize(
    ("kind", "value", "title"),
    [(Order, Order(vendor="Acme", lines=LAPTOPS, shipping_usd=12), "Pay: Acme"), (list[Line], LAPTOPS, "Pay: 1 item")],
)
def test_neither_shipping_nor_a_unit_price_is_given_as_the_total(rita, kind, value, title):
    run(gated(kind, value, per_item=kind is not Order)[0])
    page = rita.get(f"/review/{ReviewRequest.objects.get().id}/").text
    assert re.sub("<.*?>", "", re.search("<h1>(.*?)</h1>", page)[1]) == title
    assert "data-total" not in page


def test_a_list_of_more_than_a_thousand_controls_can_be_edited(rita):
    thread = run(gated(list[Line], LAPTOPS * 340, editable=True)[0])
    request = ReviewRequest.objects.get()
    posted = {"_digest": request.manifest_digest, "_row": [f"things.{at}" for at in range(340)]}
    for at in range(340):
        posted |= {f"things.{at}.quantity": 10 if at else 2, f"things.{at}.unit_price_usd": 900}
    rita.post(f"/review/{request.id}/edit/", posted)
    assert [line["quantity"] for line in thread.state["things"]] == [2] + [10] * 339


def test_none_in_a_list_of_text_is_not_shown_as_the_word():
    codec = Codec(list[str | None])
    assert RevisingForm("words", codec, *codec.encode([["a", None]])).fields["words"].initial == ["a", None]


def test_a_reconciliation_keeps_the_zone_of_a_late_result_and_takes_a_file(rita):
    class Booking(BaseModel):
        at: datetime
        label: Attachment | None = None

    class Booked(State):
        booking: Replace[Booking]

    flow, booking = Flow("booked", Booked), Booking(at=datetime(2026, 7, 1, 9, tzinfo=ZoneInfo("America/New_York")))
    book = flow.non_idempotent(name="book", writes=[Booked.booking])(lambda state, ctx: Booked.booking.set(booking))
    flow.chain(START, book, END)
    thread = start(flow)
    late = thread.claim(flow)
    pass_time(minutes=1)
    late.perform().commit()
    answer = {"_answer": "happened", "_reason": "Seen", "_late_results": 1, "booking.at": "2026-07-01T09:00"}
    rita.post(
        f"/reconcile/{UnknownOutcome.objects.get().id}/", answer | {"booking.label": SimpleUploadedFile("a.txt", b"hi")}
    )
    work()
    stored = typed_state(thread.row).booking
    assert (stored.at, stored.label.data) == (booking.at, b"hi")


@pytest.mark.browser
def test_a_time_on_a_whole_minute_does_not_count_as_edited(live_server, page, person):
    class Slot(BaseModel):
        at: datetime

    run(gated(list[Slot], [Slot(at=datetime(2026, 7, 1, 9))], per_item=True, editable=True, independent=True)[0])
    person("rita", "reviewer")
    sign_in(page, f"{live_server.url}/review/{ReviewRequest.objects.get().id}/", "rita", PASSWORD)
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.get_by_label("At of item 1").fill("2026-07-01T10:00")
    expect(page.get_by_role("button", name="Save changes")).to_be_visible()


def revised(kind, value, posted):
    codec = Codec(kind)
    form = RevisingForm("it", codec, codec.store([value])[0], QueryDict(posted))
    return codec.decode([form.revised])[0] if form.is_valid() else form.errors


def test_a_row_keeps_its_own_members_when_another_is_removed_and_one_is_added():
    class Line(BaseModel):
        name: str
        at: datetime
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]

    zones = ("Europe/Paris", "Africa/Johannesburg")  # the same offset
    lines = [Line(name=zone, at=datetime(2026, 7, 1, 9, tzinfo=ZoneInfo(zone)), cents=2) for zone in zones]
    posted = "_row=it.1&_row=it.2&it.1.name=B&it.2.name=C&it.2.at=2026-07-01T10:00&it.2.cents=3"
    kept, added = revised(list[Line], lines, posted)
    assert (kept.name, kept.at.tzinfo.key, kept.cents, added.cents) == ("B", zones[1], 200, 300)


def test_a_value_that_no_choice_stands_for_is_shown_as_json():
    right = Flag("Right", ["READ", "WRITE"])
    codec = Codec(right)
    assert RevisingForm("it", codec, codec.store([right.READ | right.WRITE])[0])["it"].value() == "3"


def test_choices_that_differ_only_in_case_are_shown_as_written():
    assert RevisingForm("it", Codec(Literal["mW", "mw", "Mw"]), "mw").fields["it"].choices[1:] == [
        (each, each) for each in ("mW", "mw", "Mw")
    ]


@pytest.mark.parametrize(
    ("kind", "value", "typed", "result"),
    [
        (Decimal | str, Decimal("1.10"), '"2.10"', Decimal("2.10")),
        (dict[str, Any], {"usd": Decimal(1)}, '{"usd": "2.10"}', {"usd": Decimal("2.10")}),
        (list[list[int]] | None, [[1]], "[]", []),
    ],
)
def test_typed_json_keeps_the_type_of_what_it_replaces_and_may_be_empty(kind, value, typed, result):
    assert revised(kind, value, f"it={typed}") == result


def test_a_cleared_member_does_not_become_its_default():
    line = create_model("Line", quantity=(int, 1))
    assert revised(line, line(quantity=5), "it.quantity=") == {"it.quantity": ["This field is required."]}


@pytest.mark.browser
def test_a_total_is_unknown_once_an_item_is_edited_as_json(live_server, transactional_db, person, page):
    @dataclass
    class Line:
        sku: str
        amount_usd: Decimal

    person("rita", "reviewer")
    run(gated(list[Line], [Line("a", Decimal(10))], per_item=True, editable=True)[0])
    sign_in(page, f"{live_server}/review/{ReviewRequest.objects.get().id}/", "rita", PASSWORD)
    page.get_by_label("Item 1", exact=True).fill('{"sku": "a", "amount_usd": "9000"}')
    expect(page.locator("[data-total]")).to_have_text("unknown")
