"""An operator's day, in a browser."""

from datetime import date
from typing import Annotated

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect
from pydantic import Field

from tests.browser import fill_in_sign_in, sign_in
from tests.harness import ADA, Handle, run, work
from tests.workflow.machine.effects import around
from tests.workflow.web.people import PASSWORD
from vidima import END, START, Budget, Flow, Input, Patch, Price, Prompt, State
from workflow import health
from workflow.actions import retry_thread
from workflow.broker import BULK_QUEUE, QUEUE
from workflow.calls.models import StandIn
from workflow.models import ProcessHeartbeat, Thread
from workflow.runtime.registry import add_flow
from workflow.store import clock

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]

Order = Annotated[str, Field(pattern=r"^ORD-\d{6}$")]


class Complaint(State):
    order: Input[Order]
    story: Input[str]
    earlier_order: Input[Order | None]
    coupon: Input[Annotated[str, Field(min_length=4)]] = Input("NONE")
    bought: Input[date | None] = Input(None)


@pytest.fixture
def complaints(transactional_db, person):
    flow = Flow("complaints", Complaint, budget=Budget(usd="0.000001"))

    @flow.recorded()
    def answer(complaint, ctx):
        ctx.ask(
            Prompt("reply", "Apologise", version="1"),
            {},
            model=StandIn("large", lambda *_: "Sorry", price=Price(input="11", output="33")),
        )
        return Patch()

    flow.chain(START, answer, END)
    add_flow(flow)
    person("otto", "operator"), person("alma", "admin", email="alma@example.test")
    return flow


def test_from_the_start_form_to_a_thread_that_its_budget_stops(live_server, complaints, page):
    sign_in(page, f"{live_server}/start/complaints/", "otto", PASSWORD)
    order, story = page.get_by_label("Order", exact=True), page.get_by_label("Story")
    start = page.get_by_role("button", name="Start thread")
    assert story.bounding_box()["height"] > 2 * order.bounding_box()["height"]
    order.fill("123")
    story.fill("It came late.\nAnd broken.")
    page.get_by_label("Earlier order").fill(" ")
    page.get_by_label("Coupon").clear()
    start.click()
    expect(page.locator(".error")).to_have_text(["Write “ORD-”, then 6 digits."])
    page.wait_for_load_state()

    order.fill("ORD-123456")
    Session.objects.all().delete()
    start.click()
    fill_in_sign_in(page, "otto", PASSWORD)
    expect(story).to_have_value("It came late.\nAnd broken.")
    start.dblclick()
    no_worker = page.get_by_text("No worker is running")
    expect(no_worker).to_be_visible()
    thread = Handle(Thread.objects.get().id)
    assert [thread.state[name] for name in ("earlier_order", "coupon", "bought")] == [None, "NONE", None]

    seen_at = clock.now() + health.DELETED_AFTER  # so that it stays alive
    ProcessHeartbeat(
        role="worker", process="1", queues=[QUEUE, BULK_QUEUE], reaches_broker=True, seen_at=seen_at
    ).save()
    expect(no_worker).to_be_hidden()
    work()
    expect(page.locator("#way-forward")).to_contain_text("Ask alma.")
    assert str(thread.id) in page.get_by_role("link", name="alma").get_attribute("href")

    ProcessHeartbeat.objects.all().delete()
    page.goto(f"{live_server}/start/complaints/")
    expect(story).to_have_value("")
    page.get_by_role("link", name="Start many from a file").click()
    rows = {"name": "rows.csv", "mimeType": "text/csv", "buffer": b"order,story,earlier_order\nORD-000001,Late,\n"}
    page.locator("[type=file]").set_input_files(rows)
    page.locator("main form .primary").click()
    page.get_by_role("form", name="Start").locator(".primary").click()
    expect(page.get_by_role("region", name="Progress")).to_be_visible()
    expect(no_worker).to_be_visible()


def test_a_failed_thread_stays_current_and_a_repeated_cancel_acts_once(live_server, complaints, new_page):
    thread = run(around("pure", *[ValueError()] * 6, fallback=False).flow)
    page = new_page()
    sign_in(page, f"{live_server}/threads/{thread.id}/", "otto", PASSWORD)
    expect(page.locator("#status")).to_have_text("Failed")
    retry_thread(thread.id, by=ADA, reason="From another tab")
    expect(page.locator("#status")).to_have_text("Running")
    work()
    expect(page.locator("#status")).to_have_text("Failed")

    page.get_by_role("link", name="Cancel thread").click()
    page.get_by_label("Reason").fill("Not needed")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.route("**/cancel/", lambda route: route.fulfill(status=204), times=1)  # the page stays, as on a slow server
    with page.expect_response("**/cancel/"):
        page.get_by_role("button", name="Cancel thread").dblclick()
    assert len(posts) == 1

    # The server gets the form, and then gets it again, as from a browser without the script.
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert page.request.post(page.url, data=posts[0].post_data, headers=headers).ok
    page.evaluate("document.querySelector('main form').submit()")
    expect(page.locator("#status")).to_have_text("Cancelled")
    expect(page.get_by_role("region", name="Interventions")).to_contain_text("Not needed")
    assert len(thread.events("thread.cancelled")) == 1
