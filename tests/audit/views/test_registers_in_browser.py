import io
from datetime import UTC, datetime, timedelta
from zipfile import ZipFile

import pytest
from openpyxl import load_workbook
from playwright.sync_api import expect

from audit.log import sealer
from tests.audit.views.test_registers import decided
from tests.browser import sign_in
from tests.harness import ADA, BEN
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import Refunds
from workflow.store import clock

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]


def test_an_auditor_exports_last_months_overrules_by_one_reviewer_and_checks_a_bundle(live_server, person, page):
    def download(role, name):
        with page.expect_download() as started:
            page.get_by_role(role, name=name).click()
        return started.value.path().read_bytes()

    person("aud", "auditor")
    refunds, now = Refunds(), datetime.now(UTC)
    clock.shift = now.replace(day=15) + timedelta(days=31) - now
    wanted = decided(refunds, "approved", ADA, comment="=1+1, agreed by phone")
    decided(refunds, "approved", ADA, "20"), decided(refunds, "approved", BEN)
    clock.shift += timedelta(days=30)
    decided(refunds, "approved", ADA)

    sign_in(page, f"{live_server}/audit/", "aud", PASSWORD)
    page.get_by_role("link", name="Registers").click()
    page.get_by_role("link", name="Overruled policies").click()
    page.get_by_role("link", name="Last month").click()
    expect(page.get_by_role("heading", name="2 entries")).to_be_visible()
    page.wait_for_load_state()
    page.get_by_label("Person").select_option("ada")
    expect(page.get_by_role("heading", name="1 entry")).to_be_visible()
    assert all(f"{name}=" in page.url for name in ("person", "since", "until"))
    sheet = load_workbook(io.BytesIO(download("link", "Export for Excel"))).active
    row = dict(zip(*sheet.values, strict=True))
    assert (row["thread"], row["comment"]) == (str(wanted.id), "=1+1, agreed by phone")

    page.goto(f"{live_server}/audit/records/{wanted.id}/")
    shown = page.locator("#checkpoint").text_content()
    assert sealer.current_checkpoint() != shown
    checkpoint, bundle = download("link", "Download checkpoint"), download("button", "Download bundle")
    assert ZipFile(io.BytesIO(bundle)).read("checkpoint.txt") == checkpoint == shown.encode()

    page.get_by_role("link", name="Check it on this site").click()
    expect(page.get_by_role("region", name="Public key")).to_contain_text("BEGIN PUBLIC KEY")
    for label, data in (("Bundle", bundle), ("Checkpoint", checkpoint)):
        file = {"name": label.lower(), "mimeType": "application/octet-stream", "buffer": data}
        page.get_by_label(label, exact=True).set_input_files(file)
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.get_by_role("region", name="Result")).to_contain_text("The bundle verifies.")
