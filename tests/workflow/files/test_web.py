"""Files through the form, the API and the pages."""

import io
import json
import re
from html import unescape

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client
from PIL import Image
from pydantic import HttpUrl
from pytest_django.asserts import assertContains, assertNotContains

from audit.integrity.database import verify_database
from review.models import ReviewRequest
from tests.documents import scanned_image, scanned_pdf
from tests.harness import Handle, run, work
from tests.vidima.api.callers import Caller, problem
from tests.workflow.files.invoices import LARGE, digest, forget_files
from vidima import Attachment
from workflow.definition.codec import Codec
from workflow.models import Event, Thread
from workflow.web.formatting import draw
from workflow.web.forms import files as file_fields

pytestmark = pytest.mark.sqlite

SCRIPT = b"<script>alert(1)</script>"


def kept(response):
    return {name: unescape(value) for name, value in re.findall(r'name="([\w.]+:kept)" value="([^"]*)"', response.text)}


def test_only_those_who_may_see_it_get_a_file(invoices, person, client_of):
    thread = run(invoices.flow, scan=Attachment.of(b"a bill", "text/plain"))
    scan, notes = f"/files/{digest(b'a bill')}/", f"/files/{digest(b'not for reviewers')}/"
    expected = {
        "reviewer": (200, 404),
        "operator": (200, 200),
        "auditor": (200, 200),
        "metadata_auditor": (404, 404),
        "lawyer": (404, 404),
    }
    for role, statuses in expected.items():
        client = client_of(person(role, role))
        assert (client.get(scan).status_code, client.get(notes).status_code) == statuses, role
        if statuses[0] == 404:
            assert client.get(f"{scan}pages/").status_code == client.get(f"{scan}pages/1/").status_code == 404
    assert Client().get(scan).status_code == 302
    logged = dict(Event.objects.filter(kind="content.read").values_list("actor_name", "data"))
    assert logged == {name: {"page": "file", "thread": str(thread.id)} for name in ("reviewer", "operator", "auditor")}


def test_only_an_image_is_served_to_be_shown_whatever_a_file_claims(invoices, person, client_of):
    claims = ["text/html", "image/svg+xml", "image/png", "application/pdf", "text/javascript"]
    files = [Attachment.of(SCRIPT + claim.encode(), claim, name='"><i>\u202e.png') for claim in claims]
    thread = run(invoices.flow, scan=Attachment.of(scanned_image(60), "image/png"), pages=tuple(files))
    client = client_of(person("ada", "reviewer", "auditor"))
    for file in files:
        response = client.get(f"/files/{file.sha256}/")
        assert response.getvalue() == file.data
        assert (response["Content-Type"], response["Content-Disposition"]) == ("application/octet-stream", "attachment")
        assert "sandbox" in response["Content-Security-Policy"]
        assert (response["X-Content-Type-Options"], "no-store" in response["Cache-Control"]) == ("nosniff", True)
    assert client.get(f"/files/{digest(scanned_image(60))}/")["Content-Type"] == "image/png"
    assertContains(client.get(f"/files/{files[3].sha256}/pages/"), "cannot be drawn")
    for url in (
        f"/review/{ReviewRequest.objects.get().id}/",
        f"/threads/{thread.id}/",
        f"/threads/{thread.id}/steps/1/",
    ):
        page = client.get(url)
        assertContains(page, f'href="/files/{files[0].sha256}/"')
        assertNotContains(page, "<i>")
        assertNotContains(page, "base64")


def test_the_pages_of_a_pdf_are_drawn(invoices, person, client_of):
    run(invoices.flow, scan=Attachment.of(scanned_pdf(), "application/pdf"))
    client, pages = client_of(person("ada", "reviewer")), f"/files/{digest(scanned_pdf())}/pages/"
    assertContains(client.get(pages), 'class="file-page"', count=2)
    picture = Image.open(io.BytesIO(client.get(f"{pages}2/").content))
    darkest, lightest = picture.convert("L").getextrema()
    assert (picture.format, picture.width >= 1600, darkest < 80, lightest > 240) == ("JPEG", True, True, True)
    assert client.get(f"{pages}3/").status_code == 404


def test_a_large_upload_outlasts_an_error_is_offered_again_and_can_be_replaced(invoices, person, client_of):
    client, url = client_of(person("otto", "operator")), "/start/invoices/"
    refused = client.post(url, {"due": "soon", "scan": SimpleUploadedFile("scan.tiff", LARGE)})
    assert (list(refused.context["form"].errors), len(refused.content) < 50_000) == (["due"], True)
    client.post(url, kept(refused))
    first = Thread.objects.get()
    file_fields._held.clear()
    forget_files()
    assert "Choose it again" in client.post(url, kept(refused)).context["form"].errors["scan"][0]
    client.post(f"{url}?like={first.id}", kept(client.get(url, {"like": first.id})))
    work()
    second = Handle(Thread.objects.exclude(id=first.id).get().id)

    reviewer, request = client_of(person("ada", "reviewer")), ReviewRequest.objects.get(thread_id=second.id)
    edit = f"/review/{request.id}/edit/"
    reviewer.post(edit, {**kept(reviewer.get(edit)), "payment.total": "13", "_digest": request.manifest_digest})
    work()
    second.decide()
    request = ReviewRequest.objects.get(thread_id=first.id)
    better = {"payment.document": SimpleUploadedFile("b.txt", b"better"), "payment.total": "12.50"}
    reviewer.post(f"/review/{request.id}/edit/", {**better, "_digest": request.manifest_digest})
    forget_files()
    work()
    Handle(first.id).decide()
    assert (second.state["payment"]["total"], invoices.filed) == ("13", [digest(LARGE), digest(b"better")])
    verify_database()


def test_a_program_sends_and_fetches_a_file(invoices, person, configure):
    operator, reviewer = Caller(person("otto", "operator")), Caller(person("ada", "reviewer"))

    def send(**parts):
        headers = {"Authorization": f"Bearer {operator.secret}"}
        return Client(enforce_csrf_checks=True).post("/api/v1/threads", parts, headers=headers)

    def file(data):
        return SimpleUploadedFile("a.pdf", data)

    body = json.dumps({"flow": "invoices", "input": {"due": "2026-01-31"}})
    started = send(body=body, scan=file(LARGE), **{"pages.0": file(b"one")}).json()
    state = operator.get(f"threads/{started['id']}").json()["state"]
    about = {"media_type": "application/pdf", "name": "a.pdf", "size": len(LARGE), "sha256": digest(LARGE)}
    assert (state["scan"], state["due"], len(state["pages"])) == (about, "2026-01-31", 1)
    problem(reviewer.get(f"files/{digest(LARGE)}"), 404)
    work()
    assert reviewer.get(f"files/{digest(LARGE)}").getvalue() == LARGE

    assert "called `body`" in problem(send(flow="invoices", scan=file(b"")), 422)
    assert "pages.0" in problem(send(body=body, scan=[file(b""), file(b"")]), 422)
    configure(max_file_bytes=1024)
    assert "at most 1 KiB" in problem(send(body=body, scan=file(bytes(1025))), 413)
    assert "at most 1 KiB" in problem(send(body=body, scan=file(LARGE)), 413)
    assert Thread.objects.count() == 1


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("https://billing.example/invoices/7?a=1&b='2'", "billing.example"),
        ("https://bank.example@evil.example:8443/", "evil.example:8443"),
        ("https://\u0430pple.example/", "xn--pple-43d.example"),
    ],
)
def test_a_link_shows_its_real_host(address, host):
    [stored] = Codec(HttpUrl).encode([HttpUrl(address)])
    assert f"<b>{host}</b>" in draw(stored)
    assert 'rel="noopener noreferrer' in draw({"lines": [{"source": stored}]})


def test_other_text_is_no_link_and_a_file_of_release_0_1_is_no_text():
    for value in ("https://billing.example/", {"$vidima": "http_url", "value": "javascript:alert(1)"}):
        assert "<a" not in draw(value)
    earlier = draw({"media_type": "application/pdf", "base64": "JVBERg=="})
    assert 'href="data:application/octet-stream;base64,JVBERg==" download="file.pdf"' in earlier
    assert "4 bytes" in earlier
