"""The pages keep faith with whoever uses them."""

import re
import time
from types import SimpleNamespace

import pytest
from django.contrib.sessions.models import Session
from django.core.cache import cache
from django.test import Client
from playwright.sync_api import expect

from review.models import Decision, ReviewRequest
from tests.browser import fill_in_sign_in, sign_in
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import answer, moved_on
from workflow.models import Thread

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


@pytest.fixture
def open_request(live_server, refunds, person, new_page):
    person("ada", "reviewer")

    def visit(text="a double charge", **options):
        request, page = refunds.waiting(text), new_page(**options)
        sign_in(page, f"{live_server}/review/{request.id}/", "ada", PASSWORD)
        return request, page

    return visit


def press(page, name):
    page.get_by_role("button", name=name).click()


def decision(page):
    return page.get_by_role("region", name="Decision")


@pytest.mark.parametrize("scripts", [True, False])
def test_a_reviewer_asks_for_changes_then_approves_and_back_shows_the_decision(open_request, refunds, scripts):
    request, page = open_request(java_script_enabled=scripts)
    press(page, "Request changes")
    expect(page.get_by_role("alert")).to_contain_text("needs a comment")
    page.get_by_label("Comment").fill("Be warmer")
    press(page, "Request changes")
    expect(decision(page)).to_contain_text("Changes requested")

    moved_on(request.thread_id)
    page.get_by_role("link", name="Back to the queue").click()
    page.get_by_role("link", name="a double charge").click()
    press(page, "Approve")
    expect(decision(page)).to_contain_text("Approved")
    moved_on(request.thread_id)
    assert [offer.text for offer in refunds.paid] == ["Draft 2 for a double charge"]

    page.get_by_role("link", name="Back to the queue").click()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    for _ in range(1 if scripts else 2):  # without scripts, the answer made a page of its own
        page.go_back()
        expect(decision(page)).to_contain_text("Approved")
        expect(page.get_by_role("button", name="Approve")).to_have_count(0)


@pytest.mark.parametrize("cookies_too", [False, True])
def test_an_expired_sign_in_records_nothing_and_comes_back_with_the_comment(open_request, cookies_too):
    _, page = open_request()
    address = page.url
    page.route("**/standing/", lambda route: route.fulfill(status=204))  # so that the click is what meets the expiry
    page.reload()
    page.get_by_label("Comment").fill("Half a thought")
    Session.objects.all().delete()
    if cookies_too:
        page.context.clear_cookies()
    press(page, "Approve")

    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_role("navigation")).to_have_count(0)
    fill_in_sign_in(page, "ada", PASSWORD)
    expect(page).to_have_url(address)
    expect(page.get_by_label("Comment")).to_have_value("Half a thought")
    assert not Decision.objects.exists()


def test_a_request_that_someone_else_closes_loses_its_buttons_and_keeps_text_and_focus(open_request, rob):
    request, page = open_request()
    comment = page.get_by_label("Comment")
    comment.press_sequentially("Half a")
    answer(rob, request, "rejected", "Not ours")
    expect(decision(page)).to_contain_text("Not ours")
    page.keyboard.type(" thought")
    expect(comment).to_have_value("Half a thought")
    expect(page.get_by_role("button", name=re.compile("Approve|Reject|Request changes|Claim|Skip"))).to_have_count(0)
    expect(page.get_by_role("button", name="Take the next")).to_be_visible()


def test_the_loser_of_a_race_is_told(open_request, rob):
    request, page = open_request()
    page.route("**/standing/", lambda route: route.fulfill(status=204))
    page.reload()
    page.get_by_label("Comment").fill("Half a thought")
    answer(rob, request, "rejected", "Not ours")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("rob rejected first")
    expect(decision(page)).to_contain_text("Half a thought")


def test_a_lock_out_says_how_long_it_lasts(live_server, transactional_db, person, page, monkeypatch):
    person("ben", "reviewer")
    start = time.time()
    now = SimpleNamespace(time=lambda: start, monotonic=time.monotonic, sleep=time.sleep)
    monkeypatch.setattr("allauth.core.internal.ratelimit.time", now)
    cache.clear()
    for _ in range(5):
        Client().post("/accounts/login/", {"login": "ben", "password": "a guess"})
    page.goto(f"{live_server}/review/")
    page.get_by_label("Username").fill("ben")
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("Wait 5 minutes")
    start += 5 * 60
    fill_in_sign_in(page, "ben", PASSWORD)
    cache.clear()


def test_a_hostile_draft_is_shown_as_text_and_loads_nothing(open_request, live_server):
    markup = f'<script>document.title="ran"</script><img src="{live_server}/pixel">![x]({live_server}/pixel)'
    _, page = open_request(f"{markup} pay \u202e001\u200b")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.reload()
    draft = page.get_by_role("region", name="Offer")
    expect(draft).to_contain_text(markup)
    expect(draft.locator("mark")).to_have_text(["U+202E", "U+200B"])
    expect(page.get_by_text("hidden or direction-changing")).to_be_visible()
    assert page.title() != "ran"
    assert not [url for url in asked if "pixel" in url]


def test_the_page_fits_a_phone_and_tells_local_time(open_request):
    _, page = open_request("w" * 300, viewport={"width": 360, "height": 700}, timezone_id="Asia/Tokyo", locale="en-GB")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    press(page, "Approve")
    expect(decision(page)).to_contain_text("Approved")
    closed = ReviewRequest.objects.get().closed_at
    expect(decision(page).locator("time")).to_contain_text(f"{(closed.hour + 9) % 24:02}:{closed:%M:%S}")


def test_an_operator_starts_a_thread_and_watches_it_move(live_server, refunds, person, page):
    person("otto", "operator")
    sign_in(page, live_server.url, "otto", PASSWORD)
    page.get_by_role("link", name="Start a thread").click()
    page.get_by_label("Text").fill("a double charge")
    page.get_by_role("button", name="Start thread").dblclick()
    expect(page.locator("#status")).to_have_text("Running")
    moved_on(Thread.objects.get().id)
    expect(page.locator("#status")).to_have_text("Needs review")
    expect(page.get_by_role("region", name="Path")).to_contain_text("money would move")

    page.get_by_role("navigation", name="Main").get_by_role("link", name="Threads").click()
    row = page.get_by_role("link", name="a double charge")
    row.focus()
    refunds.start("a newcomer")
    expect(page.get_by_role("link", name="a newcomer")).to_be_visible()
    expect(row).to_be_focused()
