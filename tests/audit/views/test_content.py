"""Content is a permission of its own, and reading it is on the record."""

import re
from datetime import timedelta

import pytest
from django.db.models import Q
from pytest_django.asserts import assertContains, assertNotContains

from audit.events import Signer
from audit.index.check import check_index
from audit.models import DailyCost, ThreadEntry, ThreadTag
from audit.retention import erase_thread, expire_thread
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor
from workflow.models import Event
from workflow.store import clock

MARKER = "zebrafish"
ADMIN = Signer(Actor("user:9", "root"), "admin", "password")


@pytest.fixture
def thread(letters):
    """The marker goes through its input, prompt, reply, error, reason, fact and comment."""
    thread = letters.run(text=MARKER, rounds=2, bad_replies=1, needs_signing=True)
    thread.decide("rejected", comment=f"No {MARKER}")
    return thread


def pages_with_content(thread):
    timeline = f"/audit/threads/{thread.id}/"
    return [
        *(
            "/audit/",
            "/audit/costs/",
            timeline,
            f"{timeline}cost/",
            f"/audit/compare/?thread={thread.id}&thread={thread.id}",
        ),
        *(f"{timeline}branches/{event.seq}/" for event in thread.events("moved")),
        f"/threads/{thread.id}/",
        *(f"/threads/{thread.id}/steps/{step.number}/" for step in thread.steps()),
    ]


def access_log():
    events = Event.objects.filter(Q(kind="content.read") | Q(kind="content.exported"), chain=INSTALLATION)
    return [(event.kind, event.actor_name, event.data) for event in events.order_by("seq")]


def test_a_metadata_auditor_gets_every_page_and_no_content(thread, auditor, metadata_auditor):
    for url in pages_with_content(thread):
        assertContains(auditor.get(url), MARKER)
        assertNotContains(metadata_auditor.get(url), MARKER)
    assertContains(metadata_auditor.get(f"/audit/threads/{thread.id}/"), "Valid")
    for url in ("/audit/paths/", "/audit/readings/"):
        assertNotContains(metadata_auditor.get(url), MARKER)
    assert metadata_auditor.get("/").url == "/audit/"
    assert {name for _, name, _ in access_log()} == {"aud"}


def test_a_metadata_auditor_can_neither_export_content_nor_guess_at_it(thread, metadata_auditor):
    for rows in ("threads", "calls"):
        body = b"".join(metadata_auditor.get("/audit/export/", {"rows": rows, "format": "csv"}).streaming_content)
        assert (str(thread.id).encode() in body, MARKER.encode() in body) == (True, False)
    assert metadata_auditor.get("/audit/export/", {"rows": "threads-with-content", "format": "csv"}).status_code == 403
    for page in ("", "paths/", "costs/", "export/"):
        guess = metadata_auditor.get(
            f"/audit/{page}", {"fact": "text", "value": MARKER, "rows": "calls", "format": "csv"}
        )
        assertNotContains(guess, str(thread.id), status_code=400)


def test_each_page_of_content_is_on_the_record_and_the_thread_is_left_as_it_was(thread, auditor):
    before = vars(thread.row) | {"_state": None}
    for count, url in enumerate(pages_with_content(thread)):
        clock.shift += timedelta(hours=1)
        auditor.get(url), auditor.get(url)
        assert len(access_log()) == count + 1, url
        assert str(thread.id) in str(access_log()[-1])
    assert vars(thread.row) | {"_state": None} == before


def test_an_export_of_content_is_on_the_record_without_the_fact_that_it_asked_for(thread, auditor):
    auditor.get("/audit/export/", {"rows": "calls", "format": "csv"})
    auditor.get("/audit/export/", {"rows": "threads-with-content", "format": "csv", "fact": "text", "value": MARKER})
    assert access_log() == [("content.exported", "aud", {"page": "export", "filters": {"fact": "text"}})]
    assertContains(auditor.get("/audit/readings/"), "Exported")


def test_an_erased_thread_keeps_its_pages_and_costs_and_an_expired_one_leaves_the_sums(thread, auditor):
    by_fact = {"fact": "text", "value": MARKER}
    assert len(auditor.get("/audit/", by_fact).context["rows"]) == 1

    erase_thread(thread.id, ADMIN, reason="Asked for")
    assert not ThreadTag.objects.filter(tag__startswith="fact:").exists()
    for url in pages_with_content(thread):
        assertContains(auditor.get(url), "erased")
        assertNotContains(auditor.get(url), MARKER)
    assertNotContains(auditor.get(f"/audit/threads/{thread.id}/"), "Invalid signature")
    assert auditor.get("/audit/", by_fact).context["rows"] == []
    assert auditor.get("/audit/costs/").context["total"].total == thread.cost_nanos

    check_index()
    expire_thread(thread.id, ADMIN, days=1)
    check_index()
    assertContains(auditor.get("/audit/costs/"), "No calls yet")
    assertContains(auditor.get(f"/audit/threads/{thread.id}/", follow=True), "xpired")
    assert not any(table.objects.exists() for table in (DailyCost, ThreadEntry, ThreadTag))


def test_no_link_leads_a_metadata_auditor_to_content_or_to_a_refusal(thread, metadata_auditor):
    waiting, seen = ["/audit/"], set()
    while waiting:
        response = metadata_auditor.get(waiting.pop(), follow=True)
        here = response.request["PATH_INFO"]
        assert response.status_code == 200, here
        assert MARKER.encode() not in response.getvalue(), here
        links = re.findall(r'<a [^>]*href="(/[^"?#]*)', response.content.decode()) if not response.streaming else []
        waiting += set(links) - seen
        seen |= set(links)
    assert {f"/audit/records/{thread.id}/", f"/threads/{thread.id}/steps/5/"} <= seen
