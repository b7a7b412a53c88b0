import pytest
from playwright.sync_api import expect

from review.models import ReviewRequest
from tests.browser import sign_in
from tests.documents import scanned_image, scanned_pdf
from tests.harness import run
from tests.workflow.web.people import PASSWORD
from vidima import Attachment

pytestmark = [pytest.mark.browser, pytest.mark.sqlite]

SCRIPT = "<script>localStorage.ran = 'yes'</script>"
ACTIVE = {
    "page.html": ("text/html", f"<!doctype html>{SCRIPT}"),
    "logo.svg": ("image/svg+xml", f'<svg xmlns="http://www.w3.org/2000/svg">{SCRIPT}</svg>'),
}


def test_documents_are_drawn_and_uploads_run_nothing(live_server, invoices, person, page, configure):
    person("ada", "reviewer", "operator")
    active = [Attachment.of(text.encode(), kind, name=name) for name, (kind, text) in ACTIVE.items()]
    photo = Attachment.of(scanned_image(300), "image/png", name="photo.png")
    scan = Attachment.of(scanned_pdf(), "application/pdf", name="invoice-2041.pdf")
    run(invoices.flow, scan=scan, pages=(photo, *active), portal="https://billing.example/invoices/2041")
    sign_in(page, f"{live_server}/review/{ReviewRequest.objects.get().id}/", "ada", PASSWORD)
    for name in ("Page 1 of invoice-2041.pdf", "Page 2 of 2", "photo.png"):
        picture = page.get_by_role("img", name=name)
        picture.scroll_into_view_if_needed()
        expect(picture).not_to_have_js_property("naturalWidth", 0)

    for file in active:
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download {file.name}").click()
        assert (download.value.suggested_filename, download.value.path().read_bytes()) == (file.name, file.data)
        with page.expect_download():  # also when its address is opened
            page.evaluate("address => { location = address }", f"/files/{file.sha256}/")
    assert page.evaluate("localStorage.ran") is None

    configure(max_file_bytes=1024)
    page.goto(f"{live_server}/start/invoices/")
    chooser = page.get_by_label("Scan")
    chooser.set_input_files({"name": "big.pdf", "mimeType": "application/pdf", "buffer": bytes(1025)})
    expect(chooser).to_have_js_property("validationMessage", "The files of one form can have at most 1 KiB together.")
