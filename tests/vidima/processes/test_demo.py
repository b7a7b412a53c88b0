import json
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from vidima.examples.services import published_url

TICKET = "The florist on Quay Street charged me twice on Friday, $24.50 each time. Please refund one."


def payments(installation, thread):
    ledger = json.load(urlopen(published_url(installation.home)))
    return [payment["amount_usd"] for payment in ledger["payments"] if payment["ticket"] == thread]


@pytest.mark.browser
@pytest.mark.sqlite
def test_a_ticket_goes_from_operator_to_reviewer_to_one_refund_and_an_auditor_reads_its_path(installation, new_page):
    installation.demo()
    assert {"completed", "waiting_for_human_review"} <= {thread["status"] for thread in installation.threads()}

    def visit(role, path):
        page = new_page()
        sign_in(page, installation.url + path, role, installation.passwords[role])
        return page

    operator = visit("operator", "/start/support/")
    operator.get_by_label("Text").fill(TICKET)
    operator.get_by_role("button", name="Start thread").click()
    operator.wait_for_url("**/threads/*/")
    thread = operator.url.split("/")[-2]
    installation.wait_until_settled()

    reviewer = visit("reviewer", "/review/")
    decision = reviewer.get_by_role("region", name="Decision")
    reviewer.get_by_role("link", name="florist on Quay Street").click()
    reviewer.get_by_label("Comment").fill("They had a voucher, so refund $20.")
    reviewer.get_by_role("button", name="Request changes").click()
    expect(decision).to_contain_text("Changes requested")
    installation.wait_until_settled()
    assert payments(installation, thread) == []

    reviewer.goto(f"{installation.url}/review/")
    reviewer.get_by_role("link", name="florist on Quay Street").click()
    expect(reviewer.get_by_role("main")).to_contain_text("$20.00")
    reviewer.get_by_role("button", name="Approve").click()
    expect(decision).to_contain_text("Approved")
    expect(operator.get_by_role("region", name="Path")).to_contain_text("Refund")  # with no reload
    installation.wait_until_settled()
    assert payments(installation, thread) == ["20.00"]

    auditor = visit("auditor", "/audit/")
    auditor.locator(f'a[href*="{thread}"]').first.click()
    visited = ["Draft answer", "Policy check", "Human review"] * 2 + ["Refund", "Send approved"]
    expect(auditor.get_by_role("region", name="Timeline").locator("a[id^=step-]")).to_contain_text(visited)
    assert installation.show(thread)["status"] == "completed"
