import csv
import io
import json
from decimal import Decimal

import pytest

from audit.views import exports
from workflow.models import Thread
from workflow.money import from_nanos


def download(client, rows, format, **filters):
    response = client.get("/audit/export/", {"rows": rows, "format": format, **filters})
    text = b"".join(response.streaming_content).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text)) if format == "csv" else map(json.loads, text.splitlines()))


def test_exports_hold_every_thread_and_add_up_to_the_same_total(letters, auditor, monkeypatch):
    monkeypatch.setattr(exports, "_BATCH_SIZE", 2)
    threads = [letters.run(rounds=2), letters.run(bad_replies=1), letters.run_with_a_lost_call(), letters.run()]
    threads.append(letters.run(model="odd"))
    total = from_nanos(sum(thread.cost_nanos for thread in threads))

    for format in ("csv", "jsonl"):
        listed, calls = download(auditor, "threads", format), download(auditor, "calls", format)
        assert [row["id"] for row in listed] == [str(thread.id) for thread in threads]
        assert sum(Decimal(row["known_cost_usd"]) for row in listed) == total
        assert sum(Decimal(row["cost_usd"] or 0) for row in calls) == total
        assert not listed[-1]["cost_usd"]
        assert {row["purpose"] for row in calls} == {"first", "retry", "lost"}
    assert [row["id"] for row in download(auditor, "threads", "csv", had="lost")] == [str(threads[2].id)]
    assert download(auditor, "calls", "csv", flow="none") == []


def test_text_stays_text_in_a_spreadsheet_and_is_exact_in_json_lines(letters, auditor):
    text = ' =1+1,"é"\n\0'
    letters.run(text=text)
    Thread.objects.update(reason=" =SUM(A1)")
    (cells,), (line,) = (download(auditor, "threads-with-content", format) for format in ("csv", "jsonl"))
    assert (cells["reason"], line["reason"]) == ("' =SUM(A1)", " =SUM(A1)")
    assert json.loads(cells["facts"])["text"] == line["facts"]["text"] == text


@pytest.mark.parametrize("reason", ["\tA1", "\uff1dSUM(A1)"])
def test_every_start_of_a_formula_is_defused(letters, auditor, reason):
    letters.run()
    Thread.objects.update(reason=reason)
    assert download(auditor, "threads-with-content", "csv")[0]["reason"] == f"'{reason}"


def test_no_formula_follows_another_separator(letters, auditor):
    letters.run(text="a;=1+1")
    Thread.objects.update(reason="a;=1+1\n- a point; -5\n+SUM(A1)")
    (row,) = download(auditor, "threads-with-content", "csv")
    assert row["reason"] == "a;'=1+1\n- a point; -5\n'+SUM(A1)"
    assert ";" not in row["facts"] and json.loads(row["facts"])["text"] == "a;=1+1"


def test_an_unknown_kind_of_export_is_refused(db, auditor):
    response = auditor.get("/audit/export/", {"rows": "calls", "format": "xls"})
    assert (response.status_code, response.content[:7]) == (400, b"format:")
