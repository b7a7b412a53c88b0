"""Edits that a faulty engine let through, signed with the real key."""

from datetime import timedelta

import pytest

from audit.bundles import export_bundle
from audit.integrity.database import verify_database
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from tests.audit.histories import ADMIN
from tests.audit.integrity.test_approvals import fails
from tests.harness import ADA, BEN, CY, pass_time, run
from tests.review.test_edit_rules import one_gate, routed_by_size, two_above_500, two_gates
from tests.review.test_editable_members import ARGUMENTS, INVOICE, LESS, MEMBERS, Invoice, clerk, reviewing
from tests.workflow.calls.server import server  # noqa: F401
from tests.workflow.calls.wire import Say
from workflow.errors import Refused
from workflow.machine import gates
from workflow.machine.chain import ChainWriter
from workflow.machine.state import Counters
from workflow.signing.keys import keyring

pytestmark = pytest.mark.django_db


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(gates, "check_members", lambda *_: None)


@pytest.fixture
def unkept(monkeypatch):
    monkeypatch.setattr(Counters, "edits_of", lambda *_: [])


@pytest.fixture
def unsigned_quorums(monkeypatch):
    """Edits as version 0.1 signed them."""
    statement = ChainWriter.statement
    monkeypatch.setattr(ChainWriter, "statement", lambda *given, quorums=None, **claims: statement(*given, **claims))


@pytest.fixture
def tool_call(server):  # noqa: F811
    server.will(Say("", calls=[("refund", ARGUMENTS)]))
    return run(clerk(True)[0])


def check_bundle(thread, tmp_path):
    """An export runs the offline check on the bundle, and is refused if that fails."""
    export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)
    verify_bundle(tmp_path / "bundle.zip", keyring().trusted)


def test_an_edit_within_the_members_verifies_before_and_after_erasure(tmp_path):
    thread = run(reviewing(Invoice, MEMBERS), asked=INVOICE)
    thread.decide("edited", edit=INVOICE | {"address": {"city": "Bergen", "country": "NO"}})
    thread.decide()
    verify_database()
    check_bundle(thread, tmp_path)
    erase_thread(thread.id, ADMIN, reason="asked to")
    verify_database()


def test_an_edit_outside_the_members_fails(unchecked, tmp_path):
    thread = run(reviewing(Invoice, MEMBERS), asked=INVOICE)
    thread.decide("edited", edit=INVOICE | {"payee": "Mallory"})
    fails("changed a member that review does not let people edit")
    with pytest.raises(Refused, match="changed a member"):
        check_bundle(thread, tmp_path)


def test_an_edit_of_a_tools_name_fails_whoever_stored_it(unchecked, unsigned_quorums, tool_call, tmp_path):
    tool_call.decide("edited", edit={"tool": "close_account", "arguments": ARGUMENTS})
    fails("changed the name of the tool")
    with pytest.raises(Refused, match="changed the name of the tool"):
        check_bundle(tool_call, tmp_path)


def test_an_edited_tool_call_verifies(tool_call):
    before = tool_call.state["tool_call"]
    tool_call.decide("edited", edit={"tool": "refund", "arguments": LESS})
    assert tool_call.state["tool_call"] == before | {"arguments": LESS}
    verify_database()


def test_an_older_edit_of_a_calls_id_verifies(unchecked, unsigned_quorums, tool_call):
    tool_call.decide("edited", edit={"tool": "refund", "arguments": LESS, "id": "mine"})
    verify_database()


@pytest.mark.parametrize(
    ("flow", "why"),
    [
        (lambda: one_gate(quorum=two_above_500), "needs fewer approvals than the request at review"),
        (lambda: one_gate(expires_after=timedelta(days=2)), "expires later"),
        (lambda: routed_by_size(quorum=2), "needs fewer approvals than the request at senior"),
        (lambda: routed_by_size(passkey=True), "drops the passkey"),
        (lambda: routed_by_size(independent=True), "drops the independence"),
    ],
)
def test_a_request_that_is_weaker_than_the_edited_one_fails(unkept, flow, why):
    thread = run(flow(), asked=600)
    pass_time(hours=1)
    thread.decide("edited", edit=400)
    fails(why)


def test_a_lapsed_partner_that_asks_for_fewer_fails(unkept):
    thread = run(two_gates({"quorum": two_above_500}, {}), asked=600)
    thread.decide(by=ADA)
    thread.decide(by=BEN)
    thread.decide("edited", edit=400, by=CY)
    fails("needs fewer approvals")


def test_an_older_edit_that_lowered_the_quorum_verifies(unkept, unsigned_quorums):
    thread = run(one_gate(quorum=two_above_500), asked=600)
    thread.decide("edited", edit=400)
    thread.decide()
    assert thread.status == "completed"
    verify_database()
