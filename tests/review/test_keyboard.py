"""The desk, with no mouse."""

import pytest
from playwright.sync_api import expect

from review.models import Decision, ReviewRequest
from tests.browser import sign_in
from tests.servers import wait_until
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import Refunds, moved_on

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


@pytest.fixture
def desk(live_server, transactional_db, person, page):
    person("ada", "reviewer")

    def sit_down():
        sign_in(page, f"{live_server}/review/", "ada", PASSWORD)
        page.wait_for_load_state()
        return page

    return sit_down


def reach(page, text):
    expect(page.get_by_role("region", name="Offer")).to_contain_text(text)
    page.wait_for_load_state()


def test_a_reviewer_clears_ten_requests(desk, ranked):
    requests = [ranked.waiting(f"case {number}.", amount_usd=100 - number) for number in range(10)]
    answers = ["a", "r", "a", "c", "a", "a", "r", "a", "a", "a"]
    page = desk()
    page.keyboard.press("n")
    for number, key in enumerate(answers):
        reach(page, f"case {number}.")
        page.keyboard.press(key)
        page.keyboard.type("" if key == "a" else "a reason")
        page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Decision")).to_contain_text("Approved")
    page.keyboard.press("u")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    outcomes = {"a": "approved", "r": "rejected", "c": "changes"}
    assert [request.decisions.get().outcome for request in requests] == [outcomes[key] for key in answers]
    assert "a reason" not in page.evaluate("Object.values(sessionStorage)")


def test_no_stray_typing_and_no_one_stroke_decides(desk, refunds):
    refunds.waiting()
    page, sent = desk(), []
    page.keyboard.press("n")
    reach(page, "Draft 1")
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    for stroke in ("Control+Enter", "Enter", "Space", "a", "Space", "a", "Enter", "Escape", "Control+Enter"):
        page.keyboard.press(stroke)
    expect(page.locator("#chosen")).to_contain_text("Choose an answer first")
    expect(page.get_by_label("Comment")).to_have_value(" a\n")
    assert sent == []


def test_the_second_half_of_a_double_click_does_not_approve_the_next_request(desk, refunds):
    refunds.waiting()
    page = desk()
    page.keyboard.press("n")
    reach(page, "Draft 1")
    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_label("Comment").fill("No")
    page.get_by_role("button", name="Reject").click()
    expect(page.get_by_role("region", name="Decision")).to_contain_text("Rejected")


def test_search_move_claim_edit_and_hand_over(desk, person):
    flow = Refunds(editable=True)
    request = [flow.waiting(text) for text in ("a card", "a fee", "another fee")][2]
    rob, page = person("rob", "reviewer"), desk()
    page.keyboard.type("/fee\n")
    expect(page.get_by_text("2 matches")).to_be_visible()
    page.wait_for_load_state()
    page.keyboard.type("jjkj\n")
    reach(page, "another fee")
    page.keyboard.press("m")
    expect(page.get_by_role("button", name="Release")).to_be_visible()
    page.wait_for_load_state()

    page.keyboard.press("e")
    expect(page.get_by_label("Text")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.type("5")
    page.keyboard.press("Control+Enter")
    wait_until(Decision.objects.exists, "the edit")
    edited = moved_on(request.thread_id)
    reach(page, "$5.00")
    expect(page.get_by_role("region", name="Since the last round").locator("del")).to_have_text("$20.00")

    page.keyboard.type("hr")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Handed")).to_be_visible()
    assert ReviewRequest.objects.get(id=edited.id).holder == rob


def test_the_help_sheet_can_turn_single_keys_off(desk, refunds):
    refunds.waiting()
    page = desk()
    page.keyboard.press("?")
    page.get_by_label("Use single keys").uncheck()
    page.keyboard.press("Escape")
    page.reload()
    page.keyboard.press("j")
    expect(page.locator("body")).to_be_focused()


def test_ctrl_enter_sends_the_answer_that_has_the_focus(desk, refunds):
    request, page = refunds.waiting(), desk()
    page.keyboard.press("n")
    reach(page, "Draft 1")
    page.keyboard.type("aNo, after all")
    for _ in range(3):
        page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Reject")).to_be_focused()
    expect(page.locator("#chosen")).to_be_empty()
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Decision")).to_contain_text("Rejected")
    assert request.decisions.get().outcome == "rejected"


def test_no_key_sends_an_answer_or_an_edit_from_a_control_that_means_something_else(desk):
    Refunds(editable=True).waiting()
    page, sent = desk(), []
    page.keyboard.press("n")
    reach(page, "Draft 1")
    page.get_by_role("button", name="Approve").focus()
    page.get_by_label("Then open the next request").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Choose one of")
    expect(page.get_by_label("Comment")).to_be_focused()

    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    for other in ("Skip", "Reject"):
        page.keyboard.press("Escape")
        page.keyboard.press("a")
        page.get_by_role("button", name=other).focus()
        page.get_by_label("Comment").press("Control+Enter")
        expect(page.locator("#chosen")).to_contain_text("Choose an answer first")
    page.get_by_role("button", name="Skip").press("Control+Enter")

    page.keyboard.press("e")
    page.get_by_label("Text").fill("Mine")
    page.get_by_role("link", name="Cancel").press("Control+Enter")
    page.keyboard.press("Enter")
    reach(page, "Draft 1")
    assert sent == []
