"""The table of a request that is decided item by item."""

from datetime import date
from decimal import Decimal

import pytest
from django.urls import reverse
from playwright.sync_api import expect
from pydantic import BaseModel

from audit.integrity.database import verify_database
from review.models import Decision, ReviewRequest
from review.titles import default_title
from tests.browser import sign_in
from tests.harness import run
from tests.review.invoices import THIRTY_EIGHT, Invoices
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import moved_on
from vidima import END, START, Flow, Input, Replace, State

pytestmark = pytest.mark.sqlite


def post(client, request, outcome="approved", **fields):
    form = {"outcome": outcome, "comment": "why", "manifest_digest": request.manifest_digest, **fields}
    return client.post(f"/review/{request.id}/", form)


def test_the_server_takes_only_the_editable_members_of_named_items(transactional_db, rita, person, client_of):
    invoices = Invoices(editable=["*.amount_usd", "*.taxed"], title=lambda invoice: "Pay <b>Acme</b>")
    request = invoices.waiting(amounts=[1, 2, 3])
    assert "Pay &lt;b&gt;Acme" in rita.get("/review/").text
    for fields, why in [
        ({"edit": 1, "item1.amount_usd": "5000"}, "Item 2, Amount USD: "),
        ({"edit": 1, "item1.what": "Gold"}, "takes edits only to"),
        ({"outcome": "edited", "edit": 1, "item1.taxed": "on"}, "Nothing is changed"),
        ({"reject": ["3"]}, "does not have"),
        ({"reject": ["²"]}, "does not have"),
        ({"reject": [0, 1, 2]}, "Reject the request instead"),
    ]:
        refused = post(rita, request, **fields)
        assert (refused.status_code, why in refused.text) == (422, True), fields
    post(
        rita,
        request,
        reject=0,
        edit=[0, 1],
        **{"item0.amount_usd": "x", "item1.amount_usd": "7", "item2.amount_usd": "9"},
    )
    moved_on(request.thread_id)
    assert invoices.paid == [[7, 3]]
    page = rita.get(f"/review/{request.id}/").text
    assert all(words in page for words in ("Pay &lt;b&gt;Acme", "1 rejected, 1 edited", "$10.00", "Happened"))
    timeline = client_of(person("alma", "auditor")).get(reverse("vidima_audit:timeline", args=[request.thread_id]))
    assert "Of 3 items: 1 rejected, 1 edited" in timeline.text
    paying = request.thread.steps.get(node="pay")
    given = client_of(person("otto", "operator")).get(f"/threads/{request.thread_id}/steps/{paying.number}/").text
    assert [words in given for words in ("Part 0", "$2.00", "Part 1", "$7.00")] == [False, False, True, True]


def test_a_rejection_of_the_request_ignores_the_table(transactional_db, rita):
    request = Invoices().waiting(amounts=[1, 2])
    post(rita, request, "rejected", reject=0, edit=1, **{"item1.amount_usd": "x"})
    assert ReviewRequest.objects.values_list("status", "changed_items").get() == ("rejected", None)


class Part(BaseModel):
    code: str


class Delivery(BaseModel):
    day: date
    parts: list[Part]
    labels: dict[str, int]


@pytest.mark.parametrize(
    ("kind", "given", "posted", "after"),
    [
        (Decimal, ["1", "2"], {"item1": "2.5"}, "2.5"),
        (dict[str, int], [{"a": 1}, {"a": 2}], {"item1": '{"b": 3}'}, {"b": 3}),
        (
            Delivery,
            [{"day": "2026-01-01", "parts": [{"code": "a"}, {"code": "b"}], "labels": {"x": 1}}] * 2,
            {"item1.parts.1.code": "c"},
            {"day": "2026-01-01", "parts": [{"code": "a"}, {"code": "c"}], "labels": {"x": 1}},
        ),
    ],
)
def test_items_of_any_shape_can_be_edited(transactional_db, rita, kind, given, posted, after):
    class Listed(State):
        given: Input[list[kind]]
        things: Replace[list[kind]]

    flow = Flow("listed", Listed)
    gate = flow.gate("look", subject=Listed.things, per_item=True, editable=True)
    flow.chain(START, flow.pure(name="read", writes=[Listed.things])(lambda s, _: Listed.things.set(s.given)), gate)
    flow.outcomes(gate, approved=END, rejected=END)
    thread, request = run(flow, given=given), ReviewRequest.objects.get()
    assert f'name="{min(posted)}"' in rita.get(f"/review/{request.id}/").text
    post(rita, request, edit=1, **posted)
    assert thread.state["things"] == [given[0], after]
    assert "<ins>" in rita.get(f"/review/{request.id}/").text


def test_the_default_title_says_what_is_done_and_to_what(transactional_db):
    manifest = Invoices().waiting(amounts=[1]).manifest
    for subject, title in [
        ({"vendor": "Acme", "total_usd": "1200"}, "Pay: $1,200.00, Acme"),
        ({"text": "Sorry. " * 20, "refund_usd": "20"}, "Pay: $20.00"),
        ({"fee_usd": "1", "refund_usd": "20"}, "Pay"),
        ({"vendor": "Acme", "amount_eur": "90000", "fee_usd": "25"}, "Pay: Acme"),
        ({"amount_usd": "9E+4"}, "Pay: $90,000.00"),
        ("Dear Sam,\nhello", "Pay: Dear Sam, hello"),
        ([{"amount_usd": "1"}, {"amount_usd": None}], "Pay: 2 items"),
        ({"tool": "refund", "arguments": {"amount_usd": "5"}, "id": "call_1"}, "Refund: $5.00"),
    ]:
        assert default_title(manifest, subject) == title


@pytest.mark.browser
def test_a_reviewer_edits_one_item_and_rejects_two(live_server, transactional_db, person, new_page):
    person("ada", "reviewer")
    page = new_page(viewport={"width": 1366, "height": 633})
    invoices = Invoices()
    request = invoices.waiting()
    sign_in(page, f"{live_server}/review/{request.id}/", "ada", PASSWORD)
    expect(page.get_by_role("heading", level=1)).to_have_text("Pay: 40 items, $820.00")
    expect(page.get_by_role("region", name="Decision")).to_contain_text("Transfers each line to the vendor.")
    page.set_viewport_size({"width": 320, "height": 633})
    expect(page.locator(".per-item.stacked")).to_be_visible()
    assert page.locator(".per-item").evaluate("items => items.scrollWidth === items.clientWidth")
    page.get_by_label("Reject item 4", exact=True).check()
    page.set_viewport_size({"width": 1366, "height": 633})
    page.get_by_label("Reject item 18").check()
    page.get_by_label("Amount USD of item 6", exact=True).fill("5.50")
    page.reload()
    approve = page.get_by_role("button", name="Approve 38 of 40 (1 edited)")
    expect(page.locator("[data-total]")).to_have_text("$797.50")
    with page.expect_request(lambda sent: sent.method == "POST") as sent:
        approve.click()
    assert sent.value.post_data.count("amount_usd") == 1
    expect(page.get_by_role("alert")).to_contain_text("Rejecting an item")
    page.get_by_label("Comment").fill("not ordered")
    approve.click()
    expect(page.get_by_role("row", name="Part 17")).to_contain_text("Rejected")
    expect(page.get_by_text("Not yet")).to_be_visible()
    moved_on(request.thread_id)
    expect(page.get_by_text("Happened")).to_be_visible()
    assert (invoices.paid, Decision.objects.count()) == ([THIRTY_EIGHT], 1)

    request = Invoices(version=2, rechecks=True).waiting(amounts=[1, 2, 3])
    page.goto(f"{live_server}/review/{request.id}/")
    page.get_by_label("Reject item 2").check()
    page.get_by_label("Comment").fill("not ordered")
    page.get_by_role("button", name="Save changes").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Your edit is saved")
    moved_on(request.thread_id)
    expect(page.get_by_role("region", name="Since the last round")).to_contain_text("Rejected: item 2")
    verify_database()
