"""An admin settles each of the three ways, and an operator cancels and retries."""

import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.harness import run, work
from tests.workflow.machine.effects import around
from tests.workflow.web.people import PASSWORD
from vidima import Fatal

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


@pytest.fixture
def visit(live_server, shop, person, new_page):
    person("alma", "admin")

    def open_from_the_queue(**options):
        lost, page = shop.lose(), new_page(**options)
        sign_in(page, f"{live_server}/reconcile/", "alma", PASSWORD)
        page.get_by_role("link", name="Maya Lindqvist").click()
        return lost, page

    return open_from_the_queue


def settle(page, reason):
    page.get_by_label("Reason").fill(reason)
    page.get_by_role("button", name="Sign and settle").click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


@pytest.mark.parametrize("scripts", [True, False])
def test_it_happened(visit, shop, scripts):
    lost, page = visit(java_script_enabled=scripts)
    expect(region(page, "What was about to happen")).to_contain_text(lost.doubt.key)
    expect(region(page, "Approval")).to_contain_text("$18.40")
    expect(region(page, "What is known")).to_contain_text("lost its worker")

    page.get_by_role("radio", name="It happened").check()
    page.get_by_label("Leave Warning as it is").check()
    page.get_by_role("button", name="Add").click()
    page.get_by_label("Sku").fill("tea")
    page.get_by_label("Count").fill("2")
    page.get_by_label("Fees").fill("0.30")
    settle(page, "It is on the bank's statement.")
    expect(page.get_by_role("alert")).to_contain_text("output is not complete")
    page.get_by_label("Receipt", exact=True).fill("R-77")
    page.get_by_role("button", name="Sign and settle").click()

    expect(region(page, "Decision")).to_contain_text("settled by alma")
    work()
    state = lost.thread.state
    assert (lost.thread.status, shop.paid) == ("completed", [])
    assert (state["receipt"], state["warning"], state["fees_usd"]) == ("R-77", "none", "0.30")
    assert state["lines"] == [{"sku": "tea", "count": 2}]


def test_run_again_takes_an_acknowledgement_and_a_late_success_sounds_the_alarm(visit, shop, live_server):
    lost, page = visit()
    page.get_by_role("radio", name="It did not happen").check()
    settle(page, "The bank has no trace of it.")
    expect(page.get_by_role("alert")).to_contain_text("may still be alive")
    page.get_by_label("I understand").check()
    page.get_by_role("button", name="Sign and settle").click()
    expect(region(page, "Decision")).to_contain_text("Did not happen")
    work()
    assert (lost.thread.status, shop.paid) == ("completed", [lost.doubt.key])

    page.get_by_role("link", name="Back to the queue").click()
    expect(page.get_by_text("Nothing waits to be settled")).to_be_visible()
    lost.worker.perform().commit()
    expect(page.get_by_role("alert")).to_contain_text("Pay may have happened twice")  # with no reload
    expect(page.get_by_role("navigation", name="Main")).to_contain_text("1 alarm")

    page.goto(f"{live_server}/threads/{lost.thread.id}/")
    page.get_by_role("link", name="Look into it").click()
    page.get_by_label("What was done about it").fill("The bank reversed the second payment.")
    page.get_by_role("button", name="Clear the alarm").click()
    expect(region(page, "Cleared alarm")).to_contain_text("reversed the second payment")
    expect(page.get_by_role("navigation", name="Main")).not_to_contain_text("alarm")


def test_giving_up_after_asking_the_probe_again(visit, shop):
    lost, page = visit()
    page.get_by_role("radio", name="Give up").check()
    page.get_by_label("Reason").fill("The supplier has closed.")
    page.get_by_role("button", name="Ask again").click()
    expect(region(page, "What is known")).to_contain_text("is being asked")
    work()
    expect(region(page, "What is known")).to_contain_text("found no trace")

    page.get_by_role("button", name="Sign and settle").click()
    expect(region(page, "Decision")).to_contain_text("Given up")
    work()
    (failure,) = shop.compensated
    assert (lost.thread.path[-1], failure.key, shop.paid) == ("compensate", lost.doubt.key, [])
    assert "The supplier has closed." in failure.reason


def test_an_operator_retries_a_thread_and_then_cancels_it(live_server, transactional_db, person, page):
    person("otto", "operator")
    thread = run(around("pure", Fatal("no stock"), fallback=False).flow)
    sign_in(page, f"{live_server}/threads/{thread.id}/", "otto", PASSWORD)

    for link, button, reason in [
        ("Retry", "Retry thread", "Restocked"),
        ("Cancel thread", "Cancel thread", "Too late"),
    ]:
        page.get_by_role("link", name=link, exact=True).click()
        page.get_by_label("Reason").fill(reason)
        page.get_by_role("button", name=button).click()
        expect(region(page, "Interventions")).to_contain_text(reason)

    assert thread.status == "cancelled"
    expect(page.get_by_role("link", name="Cancel thread")).to_have_count(0)
