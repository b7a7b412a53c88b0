import re
from datetime import date
from html import unescape

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import reverse
from pytest_django.asserts import assertContains

from tests.harness import work
from vidima import END, START, Flow, Input, Patch, State
from workflow.definition.attachments import Attachment
from workflow.models import Thread
from workflow.runtime.registry import add_flow

pytestmark = pytest.mark.sqlite

BINARY = bytes(range(256))


class Expense(State):
    day: Input[date]
    export: Input[bytes]
    receipt: Input[Attachment | None] = Input(None)
    pages: Input[tuple[Attachment, ...]] = Input(())


@pytest.fixture
def seen(transactional_db):
    flow, seen = Flow("expenses", Expense), []

    @flow.pure()
    def look(expense, ctx):
        seen.append((expense.day, expense.export, expense.receipt, expense.pages))
        return Patch()

    flow.chain(START, look, END)
    add_flow(flow)
    return seen


def kept_files(response):
    kept = {}
    for name, value in re.findall(r'name="(\w+:kept)" value="([^"]*)"', response.text):
        kept.setdefault(name, []).append(unescape(value))
    return kept


def test_files_outlast_an_error_elsewhere_and_come_along_when_run_again(seen, operator):
    pages = [SimpleUploadedFile("1.pdf", b"one"), SimpleUploadedFile("2.JPG", b"two")]
    files = {
        "export": SimpleUploadedFile("a.bin", BINARY),
        "receipt": SimpleUploadedFile("r.png", BINARY),
        "pages": pages,
    }
    refused = operator.post("/start/expenses/", {"day": "soon", **files})
    assert list(refused.context["form"].errors) == ["day"]
    thread_page = operator.post("/start/expenses/", {"day": "2026-04-03", **kept_files(refused)}, follow=True)

    again = operator.get(re.search(r'id="run-again"[^>]* href="([^"]*)"', thread_page.text)[1])
    assertContains(again, 'value="2026-04-03"')
    values = {"day": "2026-04-03", **kept_files(again), "export": SimpleUploadedFile("b", b"new")}
    operator.post(again.wsgi_request.get_full_path(), values)
    work()
    attached = (
        Attachment.of(BINARY, "image/png", name="r.png"),
        (Attachment.of(b"one", "application/pdf", name="1.pdf"), Attachment.of(b"two", "image/jpeg", name="2.JPG")),
    )
    assert seen == [(date(2026, 4, 3), BINARY, *attached), (date(2026, 4, 3), b"new", *attached)]


def test_a_file_that_does_not_fit_is_refused_beside_its_field(seen, operator, configure):
    configure(max_value_bytes=400, max_file_bytes=300)
    files = {"export": SimpleUploadedFile("a.bin", BINARY), "receipt": SimpleUploadedFile("r.docx", bytes(301))}
    errors = operator.post("/start/expenses/", {"day": "2026-04-03", **files}).context["form"].errors
    assert "at most" in errors["export"][0]
    assert errors["receipt"] == ["r.docx: a file can have at most 300 bytes."]
    assert not Thread.objects.exists()


def test_the_form_sets_a_priority_which_outlasts_an_error_and_is_offered_again(seen, operator):
    def post(day, priority):
        values = {"day": day, "export": SimpleUploadedFile("a.bin", BINARY), "_priority": priority}
        return operator.post(reverse("vidima_workflow:start", args=["expenses"]), values)

    assertContains(post("soon", "high"), 'value="high" selected', status_code=422)
    assertContains(post("2026-01-31", "urgent"), "There is no priority", status_code=422)
    assertContains(operator.get(post("2026-01-31", "high").url), "<dt>Priority</dt><dd>High</dd>")
    again = operator.get(reverse("vidima_workflow:start", args=["expenses"]), {"like": Thread.objects.get().id})
    assertContains(again, 'value="high" selected')
