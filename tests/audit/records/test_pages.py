import io
from zipfile import ZipFile

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from audit.integrity.database import run_requested_verification
from audit.models import Hold
from audit.retention import enforce_on_schedule, place_hold, set_periods
from audit.verifier.bundle import verify_bundle
from tests.audit.histories import ADMIN, finished, waiting
from tests.browser import sign_in
from tests.workflow.web.people import PASSWORD
from workflow.machine.chain import INSTALLATION
from workflow.models import Call, Event
from workflow.signing.keys import keyring
from workflow.store.blobs import read_text


def url(name, *args):
    return reverse(f"vidima_audit:{name}", args=args)


@pytest.mark.browser
@pytest.mark.sqlite
def test_an_auditor_downloads_a_bundle_and_verifies_the_database(live_server, page, person):
    thread = finished()
    person("iris", "auditor")
    sign_in(page, live_server.url + reverse("vidima_workflow:thread", args=[thread.id]), "iris", PASSWORD)
    page.get_by_role("link", name="Evidence").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download bundle").click()
    assert verify_bundle(download.value.path(), keyring().trusted).manifest["actor_name"] == "iris"

    page.goto(live_server.url + url("integrity"))
    page.get_by_role("button", name="Verify now").click()
    expect(page.get_by_text("Waiting for the sweeper")).to_be_visible()
    run_requested_verification()
    expect(page.get_by_text("The history verifies.")).to_be_visible()


@pytest.mark.browser
@pytest.mark.sqlite
def test_an_admin_erases_and_the_thread_says_so(live_server, page, person):
    thread = finished()
    person("max", "admin")
    thread_url = live_server.url + reverse("vidima_workflow:thread", args=[thread.id])
    sign_in(page, thread_url, "max", PASSWORD)
    page.get_by_role("link", name="Hold or erase").click()
    page.get_by_role("link", name="Erase content").click()
    page.get_by_label("Reason").fill("<b>asked</b> to be forgotten")
    page.get_by_role("button", name="Erase permanently").click()
    expect(page.get_by_text("<b>asked</b> to be forgotten")).to_be_visible()

    page.goto(thread_url)
    expect(page.locator("#erased")).to_contain_text("max erased this thread's content on")
    assert "my card" not in page.content()


def test_the_page_shows_what_failed(person, client_of):
    thread, auditor = finished(), client_of(person("iris", "auditor"))
    Call.objects.filter(number=1).update(cost_nanos=0)
    auditor.post(url("verify"))
    run_requested_verification()
    assert f"thread {thread.id}: call 1 differs" in auditor.get(url("integrity")).text


def test_a_metadata_auditor_gets_no_content(person, client_of):
    thread, auditor = finished(), client_of(person("meta", "metadata_auditor"))
    place_hold(thread.id, ADMIN, reason="my card, in court")
    assert "my card" not in auditor.get(url("record", thread.id)).text
    with ZipFile(io.BytesIO(auditor.post(url("bundle", thread.id)).getvalue())) as bundle:
        assert not any(b"my card" in bundle.read(name) for name in bundle.namelist())
    assert Event.objects.get(chain=INSTALLATION).kind == "metadata.exported"


def test_a_refusal_keeps_what_was_typed(person, client_of):
    thread, admin = waiting(), client_of(person("max", "admin"))
    assert "has not ended" in admin.post(url("erase", thread.id), {"reason": "asked"}).text
    assert admin.post(url("hold", thread.id), {"reason": "sued"}).status_code == 302
    again = admin.post(url("hold", thread.id), {"reason": "sued twice"})
    assert (again.status_code, "already on hold" in again.text, "sued twice" in again.text) == (409, True, True)
    assert str(thread.id) in admin.get(url("retention")).text


def test_a_dry_run_changes_nothing_and_an_expired_thread_shows_its_tombstone(person, client_of):
    thread, admin = finished(), client_of(person("max", "admin"))
    set_periods("tickets", ADMIN, content_days=0, metadata_days=0)
    assert "Delete it, leaving a tombstone" in admin.get(url("retention") + "?dry_run").text
    assert thread.state

    enforce_on_schedule()
    gone = admin.get(reverse("vidima_workflow:thread", args=[thread.id]))
    assert (gone.status_code, "This tickets thread has expired" in gone.text) == (410, True)
    assert url("record", thread.id) in admin.get(url("retention")).text
    assert "under a period of 0 days" in admin.get(url("record", thread.id)).text


def test_a_reason_is_kept_as_it_was_typed(person, client_of):
    thread, admin = finished(), client_of(person("max", "admin"))
    admin.post(url("hold", thread.id), {"reason": "sued\r\ntwice"})
    assert read_text(thread.id, Hold.objects.get().reason_ref) == "sued\ntwice"
