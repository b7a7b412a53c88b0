import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.workflow.web.people import PASSWORD
from workflow.models import Call
from workflow.money import from_nanos
from workflow.text import dollars

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


@pytest.fixture
def visit(live_server, person, page):
    person("aud", "auditor")
    return lambda path: sign_in(page, f"{live_server}{path}", "aud", PASSWORD)


def test_from_the_cost_chart_to_the_most_expensive_threads_cause_and_its_steps_in_three_clicks(visit, page, letters):
    letters.run(), letters.run(), letters.run(bad_replies=1)
    most_expensive = letters.run(rounds=5)
    letters.run()
    visit("/audit/costs/")
    expect(page.locator("#total")).to_have_text(dollars(from_nanos(sum(c.cost_nanos for c in Call.objects.all()))))

    page.get_by_role("group", name="Cost by day").get_by_role("link").last.click()
    page.get_by_role("region", name="Threads").locator("tbody").get_by_role("link").first.click()
    expect(page.locator("#total")).to_have_text(dollars(most_expensive.cost_usd))
    expect(page.get_by_role("region", name="Why")).to_contain_text("5 rounds against 1")
    page.get_by_role("link", name="Extra rounds at Draft").click()
    expect(page.get_by_role("region", name="Timeline")).to_contain_text("draft 4 about a late parcel is weak")


def test_an_auditor_filters_compares_and_exports(visit, page, letters):
    letters.run(), letters.run(model="large"), letters.run(model="large", rounds=2)
    visit("/audit/")
    page.get_by_text("More filters").click()
    page.get_by_label("Model").select_option("large")
    expect(page.get_by_role("heading", name="2 threads")).to_be_visible()

    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="JSON Lines").click()
    assert len(download.value.path().read_text().splitlines()) == 2
    page.get_by_text("Export", exact=True).click()

    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("region", name="Moves").get_by_role("row", name="Differs")).to_contain_text("again")
