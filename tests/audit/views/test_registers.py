import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError
from openpyxl import load_workbook
from pytest_django.asserts import assertContains, assertNotContains

from audit import registers
from audit.retention import erase_thread
from review.accounts import actions as accounts
from tests.audit.histories import ADMIN
from tests.harness import ADA, BEN, run
from tests.review.reconcile.conftest import shop  # noqa: F401
from tests.workflow.web.refunds import Refunds
from workflow.machine.enums import Answer
from workflow.store import clock
from workflow.web import permissions

FORMULA = '=HYPERLINK("x") <b>ünï</b>'


def exported(client, register, **filters):
    url = "/audit/readings/" if register == "readings" else f"/audit/registers/{register}/"
    assert client.get(url, filters).status_code == 200
    text = client.get(f"{url}export/", filters).getvalue().decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text)))


def decided(refunds, outcome, by, amount="500", comment="An old customer"):
    thread = run(refunds.flow, text="a double charge", amount_usd=amount)
    thread.decide(outcome, by=by, comment=comment)
    return thread


def test_decisions_and_overrules_are_filtered_and_exported_whole(db, auditor, monkeypatch):
    monkeypatch.setattr(registers, "_ROWS_PER_QUERY", 2)
    refunds = Refunds()
    threads = [decided(refunds, "approved", ADA), decided(refunds, "approved", ADA, "20")]
    threads += [decided(refunds, "rejected", ADA)]
    clock.shift += timedelta(days=5)
    threads += [decided(Refunds("others"), "approved", BEN)]
    day = clock.now().astimezone(UTC).date() - timedelta(2)

    def found(register, **filters):
        ids = [str(thread.id) for thread in threads]
        return [ids.index(row["thread"]) for row in exported(auditor, register, **filters)]

    assert found("decisions") == [0, 1, 2, 3]
    assert found("decisions", person="ada", outcome="approved") == [0, 1]
    assert found("decisions", flow="others") == found("decisions", since=day) == [3]
    assert found("overrules") == [0, 3]
    assert found("overrules", until=day) == [0]
    assert found("overrules", outcome="rejected") == found("decisions", person="nobody") == []
    row = exported(auditor, "overrules")[0]
    assert (row["policy"], row["comment"]) == ("Above the limit (version 7)", "An old customer")
    for bad in ({"since": "soon"}, {"outcome": "x"}, {"since": day, "until": "2001-01-01"}, {"person": "\0"}):
        response = auditor.get("/audit/registers/decisions/export/", bad, follow=True)
        assertContains(response, "No entry matches", status_code=400)


def test_text_stays_text_and_content_needs_its_role_and_is_erased(db, auditor, metadata_auditor):
    thread, url = decided(Refunds(), "approved", ADA, comment=FORMULA), "/audit/registers/overrules/"
    assertContains(auditor.get(url), "&lt;b&gt;ünï")
    assert exported(auditor, "overrules")[0]["comment"] == f"'{FORMULA}"
    book = load_workbook(io.BytesIO(auditor.get(f"{url}export/?format=xlsx").getvalue()))
    cells = {heading.value: cell for heading, cell in zip(*book.active.rows, strict=True)}
    assert (cells["comment"].value, cells["comment"].data_type) == (FORMULA, "s")
    assert isinstance(cells["time_utc"].value, datetime)

    assertNotContains(metadata_auditor.get(url), "double charge")
    assert not {"comment", "subject", "policy"} & exported(metadata_auditor, "overrules")[0].keys()
    log = [(row["person"], row["outcome"]) for row in exported(auditor, "readings")]
    assert log == [("aud", "read"), ("aud", "exported"), ("aud", "exported")]

    erase_thread(thread.id, ADMIN, reason="Asked for")
    row = exported(auditor, "overrules")[0]
    assert (row["person"], row["subject"], row["policy"], row["comment"]) == ("ada", "", "[erased]", "[erased]")


def test_a_formula_after_a_nul_is_defused(db, auditor):
    decided(Refunds(), "approved", ADA, comment="\0=1+1")
    assert exported(auditor, "decisions")[0]["comment"] == "'\0=1+1"


def test_reconciliations_and_changes_of_role(shop, auditor, monkeypatch):  # noqa: F811
    monkeypatch.setattr(registers, "_ROWS_PER_QUERY", 1)
    shop.lose().thread.settle(Answer.GIVE_UP, "The bank cannot tell")
    shop.lose().thread.settle(Answer.RUN_AGAIN, acknowledged=True)
    shop.lose()
    assert [row["outcome"] for row in exported(auditor, "reconciliations", flow="order")] == ["give_up", "run_again"]
    (row,) = exported(auditor, "reconciliations", person="ada", outcome="give_up")
    assert (row["effect"], row["reason"]) == ("pay", "The bank cannot tell")

    accounts.add_account("root", None, ["admin"], by=BEN)
    kim = accounts.add_account("kim", None, ["operator"], by=ADA)
    accounts.set_roles(kim, ["operator", "reviewer@finance"], by=ADA)
    accounts.set_roles(kim, ["reviewer@finance"], by=BEN)
    accounts.set_active(kim, False, by=BEN)

    def changes(**filters):
        return [(row["account"], row["given"], row["taken"]) for row in exported(auditor, "roles", **filters)]

    assert changes(person="kim", outcome="given") == [("kim", "operator", ""), ("kim", "reviewer@finance", "")]
    assert changes(outcome="taken") == [("kim", "", "operator")]
    assert changes(person="ben") == [("root", "admin", ""), ("kim", "", "operator"), ("kim", "", "")]


def test_the_access_log_has_operators_reviewers_and_admins(shop, auditor, person, client_of):  # noqa: F811
    lost, request = shop.lose(), Refunds().waiting()
    visits = {
        "operator": (f"/threads/{lost.thread.id}/", lost.thread.id),
        "reviewer": (f"/review/{request.id}/", request.thread_id),
        "admin": (lost.url, lost.thread.id),
    }
    for role, (url, thread_id) in visits.items():
        client = client_of(person(role, role))
        client.get(url), client.get(url)
        assert [row["threads"] for row in exported(auditor, "readings", person=role)] == [str(thread_id)]


@pytest.mark.sqlite
def test_a_full_disk_stops_an_auditors_reading_and_not_an_operators(
    db, auditor, person, client_of, monkeypatch, caplog
):
    def refuse(*_):
        raise OperationalError from OSError(28, "No space left on device")

    monkeypatch.setattr(permissions, "_log_access", refuse)
    assert client_of(person("otto", "operator")).get("/").status_code == 200
    assert "the access log lacks" in caplog.text
    with pytest.raises(OperationalError):
        auditor.get("/")


def test_an_exported_path_has_the_label_of_each_edge(letters, auditor):
    letters.run(rounds=2, needs_signing=True).decide("rejected", comment="No")
    (line,) = map(json.loads, auditor.get("/audit/export/?rows=threads&format=jsonl").getvalue().splitlines())
    edges = [(edge["from"], edge["label"]) for edge in line["branch_edges"]]
    assert edges[-3:] == [("draft", "again"), ("draft", "review"), ("sign", "rejected")]
