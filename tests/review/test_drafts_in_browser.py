"""What a reviewer has typed or chosen outlasts reloads, errors and a new sign-in, and nobody else gets it."""

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect
from pydantic import BaseModel

from review.models import Decision
from tests.browser import fill_in_sign_in, sign_in
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import moved_on
from vidima import END, START, Flow, Input, Replace, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM
from workflow.runtime.registry import add_flow

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


class Line(BaseModel):
    what: str


class Order(BaseModel):
    note: str
    urgent: bool
    lines: list[Line]


class Ordering(State):
    text: Input[str]
    order: Replace[Order]


def an_order():
    flow = Flow("orders", Ordering)

    @flow.pure(writes=[Ordering.order])
    def draft(state, ctx):
        return Ordering.order.set(Order(note="As drafted", urgent=False, lines=[Line(what="ink")]))

    gate = flow.gate("check", subject=Ordering.order, editable=True)
    flow.chain(START, draft, gate)
    flow.outcomes(gate, approved=END, rejected=END)
    add_flow(flow)
    return moved_on(start_thread(flow, {"text": "x"}, by=PROGRAM).id)


def stored(page):
    page.wait_for_load_state()
    return page.evaluate("Object.entries(sessionStorage).filter(([key]) => key.startsWith('vidima:')).join()")


def test_an_edit_outlasts_a_reload_and_a_sign_in_and_is_dropped_once_saved(live_server, transactional_db, person, page):
    person("ada", "reviewer")
    request = an_order()
    sign_in(page, f"{live_server}/review/{request.id}/edit/", "ada", PASSWORD)
    page.get_by_label("Note").fill("My words")
    page.get_by_label("Urgent").check()
    page.reload()
    expect(page.get_by_label("Note")).to_have_value("My words")
    expect(page.get_by_text("It has not been sent")).to_be_visible()

    page.get_by_role("button", name="Add Lines").click()
    expect(page.get_by_label("What")).to_have_count(2)
    page.wait_for_load_state()
    page.get_by_label("What").last.fill("paper")
    Session.objects.all().delete()
    page.get_by_role("button", name="Save").click()
    fill_in_sign_in(page, "ada", PASSWORD)
    expect(page.get_by_label("What").last).to_have_value("paper")
    expect(page.get_by_label("Urgent")).to_be_checked()
    assert not Decision.objects.exists()

    page.get_by_role("button", name="Save").click()
    page.wait_for_url(lambda url: "/edit/" not in url)
    moved_on(request.thread_id)
    expect(page.get_by_role("region", name="Order")).to_contain_text("paper")
    expect(page.get_by_role("region", name="Order")).to_contain_text("My words")
    assert "My words" not in stored(page)


def test_a_draft_is_dropped_on_request_at_sign_out_and_for_the_next_person(live_server, refunds, person, page):
    person("ada", "reviewer"), person("bob", "reviewer")
    address, comment = f"{live_server}/review/{refunds.waiting().id}/", page.get_by_label("Comment")
    sign_in(page, address, "ada", PASSWORD)
    comment.fill("Second thoughts")
    page.reload()
    with page.expect_navigation():
        page.get_by_role("button", name="Discard it").click()
    assert (stored(page), comment.input_value()) == ("", "")

    comment.fill("Private to Ada")
    Session.objects.all().delete()  # the page's next poll leads to the sign-in
    fill_in_sign_in(page, "bob", PASSWORD)
    assert (stored(page), comment.input_value()) == ("", "")

    comment.fill("Private to Bob")
    assert "Private to Bob" in stored(page)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert stored(page) == ""


def test_an_answer_that_fails_says_so_and_stays_chosen(live_server, refunds, person, page):
    person("ada", "reviewer")
    request = refunds.waiting()
    address = f"{live_server}/review/{request.id}/"
    sign_in(page, address, "ada", PASSWORD)
    page.get_by_role("button", name="Reject").click()
    expect(page.get_by_role("alert")).to_contain_text("needs a comment")
    expect(page.locator("#chosen")).to_have_text("Ctrl+Enter: Reject")
    expect(page.get_by_label("Comment")).to_be_focused()
    page.keyboard.type("Not ours")

    unsent = page.get_by_text("The server did not confirm your answer")
    for fail in (lambda route: route.abort(), lambda route: route.fulfill(status=502)):
        page.route(address, fail, times=1)
        with page.expect_request(address):
            page.keyboard.press("Control+Enter")
        expect(unsent).to_be_in_viewport()
    expect(page.locator("#offline")).to_be_hidden()  # a poll has succeeded since
    expect(unsent).to_be_visible()
    assert not Decision.objects.exists()

    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Decision")).to_contain_text("Rejected")
    assert (request.decisions.get().outcome, stored(page)) == ("rejected", "")
