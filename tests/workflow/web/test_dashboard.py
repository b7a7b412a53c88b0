import re
from functools import partial
from html import unescape

import pytest
from django.contrib.auth import get_user_model
from django.db import connection
from django.test.utils import CaptureQueriesContext
from pytest_django.asserts import assertContains, assertNotContains

from tests.harness import in_parallel
from tests.workflow.web.refunds import Refunds, moved_on
from workflow.models import Thread

READERS = {"operator", "auditor", "admin"}


def listed(response):
    return [thread.id for thread, _ in response.context["rows"]]


def link(response, name):
    return unescape(re.search(rf'id="{name}"[^>]* href="([^"]*)"', response.text)[1])


@pytest.mark.parametrize("role", ["operator", "auditor", "admin", "reviewer"])
def test_each_role_opens_its_own_pages_and_no_other(refunds, person, client_of, role):
    request = refunds.waiting()
    opened_by = {
        "/": READERS,
        "/start/refunds/": {"operator"},
        f"/threads/{request.thread_id}/": READERS,
        f"/threads/{request.thread_id}/steps/2/": READERS,
        "/review/": {"reviewer"},
        f"/review/{request.id}/": {"reviewer"},
        f"/review/{request.id}/standing/": {"reviewer"},
        "/audit/": {"auditor"},
    }
    client = client_of(person("ada", role))
    opened = {url for url in opened_by if client.get(url).status_code == 200}
    assert opened == {url for url, roles in opened_by.items() if role in roles}


def test_a_row_shows_its_threads_facts_as_text(refunds, operator):
    Thread.objects.filter(id=refunds.waiting().thread_id).update(facts={"vendor": "<i>Acme"})
    assertContains(operator.get("/"), "Vendor <b><bdi>&lt;i&gt;Acme</bdi></b>")


def test_an_auditors_calibration_page_is_not_marked_as_the_dashboard(person, client_of):
    client = client_of(person("ada", "auditor"))
    marked = '<a href="/" aria-current="page"'
    assert (marked in client.get("/").text, marked in client.get("/review/calibration/").text) == (True, False)


def test_an_empty_dashboard_says_what_to_do(operator):
    assertContains(operator.get("/"), "vidima start")
    assertContains(operator.get("/start/"), "VIDIMA_FLOWS")


def test_threads_are_counted_and_filtered(refunds, operator):
    waiting, other = refunds.waiting("<b>twice</b>").thread_id, Refunds("other").start()
    done = refunds.start(amount_usd=0)
    moved_on(done)

    everything = operator.get("/")
    counts = {status: count for status, count in everything.context["counts"] if count}
    assert counts == {"running": 1, "waiting_for_human_review": 1, "completed": 1}
    assert listed(everything) == [done, other, waiting]
    assertContains(everything, "&lt;b&gt;twice&lt;/b&gt;")
    assert listed(operator.get("/?status=completed")) == [done]
    assert listed(operator.get("/?flow=other")) == [other]
    for nonsense in ("flow=other&status=completed", "status=%00", "flow=%00"):
        assertContains(operator.get(f"/?{nonsense}"), "No thread matches")


def test_pages_hold_each_thread_once_while_new_ones_arrive(refunds, operator):
    ids = [refunds.start() for _ in range(52)]
    Thread.objects.update(created_at=Thread.objects.first().created_at)
    first = operator.get("/?flow=refunds")
    newcomer = refunds.start()
    second = operator.get(link(first, "next"))
    assert listed(first) + listed(second) == sorted(ids, reverse=True)
    assert listed(operator.get(link(second, "previous"))) == listed(first)
    assert listed(operator.get(link(first, "last")))[-2:] == listed(second)
    for cursor in ("after=x", "before=", f"after={min(ids)}"):
        assert listed(operator.get(f"/?{cursor}"))[0] == newcomer


def test_a_longer_list_takes_no_more_queries(refunds, operator):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            operator.get("/")
        return len(captured)

    refunds.start()
    queries()  # the first visit also writes to the access log
    with_one = queries()
    for _ in range(5):
        refunds.start()
    assert queries() == with_one


def test_a_long_input_is_listed_by_its_first_words(refunds, operator):
    refunds.start("é" * 5000)
    assertContains(operator.get("/"), "é" * 159 + "…")


def test_the_start_form_starts_a_thread_as_its_operator(refunds, operator):
    assertContains(operator.get("/start/", follow=True), "What the customer wrote.")
    response = operator.post("/start/refunds/", {"text": "two\r\nlines", "amount_usd": "12.50"})
    thread = Thread.objects.get()
    assert (response.url, thread.started_by_name) == (f"/threads/{thread.id}/", "otto")
    moved_on(thread.id)
    assert [(draft.text, str(draft.refund_usd)) for draft in refunds.drafts] == [("Draft 1 for two\nlines", "12.50")]


def test_bad_input_starts_nothing_and_loses_nothing(refunds, operator):
    response = operator.post("/start/refunds/", {"text": "kept as typed", "amount_usd": "lots"})
    assertContains(response, "Enter a number", status_code=422)
    assertContains(response, "kept as typed", status_code=422)
    too_large = operator.post("/start/refunds/", {"text": "x" * (4 * 1024 * 1024 + 1)})
    assert "limit" in too_large.context["form"].errors["text"][0]
    assertNotContains(operator.post("/start/unknown/", {}), "Start thread", status_code=404)
    assert not Thread.objects.exists()


def test_a_double_click_starts_one_thread(refunds, operator, client_of):
    form = {"text": "hello", "_key": operator.get("/start/refunds/").context["key"]}
    clients = [operator, client_of(get_user_model().objects.get())]
    pages = {page.url for page in in_parallel(*(partial(client.post, "/start/refunds/", form) for client in clients))}
    assert pages == {f"/threads/{Thread.objects.get().id}/"}

    operator.post("/start/refunds/", form | {"_key": operator.get("/start/refunds/").context["key"]})
    assert Thread.objects.count() == 2
