import json
from urllib.request import urlopen

import pytest
import urllib3
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.servers import wait_until
from vidima.examples.payables.samples import ORDERS, SCANS, scan
from vidima.examples.services import published_url

TICKET = "The florist on Quay Street charged me twice on Friday, $24.50 each time. Please refund one."


def payments(installation, thread):
    ledger = json.load(urlopen(published_url(installation.home)))
    return [payment["amount_usd"] for payment in ledger["payments"] if payment["ticket"] == thread]


@pytest.mark.browser
@pytest.mark.sqlite
def test_both_examples_work_from_start_to_payment(installation, new_page):
    installation.demo()
    assert {"completed", "waiting_for_human_review"} <= {thread["status"] for thread in installation.threads()}

    def visit(role, path):
        page = new_page()
        sign_in(page, installation.url + path, role, installation.passwords[role])
        return page

    # One test, since the demo is slow to start.
    operator = refund_a_ticket(installation, visit)
    pay_invoices(installation, operator, visit("facilities", "/review/"))


def refund_a_ticket(installation, visit):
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
    return operator


def pay_invoices(installation, operator, reviewer):
    folder = installation.home / "examples" / "payables"

    def books(part):
        return json.loads((folder / "books.json").read_text())[part]

    def reserved():
        return {each["order"] for each in books("reservations").values()}

    # By the schedule: more at once than the ledger takes, and several of each vendor.
    swept = {f"PO-{number}" for number in (1020, 1021, 1024, 1025, 1028, 1029)}
    for order in swept:
        (folder / "part").write_bytes(scan(order))
        (folder / "part").rename(folder / "inbox" / f"{order}.pdf")
    make_due = "UPDATE vidima_workflow_storedschedule SET next_due = datetime('now', '-1 second') RETURNING 1"
    wait_until(lambda: installation.query(make_due), "the schedule")

    headers = {"Authorization": f"Bearer {installation.run('token', 'add', 'operator').stdout.strip()}"}
    fields = {"body": json.dumps({"flow": "payables", "input": {}}), "scan": ("scan.pdf", SCANS["routine-1"])}
    sent = urllib3.request("POST", f"{installation.url}/api/v1/threads", fields=fields, headers=headers, timeout=90)

    operator.goto(f"{installation.url}/start/payables/")
    operator.get_by_label("Scan").set_input_files(folder / "scans" / "overcharged.pdf")
    operator.get_by_role("button", name="Start thread").click()
    wait_until(lambda: reserved() >= {*swept, "PO-1000", "PO-1004"}, "the reservations")
    installation.wait_until_settled()

    lines = ORDERS["PO-1004"].lines
    reviewer.reload()
    reviewer.get_by_role("link", name="invoice L-7041").click()
    expect(reviewer.locator(".file-page").first).not_to_have_js_property("naturalWidth", 0)
    reviewer.get_by_label("Amount USD of item 1").fill(str(lines[0].amount_usd))
    reviewer.get_by_label("Reject item 5").check()
    reviewer.get_by_label("Comment").fill("As ordered.")
    reviewer.get_by_role("button", name="Approve").click()
    expect(reviewer.get_by_role("region", name="Decision")).to_contain_text("by facilities")

    operator.goto(f"{installation.url}/threads/{sent.json()['id']}/cancel/")
    operator.get_by_label("Reason").fill("Sent in error.")
    operator.get_by_role("button", name="Cancel thread").click()
    wait_until(lambda: "PO-1000" not in reserved(), "the release")
    installation.wait_until_settled()
    paid = [each["usd"] for _, each in books("payments") if each["order"] != "PO-1009"]  # a sample of the demo
    assert (paid, books("throttled")) == ([str(sum(line.amount_usd for line in lines))], 0)
