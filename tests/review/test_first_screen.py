"""The policy result with its reason, and the answers, are in view at once, whatever the request holds."""

from datetime import timedelta
from decimal import Decimal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from tests.browser import sign_in
from tests.documents import scanned_image, scanned_pdf
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import Refunds, moved_on
from vidima import END, START, Append, Attachment, Flow, Input, Patch, PolicyResult, Replace, Risk, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM
from workflow.runtime.registry import add_flow

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]

LAPTOP, PHONE = {"width": 1366, "height": 633}, {"width": 390, "height": 720}
REASON = "The total of $10,250.00 is over the limit of $5,000.00, and the vendor's bank account changed this month."
IS_ON_TOP = """(part) => {
  const element = part.closest("a, button, summary, p");
  const { left, right, top, bottom } = element.getBoundingClientRect();
  return [top + 2, bottom - 2].every((y) => element.contains(document.elementFromPoint((left + right) / 2, y)));
}"""


class Line(BaseModel):
    description: str
    amount_usd: Decimal


class Invoice(State):
    scan: Input[Attachment]
    lines: Replace[list[Line]]
    policy: Replace[PolicyResult]
    feedback: Append[str]


def payables():
    flow = Flow("payables", Invoice)

    @flow.pure(writes=[Invoice.lines, Invoice.policy], max_visits=2)
    def read(invoice, ctx):
        lines = [Line(description=f"Steel bracket, size {100 + n}", amount_usd=12.5 * n) for n in range(1, 41)]
        policy = PolicyResult(allowed=False, reason=REASON, version="3", flags=["over_limit", "new_account"])
        return Invoice.lines.set(lines) | Invoice.policy.set(policy)

    gate = flow.gate(
        "check_invoice",
        subject=Invoice.lines,
        evidence=[Invoice.policy],
        feedback=Invoice.feedback,
        risk=lambda invoice: Risk(p_error=0.1, harm_usd="10250", review_usd="1.50"),
    )

    @flow.non_idempotent(approval=gate)
    def pay(invoice, ctx, lines):
        """Pay the vendor by bank transfer."""
        return Patch()

    flow.chain(START, read, gate)
    flow.outcomes(gate, approved=pay, changes=read, rejected=END)
    flow.chain(pay, END)
    add_flow(flow)
    return flow


def check_first_screen(page, *texts):
    answers = page.locator("[data-choose]").all()
    assert len(answers) == 3
    for part in (*answers, *map(page.get_by_text, texts)):
        assert part.evaluate(IS_ON_TOP), part
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


@pytest.mark.parametrize(("media_type", "scan"), [("application/pdf", scanned_pdf), ("image/png", scanned_image)])
def test_a_scanned_invoice_is_decided_at_a_glance_and_by_keyboard(
    live_server, transactional_db, person, page, tmp_path, media_type, scan
):
    person("ada", "reviewer"), person("bob", "reviewer")
    file = Attachment.of(scan(), media_type, name=f"invoice-2041.{media_type[-3:]}")
    request = moved_on(start_thread(payables(), {"scan": file}, by=PROGRAM).id)
    sign_in(page, f"{live_server}/review/{request.id}/", "ada", PASSWORD)
    document = page.locator(".file-page").first
    expect(document).not_to_have_js_property("naturalWidth", 0)

    for size in (LAPTOP, PHONE):
        page.set_viewport_size(size)
        page.evaluate("scrollTo(0, 0)")
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.screenshot(path=tmp_path / f"{size['width']}-{theme}.png")
            check_first_screen(page, "Against policy", REASON)
        expect(page.get_by_text("size 101").first).to_be_in_viewport()
        if size == LAPTOP:
            expect(document).to_be_in_viewport()
            left, right = (page.locator(part).bounding_box() for part in (".subject", ".file-card"))
            assert left["width"] > 400 and right["x"] > left["x"] + left["width"]
            expect(page.get_by_role("region", name="Input", exact=True)).to_have_count(0)  # the scan is shown once

        # Tab reaches the answers, and the dock hides nothing that has the focus.
        page.locator("#main").focus()
        for _ in range(40):
            page.keyboard.press("Tab")
            focused = page.locator(":focus")
            if focused.get_attribute("data-choose"):
                break
            assert not focused.evaluate("(element) => element.matches('a, summary')") or focused.evaluate(IS_ON_TOP)
        expect(page.get_by_role("button", name="Approve")).to_be_focused()
        check_first_screen(page, "Against policy", REASON)

    page.keyboard.type("aThe vendor confirmed it by phone")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Decision").get_by_text("by ada")).to_be_in_viewport()
    assert request.decisions.get().outcome == "approved"


def test_long_names_the_time_left_and_skipping(live_server, transactional_db, person, page):
    long = "w" * 60
    person(long, "reviewer")
    flow = Refunds(f"refunds_{long[:50]}", expires_after=timedelta(days=1, hours=23, minutes=30))
    first, second = flow.waiting(long * 3), flow.waiting("the second")
    sign_in(page, f"{live_server}/review/{first.id}/", long, PASSWORD)
    expect(page.locator(".page-head")).to_contain_text("expires in 1 day 23 hr")
    for size in (LAPTOP, PHONE):
        page.set_viewport_size(size)
        check_first_screen(page, "Within policy")

    page.keyboard.press("n")
    page.wait_for_url(f"**/{second.id}/")
    page.keyboard.press("n")
    expect(page.get_by_text("Open one that you skipped")).to_be_visible()
    page.wait_for_load_state()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
