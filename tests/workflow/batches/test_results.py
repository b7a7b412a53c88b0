"""The results can be matched to the file that was sent."""

import csv
import io
import json

import pytest
from openpyxl import load_workbook
from pytest_django.asserts import assertContains

from tests.harness import work
from tests.workflow.batches.test_repeats import as_released, workbook
from tests.workflow.batches.test_uploads import download, started, upload
from workflow.batches.actions import feed_batches

pytestmark = pytest.mark.usefixtures("letters")

OWN = ["thread", "status", "reason", "cost_usd", "outcome"]


def finished(client, content, **form):
    batch = started(client, content, skip_bad_rows="on", **form)
    feed_batches()
    work()
    return batch


def sheet(client, batch):
    header, *rows = load_workbook(io.BytesIO(download(client, batch, "xlsx"))).active.iter_rows(values_only=True)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_row_has_its_line_its_own_cells_and_why_it_did_not_start(operator):
    first = finished(operator, "text\nold\n")
    lines = [
        "May",
        "Ref;Text;amount;status;Ref;",
        "007;12;1.234,50;=A1;r;",
        "",
        "8;b;much;;;",
        "9;old;;;;",
        "1;c;1;;;;x",
    ]
    batch = finished(operator, "\n".join(lines), repeats="skip")

    good, bad, repeated, too_long = rows = sheet(operator, batch)
    sent = ["Ref", "Text", "amount", "file.status", "Ref (2)", "column 6"]
    assert list(good) == ["line", *sent, *OWN, "text", "state.amount", "day", "answer.text", "answer.length"]
    assert [row["line"] for row in rows] == [3, 5, 6, 7]
    assert [good[name] for name in sent] == ["007", "12", 1234.5, "=A1", "r", None]
    assert [good[name] for name in ("state.amount", "answer.text", "answer.length", "cost_usd")] == [1234.5, "12", 2, 0]
    assert (bad["amount"], bad["status"]) == ("much", "skipped")
    assert bad["reason"].startswith("amount: 'much' is not a number")
    assert (repeated["status"], repeated["answer.text"]) == ("already_started", "old")
    assert repeated["reason"].startswith(f"Already started from line 2 of batch {first.id}. Its thread is completed.")
    assert (too_long["column 6"], too_long["reason"][:24]) == (";x", "7 cells under 6 headings")

    text = download(operator, batch, "csv").decode("utf-8-sig")
    assert text.splitlines()[1].startswith('3,"007","12",1234.50,"\'=A1","r","",')
    assert [row["reason"] for row in csv.DictReader(io.StringIO(text))] == [row["reason"] or "" for row in rows]
    as_json = json.loads(download(operator, batch, "jsonl").splitlines()[0])
    assert as_json["file"].items() >= {"Ref": "007", "amount": "1.234,50", "status": "=A1"}.items()


def test_a_workbooks_numbers_stay_numbers_unless_a_spreadsheet_would_lose_digits(operator):
    long = "12345678901234567.89"
    batch = finished(operator, workbook(["text", "amount", "Count", "Code"], [7, long, 2.5, "010"], ["b", -3, 4, "5"]))
    found = [[row[name] for name in ("text", "amount", "Count", "Code")] for row in sheet(operator, batch)]
    assert found == [["7", long, 2.5, "010"], ["b", -3, 4, "5"]]


def test_a_row_that_was_left_out_is_in_the_preview_and_the_results(operator):
    book = load_workbook(io.BytesIO(workbook(["text", "amount"], ["a", 1], ["b", 2])))
    book.active.row_dimensions[3].hidden = True
    book.save(file := io.BytesIO())
    assertContains(operator.get(upload(operator, file.getvalue())), "hidden row")
    _, hidden = sheet(operator, finished(operator, file.getvalue()))
    found = [hidden[name] for name in ("line", "text", "amount", "status", "reason")]
    assert found == [3, "b", 2, "skipped", "The row is hidden."]


def test_odd_values_in_other_columns_and_broken_lines_reach_the_results(operator):
    content = '{"text": "a", "x\\ud800": "\\u0000\\ud800", "n": 1e999999}\n{"text": \n'
    good, broken = sheet(operator, finished(operator, content))
    assert (good["x\\ud800"], good["n"], good["status"]) == ("_x0000_\\ud800", "1E+999999", "completed")
    assert (broken["line"], broken["reason"][:19]) == (2, "not one JSON object")


def test_a_batch_of_the_release_has_results_without_the_files_columns(operator):
    batch = finished(operator, "text,amount\na,1\nb,much\n")
    as_released()
    good, bad = sheet(operator, batch)
    assert list(good)[:8] == ["line", *OWN, "text", "amount"]
    assert bad["reason"] == "Its amount is not valid."
