"""Who must approve again, once a request was withdrawn, an approval no longer counts or a subject was edited."""

from decimal import Decimal

import pytest

from vidima import END, FAIL, START, Fatal, Flow, Input, Local, NotPerformed, Patch, Refused, Replace, Risk, State
from vidima.testing import run_flow

WAITING = "waiting_for_human_review"
CLOSED = NotPerformed("The bank is closed.")


class Bill(State):
    usd: Input[Decimal] = Input(Decimal(1))
    asked: Input[list[Decimal]] = Input([Decimal(100), Decimal(900)])
    amount: Replace[Decimal]
    lines: Replace[list[Decimal]]
    iban: Replace[str]
    share: Local[Decimal]


def node(flow, name, patch=lambda state, ctx: Patch(), **options):
    return flow.pure(name=name, **options)(patch)


def payment(flow, approval, errors=(), **options):
    """`errors` are those of its next attempts. The list that it returns gets each approved value that is paid."""
    errors, paid = list(errors), []

    @flow.non_idempotent(approval=approval, **options)
    def pay(state, ctx, approved):
        if errors and (error := errors.pop(0)):
            raise error
        paid.append(approved.value)
        return Patch()

    return pay, paid


def paying(*errors, version=1, **gate):
    flow = Flow("bills", Bill, version=version)
    propose = node(flow, "propose", lambda state, ctx: Bill.amount.set(state.usd), writes=[Bill.amount])
    review = flow.gate("review", subject=Bill.amount, **gate)
    pay, paid = payment(flow, review, errors)
    flow.chain(START, propose, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow, paid


def by_policy(field):
    def risk(state):
        return Risk(p_error=0.01, harm_usd=getattr(state, field), review_usd="5")

    return {"auto_approve_low_risk": True, "risk": risk}


def test_after_a_move_that_changes_what_a_person_approved_a_person_approves_again():
    thread = run_flow(paying(CLOSED, **by_policy("amount"))[0], {"usd": 9000}).approve()
    second, paid = paying(version=2, **by_policy("amount"))
    second.migrate(from_version=1, state=lambda old: {"amount": "90"})
    assert (thread.move(second).retry().status, paid) == (WAITING, [])


def test_a_request_that_was_withdrawn_by_a_failure_goes_to_a_person_after_the_retry():
    flow = Flow("shares", Bill)
    propose = node(
        flow, "propose", lambda state, ctx: Bill.share.set(ctx.item(Bill.asked)), writes=[Bill.share], max_visits=3
    )
    review, done = flow.gate("review", subject=Bill.share, **by_policy("share")), node(flow, "done")
    pay, paid = payment(flow, review, [CLOSED])
    flow.map(START, over=Bill.asked, to=propose, join=done)
    flow.chain(propose, review)
    flow.outcomes(review, approved=pay, changes=propose, rejected=done)
    flow.chain(pay, done, END)
    thread = run_flow(flow, spot_check=True)
    thread._spot_check = False
    assert thread.request_changes("Wrong amount", item=0).approve(item=1).status == "failed"
    assert (thread.retry().status, paid) == (WAITING, [900])


@pytest.mark.parametrize("shape", ["parallel", "used", "repeated"])
def test_a_change_is_refused_if_it_cannot_reach_a_gate_that_must_also_approve(shape):
    flow = Flow("lines", Bill)
    propose = node(flow, "propose", lambda state, ctx: Bill.lines.set(state.asked), writes=[Bill.lines], max_visits=3)
    manager = flow.gate("manager", subject=Bill.lines)
    finance = flow.gate("finance", subject=Bill.lines, per_item=True)
    pay, paid = payment(flow, manager & finance)
    flow.chain(START, propose)
    flow.chain(pay, END)
    if shape == "parallel":
        flow.fork(propose, to=[manager, finance], join=pay)
        flow.outcomes(manager, approved=pay, rejected=END)
        flow.outcomes(finance, approved=pay, rejected=END)
    else:
        guard = {"approval": manager} if shape == "used" else {}
        reserve = flow.idempotent(name="reserve", **guard)(lambda state, ctx, approved=None: Patch())
        flow.chain(propose, manager)
        flow.outcomes(manager, approved=reserve, rejected=END)
        flow.chain(reserve, finance)
        flow.outcomes(finance, approved=pay, changes=propose, rejected=END)
    thread = run_flow(flow).approve(by="max", at="manager")
    with pytest.raises(Refused, match="manager would have to approve this change too"):
        thread.approve("Not ordered", by="fay", at="finance", reject_items=[1])
    assert (thread.approve(by="fay", at="finance").status, paid) == ("completed", [[100, 900]])


@pytest.mark.parametrize(
    ("second", "reads", "status"),
    [("A", [], "completed"), ("B", [], "waiting_for_reconciliation"), ("B", [Bill.iban], "failed")],
)
def test_an_effect_does_not_get_evidence_that_changed_between_its_gates(second, reads, status):
    flow, paid = Flow("accounts", Bill), []
    first = Bill.amount.set(Decimal(5)) | Bill.iban.set("A")
    propose = node(flow, "propose", lambda state, ctx: first, writes=[Bill.amount, Bill.iban])
    refresh = node(flow, "refresh", lambda state, ctx: Bill.iban.set(second), writes=[Bill.iban])
    manager, finance = (flow.gate(name, subject=Bill.amount, evidence=[Bill.iban]) for name in ("manager", "finance"))

    @flow.non_idempotent(approval=manager & finance, reads=reads)
    def pay(state, ctx, approved):
        paid.append(state.iban)
        return Patch()

    flow.chain(START, propose, manager)
    flow.outcomes(manager, approved=refresh, rejected=END)
    flow.chain(refresh, finance)
    flow.outcomes(finance, approved=pay, rejected=END)
    flow.chain(pay, END)
    thread = run_flow(flow).approve(by="max").approve(by="fay")
    assert (thread.status, paid) == (status, ["A"] if second == "A" else [])


def test_no_patch_takes_back_a_branch_that_went_to_fail_after_its_effect_was_given_up():
    flow = Flow("both", Bill)

    @flow.non_idempotent()
    def pay(state, ctx):
        raise TimeoutError

    @flow.pure()
    def other(state, ctx):
        raise Fatal("no")

    done = node(flow, "done")
    flow.fork(START, to=[pay, other], join=done)
    flow.chain(pay, done, END)
    flow.chain(other, done)
    flow.fallback(pay, error=FAIL)
    thread = run_flow(flow).reconcile("give_up")
    with pytest.raises(Refused, match="from pay to FAIL"):
        thread.patch({"iban": "B"}, at="pay")
