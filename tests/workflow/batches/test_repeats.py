"""A row that was started once starts again only when its sender says so."""

import csv
import io
import json
from contextlib import suppress
from functools import partial
from uuid import UUID, uuid4

import pytest
from openpyxl import Workbook
from pydantic import BaseModel, Field
from pytest_django.asserts import assertContains, assertNotContains

from audit.events import Signer
from audit.retention import erase_thread
from tests.harness import ADA, in_parallel, run, work
from tests.workflow.batches.test_uploads import download, numbered, started, upload
from vidima import END, START, Append, Flow, Input, Patch, Replace, State
from workflow.batches import actions
from workflow.batches.actions import feed_batches, record_batch, start_all, start_next, starts_of, thread_ids
from workflow.batches.readers.table import Conventions
from workflow.batches.repeats import ChoiceNeeded
from workflow.batches.results import export_results
from workflow.batches.rows import check_file
from workflow.batches.tasks import forget_content
from workflow.machine.enums import Actor
from workflow.models import Batch, BatchRow, Thread
from workflow.moves import Mover
from workflow.runtime.registry import add_flow, forget_added_flows

pytestmark = pytest.mark.usefixtures("letters")

MAY = "text,amount,day\nAda  Lee,18.40,2026-05-25\n01234,,\nAda  Lee,18.40,2026-05-25\n"


@pytest.fixture
def send(vidima):
    return lambda content, *flags, flow="letters": vidima("start", flow, "--file", "-", *flags, input=content)


def workbook(*rows):
    book, file = Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


def recorded(flow, content):
    checked = check_file(flow, content.encode(), Conventions())
    starts = starts_of(flow, checked, None)
    return record_batch(flow, checked, starts, name="a.csv", by=Actor.command()), flow, starts


def as_released():
    BatchRow.objects.update(digest=None, sent=None)
    Batch.objects.update(headings=None)


def erase(thread):
    erase_thread(thread, Signer.command(), reason="Request 1")


@pytest.mark.parametrize("by_release", [False, True])
def test_rows_are_recognised_however_the_file_was_saved_again(send, by_release):
    ada, code, twin = send(MAY).stdout.split()
    assert len({ada, code, twin}) == 3
    if by_release:
        as_released()
    as_json = '{"text": "Ada Lee ", "amount": 18.4, "day": "25 May 2026"}\n'
    for content, threads in [
        (MAY, [ada, code, twin]),
        ("Note;Day;Amount;Text\nx;;0;1234\ny;25.05.2026;18,4;Ada  Lee\n", [code, ada]),
        (as_json * 2, [ada, twin]),
        (workbook(["text"], [1234]), [code]),
    ]:
        refused = send(content)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "--repeats skip" in refused.stderr
        assert send(content, "--repeats", "skip").stdout.split() == threads
    assert Thread.objects.count() == 3


def test_a_corrected_file_says_which_rows_are_new_and_starts_what_was_chosen(send):
    a, _ = send("text,amount\na,1\nb,much\nc,3\n", "--skip-bad-rows").stdout.split()
    corrected = "text,amount\na,1\nb,2\nc,4\na,1\n"
    refusal = send(corrected).stderr
    for words in (
        "Already started: 1 row, on line 2.",
        "New: 3 rows, on lines 3, 4, 5.",
        "not found in this file: 1 row",
    ):
        assert words in refusal
    assert (str(Batch.objects.get().id) in refusal, Thread.objects.count()) == (True, 2)

    skipped = send(corrected, "--repeats", "skip").stdout.split()
    assert (skipped[0], Thread.objects.count()) == (a, 5)
    again = send(corrected, "--repeats", "start").stdout.split()
    assert (set(again) & set(skipped), Thread.objects.count()) == (set(), 9)
    assert send(corrected, "--repeats", "skip").stdout.split() == again


def test_a_key_on_just_one_of_two_files_does_not_hide_a_repeat(send):
    send("text\na\n")
    keyed = send("text\nb\n", "--key", "may").stdout
    assert [send("text\na\n", "--key", "may").exit_code, send("text\nb\n").exit_code] == [1, 1]
    assert send("text\nb\n", "--key", "may", "--repeats", "start").stdout == keyed
    assert send("text\nb\n", "--key", "june", "--repeats", "skip").stdout == keyed
    assert Thread.objects.count() == 2


@pytest.mark.parametrize("by_release", [False, True])
def test_a_generated_default_or_a_new_version_does_not_hide_a_repeat(send, by_release):
    class Line(BaseModel):
        usd: int
        tags: list[str] = Field(default_factory=list)
        id: UUID = Field(default_factory=uuid4)

    class Order(State):
        line: Input[Line]

    class NewOrder(Order):
        tone: Input[str] = Input("plain")

    def deploy(state, version):
        flow = Flow("orders", state, version=version)
        flow.chain(START, flow.pure(writes=[])(nothing), END)
        add_flow(flow)

    def nothing(order, ctx):
        return Patch()

    deploy(Order, 1)
    content = json.dumps({"line": {"usd": 1}}) + "\n" + json.dumps({"line": {"usd": 2, "id": str(uuid4())}})
    first = send(content, flow="orders").stdout.split()
    if by_release:
        as_released()
    deploy(NewOrder, 2)
    other = json.dumps({"line": {"usd": 1, "tags": ["x"]}})
    assert send(f"{other}\n{content}", "--repeats", "skip", flow="orders").stdout.split()[1:] == first
    assert Thread.objects.count() == 3


@pytest.mark.parametrize("by_release", [False, True])
def test_the_page_asks_and_counts_rows_that_the_sweeper_has_yet_to_start(operator, by_release):
    first = started(operator, numbered(2))
    if by_release:
        as_released()
    preview = upload(operator, numbered(3), name="renamed.csv")
    for words in ("Already started: 2 rows, on lines 2, 3.", f"/batches/{first.id}/", "start 1 new row"):
        assertContains(operator.get(preview), words)
    assertNotContains(operator.get(preview), " checked")
    assertContains(operator.post(preview, {"repeats": "maybe"}), "Nothing was started", status_code=422)
    page = operator.post(preview, {"repeats": "skip"}).url
    feed_batches()
    assert Thread.objects.count() == 3
    assertContains(operator.get(f"{page}?status=already_started"), f"Already started from line 3 of batch {first.id}")

    operator.post(f"{page}cancel/", {"reason": "wrong file"})
    assert [Thread.objects.get(id=id).status for id in thread_ids(first)] == ["running"] * 2
    assert operator.get(page).context["progress"].status == "cancelled"
    started(operator, numbered(3), repeats="start")
    feed_batches()
    assert Thread.objects.count() == 6


def test_files_that_are_sent_at_the_same_moment_start_each_row_once(letters):
    sent = [recorded(letters, numbered(30)) for _ in range(3)]
    assert in_parallel(*(partial(sum, start_all(*each)) for each in sent)) == [30] * 3
    assert (len({tuple(thread_ids(batch)) for batch, *_ in sent}), Thread.objects.count()) == (1, 30)


def test_an_interrupted_command_goes_on_without_a_key_and_erasure_reaches_its_unstarted_rows(letters, send):
    batch, _, starts = recorded(letters, numbered(26))
    start_next(batch, letters, lambda row: starts.rows[row.line])
    threads = send(numbered(26), "--repeats", "skip").stdout.split()
    assert Thread.objects.count() == 26
    work()
    erase(threads[-1])
    assert "row 25" not in str(list(BatchRow.objects.values()))


def test_erasure_takes_a_rows_cells_and_digest_from_every_batch(send, operator):
    _, kept = send("text,amount,Name\na,1,Ada\nb,much,Bob\nc,3,Cy\n", "--skip-bad-rows").stdout.split()
    corrected = "text,amount,Name\na,1,Ada\nb,2,Bob\n"
    ada, bob = send(corrected, "--repeats", "skip").stdout.split()
    work()

    def stored():
        results = [download(operator, batch, "csv").decode() for batch in Batch.objects.all()]
        return str([*BatchRow.objects.values(), *Batch.objects.values(), *results])

    digest = BatchRow.objects.filter(thread=ada).first().digest
    assert all(each in stored() for each in ("Ada", "Bob", "much", digest))
    erase(bob)
    erase(ada)
    assert [each for each in ("Ada", "Bob", "much", digest, "Cy") if each in stored()] == ["Cy"]
    erase(kept)
    forget_content()
    assert "Name" not in stored()


def test_a_row_that_is_sent_again_under_its_key_after_erasure_leaves_nothing(send):
    thread = send("text\nprivate\n", "--key", "may").stdout.strip()
    work()
    erase(thread)
    assert send("text\nother\nprivate\n", "--key", "may").stdout.split()[1] == thread
    assert list(BatchRow.objects.filter(thread=thread).values_list("sent", "digest")) == [(None, "")] * 2


def paying(**optional):
    """A deploy of a flow whose optional inputs have these defaults."""
    annotations = dict.fromkeys(["who", *optional], Input[str])
    flow = Flow("paying", type("Payment", (State,), {"__annotations__": annotations, **optional}))
    flow.chain(START, END)
    forget_added_flows()
    add_flow(flow)
    return flow


def begun(flow, content, key=None, choice=None):
    checked = check_file(flow, content.encode(), Conventions())
    starts = starts_of(flow, checked, key, choice)
    return record_batch(flow, checked, starts, name="may.csv", by=Actor.command()), flow, starts


def sent(*arguments):
    sum(start_all(*(batch := begun(*arguments))))
    return batch[0]


@pytest.mark.sqlite
@pytest.mark.parametrize("key", [None, "may"])
@pytest.mark.parametrize(
    ("before", "cell", "after"),
    [({"currency": "USD"}, "USD", "EUR"), ({}, "USD", "EUR"), ({"currency": "USD"}, "", "USD")],
    ids=["changed default", "new input", "spelled out"],
)
def test_rows_are_recognised_after_a_deploy_that_changes_their_inputs(before, cell, after, key, db):
    sent(paying(**before), f"who,currency\na,{cell}\nb,{cell}\n", key)
    flow, content = paying(currency=after), "who,currency\na,USD\nb,USD\n"
    with suppress(ChoiceNeeded):  # unless the key itself finds them
        sent(flow, content, key)
    sent(flow, content, key, "skip")
    assert Thread.objects.count() == 2


@pytest.mark.sqlite
def test_a_row_is_not_taken_for_another_that_has_a_later_default(db):
    sent(paying(currency="USD"), "who\nz\n")
    sent(flow := paying(currency="EUR"), "who,currency\na,EUR\n")
    sent(flow, "who,currency\na,USD\n")
    assert Thread.objects.count() == 3


@pytest.mark.sqlite
@pytest.mark.parametrize("first_choice", ["start", "skip"])
def test_an_interrupted_command_skips_repeats_when_it_is_run_again_to_do_so(first_choice, db, monkeypatch):
    monkeypatch.setattr("workflow.batches.actions.ROWS_A_COMMIT", 1)
    flow, content = paying(), "who\na\nb\n"
    sent(flow, content)
    next(start_all(*begun(flow, content, "may", first_choice)))
    erase_thread(run(flow, who="another").id, Signer.command(), reason="Asked for")
    before = Thread.objects.count()
    sent(flow, content, "may", "skip")
    assert Thread.objects.count() == before


@pytest.mark.sqlite
def test_rows_that_an_upload_still_holds_start_once_if_a_file_with_another_key_skips_them(db):
    flow = paying()
    batch, _, starts = begun(flow, "who\na\nb\n", "may")
    actions._leave_to_sweeper(batch, starts)
    sent(flow, "who\na\nb\nc\n", "june", "skip")
    feed_batches()
    assert Thread.objects.count() == 3


@pytest.mark.sqlite
def test_results_have_the_fields_that_its_threads_gained_by_a_move(db):
    def deploy(version, name):
        state = type("Sums", (State,), {"__annotations__": {"who": Input[str], "go": Append[str], name: Replace[int]}})
        flow, field = Flow("sums", state, version=version), getattr(state, name)
        add = flow.pure(name="add", writes=[field])(lambda state, ctx: field.set(7))
        flow.chain(START, add, flow.wait("wait", into=state.go), END)
        if version == 2:
            flow.migrate(from_version=1, state=lambda old: {"amount": old["total"]})
        add_flow(flow)
        return flow

    batch = sent(deploy(1, "total"), "who\na\n")
    work()
    deploy(2, "amount")
    mover = Mover("sums", 1)
    mover.move(list(mover.threads()), by=ADA, authenticated="password", reason="Renamed")
    [row] = csv.DictReader(b"".join(export_results(batch, "csv", by=ADA)).decode("utf-8-sig").splitlines())
    assert (row["total"], row["amount"]) == ("", "7")
