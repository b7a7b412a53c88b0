import csv
import io
import json
from datetime import timedelta
from functools import partial

import pytest
from django.contrib.auth import get_user_model
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import reverse
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from pytest_django.asserts import assertContains, assertNotContains

from tests.harness import Handle, in_parallel, work
from tests.workflow.machine.test_limits import paying
from tests.workflow.recovery.test_locked_rows import locked
from vidima import Limit
from workflow.batches import actions
from workflow.batches.actions import feed_batches, run_bulk_actions, thread_ids
from workflow.batches.tasks import forget_content
from workflow.machine.enums import Priority
from workflow.machine.wording import sentence
from workflow.models import Batch, BatchRow, BulkAction, Event, Thread, Upload
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.store import clock

pytestmark = pytest.mark.usefixtures("letters")


def upload(client, content, name="may.csv"):
    """The address of the file's preview."""
    file = SimpleUploadedFile(name, content.encode() if isinstance(content, str) else content)
    return client.post("/batches/new/", {"flow": "letters", "file": file}).url


def started(client, content, **form):
    return Batch.objects.get(id=client.post(upload(client, content), form).url.split("/")[-2])


def numbered(count):
    return "text\n" + "".join(f"row {number}\n" for number in range(count))


def states(batch):
    return [Handle(id).state for id in thread_ids(batch)]


def download(client, batch, kind):
    return b"".join(client.get(f"/batches/{batch.id}/results.{kind}").streaming_content)


def test_a_file_is_previewed_then_started_by_the_sweeper_and_no_copy_is_left(operator):
    preview = upload(operator, "Letters of May\nText;Amount;Note\n<b>one</b>;12,50;x\ntwo;;y\n")
    for words in ("&lt;b&gt;one", "12.50", "The header is on line 2", "Not used: <bdi>Note", "Start 2 threads"):
        assertContains(operator.get(preview), words)
    assert not Batch.objects.exists()

    page = operator.post(preview).url
    assert (Thread.objects.count(), Upload.objects.count()) == (0, 0)
    assertContains(operator.get(page), "No sweeper is running")
    feed_batches()
    batch = Batch.objects.get()
    assert [(state["text"], state["amount"]) for state in states(batch)] == [("<b>one</b>", "12.50"), ("two", "0")]
    assert set(Thread.objects.values_list("bulk", "started_by_name")) == {(True, "otto")}
    assert (batch.feeding, list(batch.rows.values_list("held", flat=True))) == (False, [None, None])
    assertContains(operator.get("/"), "0 of 2")
    work()
    assertContains(operator.get(page), "2 of 2 rows")
    assertContains(operator.get("/batches/"), "Finished")
    assertContains(operator.get(f"/threads/{thread_ids(batch)[1]}/"), "Line 4 of a batch")


def test_bad_rows_start_nothing_unless_they_are_skipped(operator):
    preview = upload(operator, "text,amount\na,1\nb,private\nfail,3\n")
    assertContains(operator.post(preview), "is not a number", status_code=422)
    assert not Batch.objects.exists()
    page = operator.post(preview, {"skip_bad_rows": "on"}).url
    feed_batches()
    work()
    results = [json.loads(line) for line in download(operator, Batch.objects.get(), "jsonl").splitlines()]
    assert [(each["line"], each["status"]) for each in results] == [(2, "completed"), (3, "skipped"), (4, "failed")]
    assert "private" not in str(list(BatchRow.objects.values("note")))
    for status, line in (("skipped", 3), ("failed", 4)):
        assert [row.line for row, *_ in operator.get(f"{page}?status={status}").context["rows"]] == [line]


@pytest.mark.parametrize(
    ("content", "finding", "query", "field", "value"),
    [
        ("text,day\na,03/04/2026\nb,2026-01-01", "could mean", "dates=day-first", "day", "2026-04-03"),
        ("text,day\na,26/04/03", "could mean", "dates=year-first", "day", "2026-04-03"),
        ("text;amount\na;1.234\nb;1", "could mean", "decimal=comma", "amount", "1234"),
        ("text\ncafé".encode("cp1252"), "not UTF-8", "encoding=cp1252", "text", "café"),
        ("id,Message\n1,hello", "no column named text", "column.text=Message", "text", "hello"),
    ],
)
def test_a_doubt_is_settled_on_the_page_and_never_skipped(operator, content, finding, query, field, value):
    preview = upload(operator, content)
    refused = operator.post(preview, {"skip_bad_rows": "on"})
    assertContains(refused, finding, status_code=422)
    assertContains(refused, f'<option value="{query.partition("=")[2]}"', status_code=422)
    operator.post(f"{preview}?{query}")
    feed_batches()
    assert states(Batch.objects.get())[0][field] == value


def test_a_double_click_and_two_sweepers_start_each_row_once(operator, client_of):
    preview = upload(operator, numbered(30))
    clients = [operator, client_of(get_user_model().objects.get())]
    pages = {response.url for response in in_parallel(*(partial(client.post, preview) for client in clients))}
    assert pages == {f"/batches/{Batch.objects.get().id}/"}
    assert in_parallel(feed_batches, feed_batches) == [None, None]
    assert [state["text"] for state in states(Batch.objects.get())] == [f"row {number}" for number in range(30)]
    assert Thread.objects.count() == 30


def test_under_one_key_a_file_is_one_batch_and_a_longer_file_adds_only_its_new_rows(operator):
    first = started(operator, numbered(2), key="may")
    assert started(operator, numbered(2), key="may") == first
    longer = started(operator, numbered(3), key="may")
    feed_batches()
    assert (thread_ids(longer)[:2], Thread.objects.count()) == (thread_ids(first), 3)


def test_rows_start_only_a_little_ahead_of_the_workers_and_batches_take_turns(operator, monkeypatch):
    monkeypatch.setattr(actions, "QUEUED_AT_MOST", 10)
    large, small = started(operator, numbered(30)), started(operator, "text\na\nb\n")
    feed_batches()
    assert (len(thread_ids(large)), len(thread_ids(small))) == (25, 2)
    work()
    feed_batches()
    assert len(thread_ids(large)) == 30


def test_rows_stop_starting_while_many_wait_for_a_limit(operator, monkeypatch):
    monkeypatch.setattr(actions, "QUEUED_AT_MOST", 10)
    monkeypatch.setattr(actions, "IN_LINE_AT_MOST", 10)
    add_flow(paying(Limit("erp", rate=1, per=timedelta(hours=1))))
    file = SimpleUploadedFile("bills.csv", numbered(30).replace("text", "vendor").encode())
    preview = operator.post("/batches/new/", {"flow": "paying", "file": file}).url
    batch = Batch.objects.get(id=operator.post(preview).url.split("/")[-2])
    for _ in range(2):
        feed_batches()
        work()
    assert len(thread_ids(batch)) == 25


def test_a_cancel_stops_the_rows_and_the_threads_and_outlives_its_request(operator, monkeypatch):
    monkeypatch.setattr(actions, "QUEUED_AT_MOST", 10)
    monkeypatch.setattr("workflow.web.views.batches.SECONDS_IN_REQUEST", -1)
    batch = started(operator, numbered(27))
    feed_batches()
    url = f"/batches/{batch.id}/cancel/"
    assertContains(operator.post(url, {"reason": " "}), "needs a reason", status_code=422)
    assert batch.rows.filter(state="not_started").count() == 2

    assertContains(operator.post(url, {"reason": "wrong file"}, follow=True), "Cancelling")
    run_bulk_actions()
    feed_batches()
    assert [sentence(thread.reason) for thread in Thread.objects.all()] == ["Cancelled by otto: wrong file"] * 25
    assert not batch.rows.exclude(held=None).exists()
    assert not BulkAction.objects.exists()
    assert Event.objects.get(kind="batch.cancelled").data.items() >= {"rows": 2, "threads": 25}.items()
    assert operator.get(f"/batches/{batch.id}/").context["progress"].parts == [("cancelled", 27)]


def test_a_batch_says_when_the_sweeper_lacks_its_flow_and_goes_on_once_it_has_it(operator, letters):
    batch = started(operator, numbered(1))
    forget_added_flows()
    feed_batches()
    assertContains(operator.get(f"/batches/{batch.id}/"), "lacks the code of letters version 1")
    add_flow(letters)
    feed_batches()
    assertNotContains(operator.get(f"/batches/{batch.id}/"), "lacks the code")
    assert Thread.objects.count() == 1


def test_results_stay_text_in_a_spreadsheet(operator):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "007", "bell\x07 _x0041_", "#N/A", "two\nlines, é"]
    batch = started(operator, "".join(json.dumps({"text": text, "amount": -5}) + "\n" for text in texts))
    feed_batches()
    work()

    header, *rows = load_workbook(io.BytesIO(download(operator, batch, "xlsx"))).active.iter_rows()
    answers = [row[[cell.value for cell in header].index("answer.text")] for row in rows]
    assert [(unescape(cell.value), cell.data_type) for cell in answers] == [(text, "s") for text in texts]
    lines = list(csv.DictReader(io.StringIO(download(operator, batch, "csv").decode("utf-8-sig"))))
    assert [line["text"] for line in lines] == ["'=1+1", "' @SUM(A1)", "'-2+3", *texts[3:]]
    assert (lines[0]["line"], lines[0]["amount"], lines[0]["answer.length"]) == ("1", "-5", "4")
    assert list(Event.objects.filter(kind="content.exported").values_list("actor_name", flat=True)) == ["otto"] * 2


def test_an_upload_is_its_owners_alone_and_does_not_outlive_its_use(operator, person, client_of):
    discarded, forgotten = upload(operator, numbered(1)), upload(operator, numbered(1))
    assert client_of(person("olga", "operator")).post(forgotten).url == "/batches/"
    operator.post(discarded, {"discard": ""})
    forget_content()
    assert Upload.objects.count() == 1
    clock.shift += timedelta(minutes=61)
    forget_content()
    assertContains(operator.post(forgotten, follow=True), "no longer kept")
    assert not Batch.objects.exists()


def test_a_files_name_goes_when_any_thread_is_erased_and_the_batch_when_they_expire(operator):
    batch = started(operator, numbered(2), key="may")
    feed_batches()
    for thread, kept in zip(thread_ids(batch), (("", batch.digest), ("", None)), strict=True):
        Thread.objects.filter(id=thread).update(erased_at=clock.now())
        BatchRow.objects.filter(thread=thread).update(digest="")  # as an erasure does that finds the batch locked
        forget_content()
        assert Batch.objects.values_list("name", "digest").get() == kept
    assert b"row 0" not in download(operator, batch, "csv")
    Thread.objects.all().delete()
    assertContains(operator.get(f"/batches/{batch.id}/"), "Expired")
    clock.shift += timedelta(hours=2)
    forget_content()
    assert not Batch.objects.exists()


def test_a_file_past_the_limit_is_not_kept(operator, configure):
    configure(max_batch_bytes=10)
    response = operator.post("/batches/new/", {"flow": "letters", "file": SimpleUploadedFile("a.csv", b"x" * 11)})
    assertContains(response, "VIDIMA_MAX_BATCH_BYTES", status_code=422)
    assert not Upload.objects.exists()


def test_an_auditors_look_at_the_names_of_files_is_on_record(person, client_of):
    client_of(person("iris", "auditor")).get(reverse("vidima_workflow:batches"))
    reading = Event.objects.get(kind="content.read")
    assert (reading.actor_name, reading.data) == ("iris", {"page": "batches"})


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_a_batch_that_repeats_a_locked_thread_delays_no_other_batch(operator):
    started(operator, "text\nold\n")
    feed_batches()
    repeating = started(operator, "text\nold\nnew\n", repeats="skip")
    other = started(operator, numbered(2))
    with locked(Thread.objects.get()) as do:
        do(feed_batches)
        assert (len(states(repeating)), len(states(other))) == (0, 2)
    feed_batches()
    assert Thread.objects.filter(priority=Priority.LOW).count() == 4
