"""Chromium's virtual authenticator enrols, signs in and approves."""

from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from review.accounts.actions import named
from review.models import Decision
from tests.browser import add_authenticator, sign_in
from tests.review.invoices import Invoices
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import Refunds, moved_on
from workflow.machine.chain import INSTALLATION
from workflow.models import Event
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring
from workflow.signing.passkeys import check_statement
from workflow.store import blobs

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


@pytest.fixture
def guarded(transactional_db):
    return Refunds(passkey=True)


@pytest.fixture
def enrolled(live_server, person, new_page):
    """A page on `request`, for a new reviewer who has been led from there through adding a passkey."""

    def enrol(name, request):
        person(name, "reviewer")
        page, address = new_page(), f"{live_server}/review/{request.id}/"
        page.authenticator = add_authenticator(page)
        sign_in(page, address, name, PASSWORD)
        expect(approve_button(page)).to_be_disabled()
        page.get_by_role("link", name="Add a passkey").click()
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Confirm").click()
        page.get_by_role("button", name="Add the passkey").click()
        expect(page.get_by_role("heading", name="Recovery Codes")).to_be_visible()
        page.goto(address)
        return page

    return enrol


def approve_button(page):
    return page.get_by_role("button", name="Approve with passkey")


def test_a_passkey_approves_and_the_record_alone_proves_it(guarded, enrolled, live_server):
    request = guarded.waiting()
    page = enrolled("ada", request)
    page.authenticator.verifies(False)
    approve_button(page).click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was recorded")
    page.authenticator.verifies(True)

    page.get_by_label("Comment").fill("Checked\nthe ledger ✓")
    approve_button(page).click()
    expect(page.get_by_role("region", name="Decision")).to_contain_text("their own passkey")
    moved_on(request.thread_id)
    assert len(guarded.paid) == 1

    page.goto(f"{live_server}/accounts/security/")
    page.get_by_role("link", name="Remove").click()
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("status")).to_contain_text("removed")

    envelope = Event.objects.get(kind="gate.decided").data["envelope"]
    statement = verified_statement(envelope, keyring().trusted)
    assertion = check_statement(statement)
    added, removed = Event.objects.filter(chain=INSTALLATION, kind__startswith="passkey.").order_by("seq")
    assert (added.kind, removed.kind, added.seq) == ("passkey.enrolled", "passkey.removed", assertion.enrolled)
    assert (added.data["account"], added.data["key"]) == (statement["actor"], assertion.key)
    assert (statement["authenticated"], statement["signed_in"]) == ("passkey", "password")
    assert blobs.read_text(request.thread_id, statement["comment_ref"]) == "Checked\nthe ledger ✓"


def test_an_assertion_is_refused_for_another_request_outcome_comment_or_user(guarded, enrolled, client_of):
    request, other = guarded.waiting(), guarded.waiting()
    page = enrolled("ada", request)
    enrolled("ben", request)
    page.route(f"**/review/{request.id}/", lambda route: route.fulfill(status=204))  # signed, and never sent
    page.get_by_label("Comment").fill("Fine")
    with page.expect_request(f"**/review/{request.id}/") as sent:
        approve_button(page).click()
    form = parse_qs(sent.value.post_data)

    def post(name, to=request, **changes):
        client = client_of(named(name))
        return client.post(f"/review/{to.id}/", form | changes, headers={"Host": "localhost"})

    for refused in (
        post("ada", other, manifest_digest=other.manifest_digest),
        post("ada", outcome="rejected"),
        post("ada", comment="Something else"),
    ):
        assert "signed another request, outcome, person or comment" in refused.text
    assert "not one of your account" in post("ben").text
    assert "malformed" in post("ada", passkey="[]").text
    assert "takes a passkey" in post("ada", passkey="").text
    assert not Decision.objects.exists()
    assert post("ada").status_code == 302
    assert Decision.objects.get().authenticated == "passkey"


def test_a_passkey_signs_which_items_are_approved(transactional_db, enrolled, client_of):
    invoices = Invoices(passkey=True)
    request = invoices.waiting(amounts=[1, 2, 3])
    page = enrolled("ada", request)
    page.route(f"**/review/{request.id}/", lambda route: route.fulfill(status=204))  # signed, and never sent
    page.get_by_label("Reject item 1").check()
    page.get_by_label("Amount USD of item 2").fill("9")
    page.get_by_label("Comment").fill("Not ordered")
    with page.expect_request(f"**/review/{request.id}/") as sent:
        page.get_by_role("button", name="Approve 2 of 3 (1 edited) with passkey").click()

    def post(changes):
        form = parse_qs(sent.value.post_data) | changes
        return client_of(named("ada")).post(f"/review/{request.id}/", form, headers={"Host": "localhost"})

    for changes in ({"reject": "2"}, {"item1.amount_usd": "90"}, {"reject": [], "edit": []}):
        assert "or other items" in post(changes).text
    assert post({}).status_code == 302
    moved_on(request.thread_id)
    assert invoices.paid == [[9, 3]]


def test_a_passkey_is_a_second_step_at_sign_in(guarded, enrolled):
    page = enrolled("ada", guarded.waiting())
    page.context.clear_cookies()
    approve_button(page).click()
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Use your passkey").click()
    expect(approve_button(page)).to_be_visible()
    assert not Decision.objects.exists()
    approve_button(page).click()
    expect(page.get_by_role("region", name="Decision")).to_contain_text("signed in with a password and a passkey")
