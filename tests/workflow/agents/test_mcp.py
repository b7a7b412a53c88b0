"""An unchanged pydantic-ai agent, with its own model on a loopback server and an MCP server in a process of its own."""

import runpy
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import psutil
import pytest

from audit.bundles import export_bundle
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from review.models import ReviewRequest
from tests.audit.histories import ADMIN
from tests.harness import run, work
from tests.workflow.calls.wire import Say
from vidima.testing import REAL, run_flow
from workflow.runtime.registry import add_flow
from workflow.signing.keys import keyring
from workflow.store import blobs

FLOW = Path(__file__).with_name("bank_flow.py")
WAITING = "waiting_for_human_review"
ANSWER = Say("", calls=[("final_result", {"refunded": True})], tokens=(1000, 100))


def uses(tool, **arguments):
    return Say("", calls=[(tool, arguments)], tokens=(1000, 100))


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(path := tmp_path / "ledger"))
    path.touch()
    yield path
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if str(path) in child.cmdline():
                child.kill()


def calls_in(ledger):
    return [line for line in ledger.read_text().splitlines() if line != "started"]


def load():
    """As a new process would: nothing is left of an earlier agent, its run or its connections."""
    add_flow(flow := runpy.run_path(str(FLOW))["flow"])
    return flow


@pytest.mark.sqlite
def test_a_dispute_from_start_to_erasure(transactional_db, server, ledger, person, client_of, tmp_path):
    server.will(
        uses("list_payments", customer="ada"),
        uses("refund", payment="7", amount_usd=500),
        uses("close_account", customer="ada"),
        ANSWER,
    )
    thread = run(load(), customer="ada")
    assert (thread.status, calls_in(ledger), len(server.seen)) == (WAITING, ["list ada"], 2)
    assert "The customer is ada." in server.seen[0].text
    assert "Amounts are in dollars." in server.seen[0].text

    load()
    request, client = ReviewRequest.objects.get(), client_of(person("rhea", "reviewer"))
    assert b"Settle the dispute." in client.get(f"/review/{request.pk}/").content

    def save(payment, usd):
        posted = {"_digest": request.manifest_digest, "arguments.payment": payment, "arguments.amount_usd": usd}
        return client.post(f"/review/{request.pk}/edit/", posted).status_code

    assert [save("7", "much"), save("8", "12.5"), save("7", "12.5")] == [422, 422, 302]
    work()
    thread.decide()
    assert (thread.status, calls_in(ledger), len(server.seen)) == (WAITING, ["list ada", "refund 7 12.5"], 3)
    assert "A reviewer changed the arguments" in server.seen[2].body["messages"][-1]["content"]
    assert thread.requests("clerk.unclassed.approval")

    thread.decide()
    assert (thread.status, thread.state["answer"]) == ("completed", {"refunded": True})
    assert calls_in(ledger) == ["list ada", "refund 7 12.5", "close ada"]
    asked = [(call.model, call.cost_usd) for call in thread.calls() if call.kind == "model"]
    assert asked == [("openai:gpt-4o-mini", Decimal("0.00021"))] * len(server.seen) == asked[:1] * 4
    assert thread.row.cost_usd == Decimal("0.00084")

    before = ledger.read_text()
    assert replay(transcript_of(thread.id), load()).difference is None
    assert (ledger.read_text(), len(server.seen)) == (before, 4)

    export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)
    verify_bundle(tmp_path / "bundle.zip", keyring().trusted)
    erase_thread(thread.id, ADMIN, reason="asked")
    assert list(blobs.stored_bodies(thread.id).values()) == [b"asked"]
    verify_thread(thread.id)


@pytest.mark.sqlite
def test_an_effect_whose_server_fails_or_dies_waits_for_an_admin(server, ledger):
    flow = load()
    for payment in ("fails", "dies"):
        server.will(uses("refund", payment=payment, amount_usd=5), ANSWER)
        thread = run_flow(flow, {"customer": "ada"}, script={"task": REAL, "refund": REAL}).approve()
        assert thread.status == "waiting_for_reconciliation"
        assert thread.reconcile("happened").status == "completed"
    assert calls_in(ledger) == ["refund fails 5.0", "refund dies 5.0"]
