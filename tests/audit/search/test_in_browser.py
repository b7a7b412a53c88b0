import pytest
from playwright.sync_api import expect

from audit.retention import place_hold
from tests.audit.histories import ADMIN
from tests.audit.search.test_customers import erased
from tests.audit.search.test_index import notes
from tests.browser import sign_in
from tests.harness import run
from tests.workflow.web.people import PASSWORD

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


def test_an_admin_finds_a_customer_from_any_page_and_erases_their_threads(live_server, page, person):
    person("ada", "admin")
    texts = (
        "Zoë Müller was charged twice",
        "Refund for ZOE MULLER, please",
        "Zoe Muller sued",
        "Zoe Muller's namesake",
    )
    first, second, held, namesake = (run(notes, text=text) for text in texts)
    place_hold(held.id, ADMIN, reason="a claim")
    sign_in(page, f"{live_server.url}/flows/", "ada", PASSWORD)

    page.get_by_label("Search threads").fill("muller zoe")
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_count(4)
    page.get_by_role("link", name="Erase what was found").click()
    expect(page.get_by_role("region", name="Kept")).to_contain_text("legal hold")
    page.get_by_label(f"Erase {str(namesake.id)[:8]}").uncheck()
    page.get_by_label("Reason").fill("Request 4411")
    page.get_by_role("button", name="Erase permanently").click()

    expect(page.get_by_text("Erased 2 threads")).to_be_visible()
    assert erased() == {first.id, second.id}
