"""An output that an admin gives is held against what was approved."""

from decimal import Decimal

import pytest
from django.urls import reverse
from msgspec.structs import replace
from pydantic import BaseModel

from audit.retention import erase_thread
from audit.verifier.history import statement_in
from review.models import UnknownOutcome
from tests.audit.bundles.zips import files_of
from tests.audit.histories import ADMIN
from tests.harness import run, work
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.workflow.agents.test_agent import Desk, uses
from tests.workflow.calls.server import model, provider, server  # noqa: F401
from vidima import END, START, Append, Flow, Input, Patch, Replace, State
from vidima.examples.support.state import Reply
from vidima.testing import run_flow
from workflow.calls.messages import ToolCall
from workflow.errors import Unverified
from workflow.models import Event
from workflow.runtime.discrepancies import DiffersFromApproval, discrepancies
from workflow.signing.keys import keyring

D = Decimal
REPLY = {"reply": Reply(text="Sorry.", refund_usd=D("18.40"))}
REFUND = {"refund": {"id": 7, "customer": "maya", "amount": D(100), "fee": D(2), "note": None}}
LINES = {"lines": [{"sku": "tea", "price_usd": D(3)}, {"sku": "jam", "price_usd": D(4)}]}
CALL = {"tool_call": ToolCall(tool="refund", arguments={"payment_id": "P-1", "amount_usd": "18.40"}, id="c1")}


@pytest.mark.parametrize(
    ("approved", "field", "agrees", "differs"),
    [
        ({"refund_usd": D("18.40")}, "refund_usd", D("18.4"), D(184)),
        ({"refund_usd": D(0)}, "paid", D(0), D(5)),
        ({"sum": D(5)}, "sent", D(5), D(-5)),
        (REPLY, "refunded_usd", D("18.4"), D(500)),
        (REPLY, "refunded_usd", 18.4, 18.41),
        (REPLY, "amount_cents", 1840, 18),
        (REPLY, "receipt", {"id": "9", "amount": "18.40"}, {"id": "9", "amount": "81.40"}),
        (REPLY, "reply", REPLY["reply"], Reply(text="Other.", refund_usd=D("18.40"))),
        (REFUND, "payment", {"id": 99, "customer": "maya", "note": "x"}, {"id": 99, "customer": "omar"}),
        (REFUND, "paidUsd", D(100), D(2)),
        (REFUND, "fees_usd", D(2), D(100)),
        (LINES, "total_usd", D(7), D(3)),
        (LINES, "shipped", [{"sku": "tea"}, {"sku": "jam"}], [{"sku": "tea"}]),
        (CALL, "tool_result", "Refunded $18.40, leaving $1,200.", "Refunded $184."),
        (CALL, "tool_result", "Receipt 4471 of 29.12.2026", "Paid 81.40"),
        (CALL, "tool_result", '{"id": "r9", "amount_usd": 18.4}', '{"id": "r9", "amount_usd": 500}'),
        (CALL, "tool_result", '{"payment_id": "P-1"}', '{"payment_id": "P-2"}'),
    ],
)
def test_an_output_is_held_against_the_approved_value_that_it_reports(approved, field, agrees, differs):
    assert discrepancies(approved, [(field, agrees)], {}) == []
    assert len(discrepancies(approved, [(field, differs)], {})) == 1


@pytest.mark.parametrize(
    "output",
    [
        {"receipt": "4471", "refund_id": 4471, "release_number": 3, "paid": True},
        {"fees_usd": D(1), "balance_usd": D(900), "exchange_rate": D("1.1"), "paid_eur": D(17)},
    ],
)
def test_receipts_ids_and_other_figures_raise_no_alarm(output):
    assert discrepancies(REPLY, list(output.items()), {}) == []


def test_an_amount_in_the_inputs_counts_only_where_the_subject_has_none():
    asked, paid = {"amount_usd": D(500)}, [("paid_usd", D(500))]
    assert discrepancies(REPLY, paid, asked) == [("reply.refund_usd", "18.40", "paid_usd", "500")]
    assert discrepancies({"letter": "Dear Maya"}, paid, asked) == []
    assert len(discrepancies({"letter": "Dear Maya"}, [("paid_usd", D(5))], asked)) == 1


class Refund(BaseModel):
    customer: str
    amount_usd: Decimal


class Claim(State):
    refund: Input[Refund]
    refunded_usd: Replace[Decimal]
    receipt: Replace[str]


def refunds():
    flow = Flow("claims", Claim)
    check = flow.gate("check", subject=Claim.refund)

    @flow.non_idempotent(approval=check, writes=[Claim.refunded_usd, Claim.receipt])
    def pay(claim, ctx, refund):
        raise TimeoutError

    flow.chain(START, check)
    flow.outcomes(check, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


INPUTS = {"refund": {"customer": "Maya", "amount_usd": "18.40"}}
TYPED = {"_answer": "happened", "_reason": "On the statement", "receipt": "4471", "refunded_usd": "517.25"}


@pytest.fixture
def lost(transactional_db):
    thread = run(refunds(), **INPUTS)
    thread.decide("approved")
    return thread


def test_the_approved_amount_settles_as_usual(lost):
    lost.settle("happened", output={"refunded_usd": "18.4", "receipt": "4471"}, differs=True)
    assert (lost.status, "differs" in lost.events("effect.settled")[0].data) == ("completed", False)


def test_another_amount_is_refused_until_those_very_values_are_confirmed(lost, admin):
    url, seq = f"/reconcile/{UnknownOutcome.objects.get().id}/", lost.seq
    with pytest.raises(DiffersFromApproval, match="refunded_usd"):
        lost.settle("happened", output={"refunded_usd": "517.25"})
    refused = admin.post(url, TYPED)
    table = refused.text.partition("Differences from what was approved")[2]
    assert (refused.status_code, "$18.40" in table, "$517.25" in table) == (422, True, True)

    confirmed = TYPED | {"_differs": refused.context["confirmation"]}
    assert admin.post(url, TYPED | {"_differs": "on"}).status_code == 422
    assert admin.post(url, confirmed | {"refunded_usd": "5172.50"}).status_code == 422
    assert lost.seq == seq
    assert admin.post(url, confirmed).status_code == 302
    work()
    assert (lost.status, lost.state["refunded_usd"]) == ("completed", "517.25")
    assert "differs from what was approved" in admin.get(url).text


def test_a_difference_is_signed_shown_and_erased(lost, person, client_of, vidima, tmp_path):  # noqa: F811
    lost.settle("happened", output={"refunded_usd": "517.25"}, differs=True)
    event = Event.objects.get(kind="effect.settled").record()
    previous = Event.objects.get(chain=lost.id, seq=event.seq - 1).hash
    statement = statement_in(event, previous, keyring().trusted)
    assert (statement["differs"], "517.25" in str([statement, event.data])) == (True, False)
    hushed = replace(event, data={name: value for name, value in event.data.items() if name != "differs"})
    with pytest.raises(Unverified, match="another `differs`"):
        statement_in(hushed, previous, keyring().trusted)

    def shown(client, url):
        text = client.get(url).text
        return "differs from what was approved" in text or "not as approved" in text, "$517.25" in text

    auditor, story = client_of(person("aud", "auditor")), reverse("vidima_audit:timeline", args=[lost.id])
    pages = (f"/threads/{lost.id}/", story)
    assert [shown(auditor, url) for url in pages] == [(True, True)] * 2
    assert shown(client_of(person("meta", "metadata_auditor")), story) == (True, False)
    assert vidima("export", lost.id, "--out", tmp_path / "bundle.zip").exit_code == 0
    report = files_of(tmp_path / "bundle.zip")["report.html"].decode()
    assert all(words in report for words in ("differs from what was approved", "refund.amount_usd", "517.25"))
    assert vidima("verify").exit_code == vidima("replay", lost.id).exit_code == 0

    erase_thread(lost.id, ADMIN, reason="Asked to")
    assert [shown(auditor, url) for url in pages] == [(True, False)] * 2
    assert vidima("verify").exit_code == 0


def test_an_agents_result_is_held_against_the_approved_arguments(transactional_db, server):  # noqa: F811
    server.will(uses("pay", usd=5), "Done.")
    thread = run(Desk(trouble=TimeoutError()).flow)
    thread.decide("approved")
    with pytest.raises(DiffersFromApproval) as refusal:
        thread.settle("happened", output={"tool_result": "Paid $50."})
    assert refusal.value.discrepancies == [("pay.usd", "5", "tool_result", "Paid $50.")]
    thread.settle("happened", output={"tool_result": "Paid $5, receipt 4471."})
    assert thread.status == "completed"


def test_the_test_kit_wants_a_difference_confirmed_too():
    thread = run_flow(refunds(), INPUTS).approve()
    more = Claim.refunded_usd.set(D(500))
    with pytest.raises(DiffersFromApproval):
        thread.reconcile("happened", more)
    assert thread.reconcile("happened", more, differs=True).state.refunded_usd == 500


class Payroll(State):
    wages_usd: Input[list[Decimal]]
    paid_usd: Append[Decimal]


def test_inside_a_map_the_output_is_held_against_its_own_item(transactional_db):
    flow = Flow("payroll", Payroll)
    check = flow.gate("check", subject=Payroll.wages_usd)

    @flow.non_idempotent(approval=check, writes=[Payroll.paid_usd])
    def pay(payroll, ctx, wages):
        raise TimeoutError

    @flow.pure()
    def done(payroll, ctx):
        return Patch()

    flow.map(START, over=Payroll.wages_usd, to=check, join=done, at_once=1)
    flow.outcomes(check, approved=pay, rejected=done)
    flow.chain(pay, done, END)
    thread = run(flow, wages_usd=["3", "4"])
    thread.decide("approved")
    with pytest.raises(DiffersFromApproval):
        thread.settle("happened", output={"paid_usd": ["4"]})
    thread.settle("happened", output={"paid_usd": ["3"]})
    assert thread.state["paid_usd"] == ["3"]
