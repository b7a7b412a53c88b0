"""Deciding item by item, and a gate's computed role and title, in the test kit."""

from collections.abc import Sequence
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from pydantic import Field

from tests.review.invoices import THIRTY_EIGHT, Invoices, Line, total
from tests.review.test_editable_members import ARGUMENTS, TASK, Errand
from vidima import END, START, Agent, Flow, Input, Message, NotPerformed, Patch, Replace, Risk, State, ToolCall, tool
from vidima.testing import run_flow
from workflow.errors import FlowError, Refused

CHANGES = {"reject_items": [3, 17], "edit_items": {5: {"amount_usd": "5.50"}}}


def decisions(thread):
    return [event.data["outcome"] for event in thread.events if event.kind in ("gate.voted", "gate.decided")]


@pytest.mark.parametrize("options", [{}, {"passkey": True}, {"role": lambda invoice: invoice.cost_centre}])
def test_one_signature_pays_the_approved_items_once(options):
    invoices = Invoices(**options)
    thread = run_flow(invoices.flow).approve("not ordered", **CHANGES)
    assert (thread.status, decisions(thread)) == ("completed", ["approved"])
    assert invoices.paid == [THIRTY_EIGHT] == [[line.amount_usd for line in thread.state.lines]]
    assert invoices.rejected == [["Part 3", "Part 17"]]


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ({"edit_items": {5: {"what": "Gold"}}}, r"change `5.what`, and lines takes edits only to `\*.amount_usd`"),
        ({"edit_items": {5: Line(what="Part 5", amount_usd=Decimal(1), taxed=False)}}, "change `5.taxed`"),
        ({"edit_items": {5: {"amount_usd": "5000"}}}, "lines.5: .*less than 5000"),
        ({"edit_items": {5: {"price": "1"}}}, "no member `price`"),
        ({"edit_items": {5: None}}, "lines.5"),
        ({"edit_items": {40: {"amount_usd": "1"}}}, "no item at position 40"),
        ({"reject_items": [-1]}, "no item at position -1"),
        ({"reject_items": [True]}, "no item at position True"),
        ({"reject_items": range(40)}, "Reject the request instead"),
        ({"reject_items": [5], "edit_items": {5: {"amount_usd": "1"}}}, "both edited and rejected"),
        ({"reject_items": [5], "comment": " "}, "Rejecting an item"),
    ],
)
def test_a_bad_answer_is_refused_and_changes_nothing(answer, why):
    thread = run_flow(Invoices().flow)
    with pytest.raises(Refused, match=why):
        thread.approve(**{"comment": "why"} | answer)
    assert (thread.status, decisions(thread)) == ("waiting_for_human_review", [])


def test_a_gate_takes_only_the_changes_that_it_declares():
    with pytest.raises(Refused, match="lacks per_item"):
        run_flow(Invoices(per_item=False).flow).approve("why", reject_items=[1])
    invoices = Invoices(editable=False)
    thread = run_flow(invoices.flow, {"amounts": [1, 2]})
    with pytest.raises(Refused, match="does not take edits"):
        thread.approve(edit_items={0: {"amount_usd": "9"}})
    thread.approve("why", reject_items=[0])
    assert invoices.paid == [[2]]


def test_an_edit_that_changes_nothing_is_a_plain_approval():
    thread = run_flow(Invoices(rechecks=True).flow).approve(edit_items={0: {"amount_usd": "1"}})
    assert (thread.status, decisions(thread)) == ("completed", ["approved"])


@pytest.mark.parametrize("passkey", [False, True])
@pytest.mark.parametrize("change", [{"edit_items": {0: {"amount_usd": "4000"}}}, {"reject_items": [1]}])
def test_the_policy_is_checked_again_before_anything_is_paid(change, passkey):
    invoices = Invoices(rechecks=True, passkey=passkey)
    thread = run_flow(invoices.flow, {"amounts": [3000, -2900]}).approve("why", **change)
    assert (decisions(thread), thread.state.policy.allowed, invoices.paid) == (["edited"], False, [])
    with pytest.raises(Refused, match="against policy"):
        thread.approve()
    assert thread.approve("agreed with the vendor").status == "completed"


def test_a_quorum_signs_one_list():
    invoices = Invoices(quorum=2, editable=False)
    thread = run_flow(invoices.flow, {"amounts": [1, 2, 3, 4]}).approve(by="ada")
    thread.approve("no", by="ben", reject_items=[0]).approve("nor", by="ada", reject_items=[1]).approve(by="ada")
    assert invoices.paid == []
    thread.approve(by="ben")
    assert (invoices.paid, invoices.rejected) == ([[2, 4]], [["Part 0", "Part 2"]])


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ({"quorum": lambda invoice: 2 if total(invoice) > 500 else 1}, ("reviewer", 2)),
        ({"role": lambda invoice: "cfo" if total(invoice) > 500 else "clerk"}, ("cfo", 1)),
    ],
)
def test_rejecting_a_credit_cannot_get_around_the_role_or_the_quorum(options, asked):
    invoices = Invoices(**options)
    thread = run_flow(invoices.flow, {"amounts": [900, -850]}).approve("why", reject_items=[1])
    assert ([(each.role, each.quorum) for each in thread.requests], invoices.paid) == ([asked], [])


def test_at_an_independent_gate_someone_else_approves_an_edit_but_not_a_rejection():
    invoices = Invoices(independent=True)
    with pytest.raises(Refused, match="someone else"):
        run_flow(invoices.flow, by="ada").approve("why", by="ada", reject_items=[0])
    assert run_flow(invoices.flow).approve("why", reject_items=[0]).status == "completed"
    thread = run_flow(invoices.flow).approve("why", **CHANGES)
    with pytest.raises(Refused, match="someone else"):
        thread.approve()
    thread.approve(by="ben")
    assert invoices.paid[1:] == [THIRTY_EIGHT]


def test_what_is_left_after_a_rejection_is_not_approved_by_policy():
    def risk(invoice):
        return Risk(p_error=0.1, harm_usd=total(invoice), review_usd="1")

    thread = run_flow(Invoices(rechecks=True, risk=risk, auto_approve_low_risk=True).flow, {"amounts": [900, 1]})
    assert thread.approve("why", reject_items=[0]).status == "waiting_for_human_review"


class Batch(State):
    given: Input[list[Decimal]] = Input([Decimal(1), Decimal(2), Decimal(3)])
    amounts: Replace[Annotated[Sequence[Decimal], Field(min_length=2)]]
    total: Replace[Decimal]


def two_gates(paid):
    flow = Flow("batch", Batch)
    first, second = (flow.gate(name, subject=Batch.amounts, per_item=True, editable=True) for name in "ab")

    @flow.pure(writes=[Batch.amounts])
    def read(batch, ctx):
        return Batch.amounts.set(tuple(batch.given))

    @flow.non_idempotent(approval=first & second)
    def pay(batch, ctx, amounts):
        paid.append(amounts.value)
        return Patch()

    flow.chain(START, read, first)
    flow.outcomes(first, approved=second, rejected=END)
    flow.outcomes(second, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


def test_joined_gates_approve_the_same_items():
    paid = []
    thread = run_flow(two_gates(paid))
    with pytest.raises(Refused, match="at least 2"):
        thread.approve("why", reject_items=[0, 1])
    thread.approve("why", by="ada", reject_items=[0]).approve(by="ben", edit_items={0: "9"})
    assert (thread.current_nodes, paid) == (["a"], [])
    thread.approve(by="ada").approve(by="ben")
    assert paid == [(9, 3)]


@pytest.mark.parametrize("subject", [Batch.total, Batch.given])
def test_the_subject_must_be_a_list_that_can_be_replaced(subject):
    flow = Flow("batch", Batch)

    def declare():
        gate = flow.gate("gate", subject=subject, per_item=True)
        flow.chain(START, gate)
        flow.outcomes(gate, approved=END, rejected=END)
        return flow.graph

    with pytest.raises(FlowError, match=r"must be a Replace or a Local|an Input is never written"):
        declare()


def test_an_open_request_survives_a_move_unless_it_changes_how_items_are_decided():
    def moved(**options):
        new = Invoices(version=2, **options)
        thread = run_flow(Invoices().flow).move(new.flow)
        return new, thread, [event.kind for event in thread.events].count("gate.opened")

    new, thread, openings = moved()
    thread.approve("why", **CHANGES)
    assert (openings, new.paid) == (1, [THIRTY_EIGHT])
    assert moved(per_item=False)[2] == 2


def test_a_move_that_changes_the_state_computes_the_role_again():
    old, new = (Invoices(version=version, role=lambda invoice: invoice.cost_centre) for version in (1, 2))
    new.flow.migrate(from_version=1, state=lambda values: {"cost_centre": "sales"})
    assert [each.role for each in run_flow(old.flow).move(new.flow).requests] == ["sales"]


def test_an_approval_of_some_items_holds_across_a_move():
    old, new = Invoices(), Invoices(version=2)
    old.error = NotPerformed("declined")
    thread = run_flow(old.flow).approve("why", **CHANGES)
    assert thread.move(new.flow).retry().status == "completed"
    assert (new.paid, new.rejected, decisions(thread)) == ([THIRTY_EIGHT], [["Part 3", "Part 17"]], ["approved"])


def test_role_and_title_come_from_the_state():
    centre = Enum("Centre", {"SALES": "cc-100"})
    flow = Invoices(role=lambda invoice: centre.SALES, title=lambda invoice: f"Pay\n{invoice.vendor}").flow
    thread = run_flow(flow, {"vendor": "Secret Ltd"})
    assert [(each.role, each.title) for each in thread.requests] == [("cc-100", "Pay Secret Ltd")]
    assert "Secret" not in repr(thread.events)


@pytest.mark.parametrize("role", ["", "two words", None, 7])
def test_a_role_that_is_no_name_opens_no_request(role):
    thread = run_flow(Invoices(role=lambda invoice: role).flow)
    assert (thread.status, thread.requests) == ("failed", [])


def test_a_title_that_fails_does_not_stop_the_request(caplog):
    thread = run_flow(Invoices(title=lambda invoice: {}[invoice.vendor]).flow)
    assert [each.title for each in thread.requests] == [None]
    assert "KeyError" in caplog.text
    assert "Acme" not in caplog.text


def test_the_gate_of_a_tool_computes_its_role_and_title_and_quotes_the_tool():
    @tool(version="1")
    def refund(account: str, amount_usd: Decimal) -> str:
        """Pays money back."""
        return "Paid."

    flow = Flow("clerk", Errand)
    agent = Agent(flow, "clerk", TASK, values=lambda errand: {}, answer=Errand.answer)
    approval = {
        "role": lambda errand: errand.tool_call.arguments["account"],
        "title": lambda errand: f"Refund ${errand.tool_call.arguments['amount_usd']}",
    }
    agent.non_idempotent(refund, approval=approval)
    flow.chain(START, agent.start)
    agent.then(END)
    asks = Message(role="assistant", tool_calls=[ToolCall(tool="refund", arguments=ARGUMENTS)])
    thread = run_flow(flow, script={TASK: asks})
    assert [(each.role, each.title) for each in thread.requests] == [("A-1", "Refund $80")]
    (opened,) = (event for event in thread.events if event.kind == "gate.opened")
    assert opened.data["manifest"]["unlocks"][0]["description"] == "Pays money back."
