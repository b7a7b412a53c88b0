"""Cases of flows whose drafts are lists, or that have a gate for each item of a map."""

from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from audit.evals.cases import add_thread, cases_of
from audit.evals.checks import Judge
from audit.evals.trials import SpendingCap
from tests.harness import ADA, run
from vidima import END, START, Append, Flow, Input, Local, Patch, Replace, State

pytestmark = [pytest.mark.sqlite, pytest.mark.usefixtures("transactional_db")]


class Line(BaseModel):
    note: str
    usd: Decimal


class Bill(State):
    items: Input[list[int]]
    lines: Replace[list[Line]]
    line: Local[Line]
    receipts: Append[str]


@pytest.fixture
def model():
    """What the flows draft for each item."""
    drafts = SimpleNamespace(note="For one item.", amounts={})
    drafts.line = lambda item: Line(note=drafts.note, usd=drafts.amounts.get(item, item))
    return drafts


def whole(model):
    flow = Flow("whole", Bill)

    @flow.pure(writes=[Bill.lines])
    def draft(bill, ctx):
        return Bill.lines.set(list(map(model.line, bill.items)))

    review = flow.gate("review", subject=Bill.lines, editable=True, per_item=True)
    flow.chain(START, draft, review)
    flow.outcomes(review, approved=END, rejected=END)
    return flow


def itemised(model):
    flow = Flow("itemised", Bill)

    @flow.pure()
    def begin(bill, ctx):
        return Patch()

    @flow.pure(writes=[Bill.line])
    def draft(bill, ctx):
        return Bill.line.set(model.line(ctx.item(Bill.items)))

    @flow.idempotent(writes=[Bill.receipts])
    def pay(bill, ctx):
        return Bill.receipts.add(f"paid-{bill.line.usd}")

    @flow.pure()
    def done(bill, ctx):
        return Patch()

    review = flow.gate("review", subject=Bill.line)
    flow.chain(START, begin)
    flow.map(begin, over=Bill.items, to=draft, join=done)
    flow.chain(draft, review)
    flow.outcomes(review, approved=pay, rejected=done)
    flow.chain(pay, done, END)
    return flow


def judged(flow):
    (case,) = cases_of(flow.name)
    return Judge(flow, SpendingCap(0)).judge(case)


def faults(flow):
    return [finding.message for finding in judged(flow).details.findings]


def approved_last_first(flow):
    thread = run(flow, items=[1, 2, 3])
    for request in reversed(thread.requests()):
        thread.decide("approved", request=request)
    add_thread(thread.id, by=ADA)
    return flow


def test_an_approved_list_may_be_reworded_but_must_keep_its_amounts(model):
    flow = approved_last_first(whole(model))
    model.note = "In other words."
    assert faults(flow) == []
    model.amounts = {2: 200}
    assert faults(flow) == ['lines[1].usd is "200" instead of "2"']


def test_an_edit_of_a_list_expects_the_reviewers_amounts(model):
    thread = run(flow := whole(model), items=[1, 2])
    thread.decide("edited", edit=[{"note": "The first.", "usd": "1"}, {"note": "A part.", "usd": "1.50"}])
    add_thread(thread.id, by=ADA, correction=True)
    model.amounts = {2: 200}
    assert faults(flow) == ['lines[1].usd is "200" instead of "1.50"']
    model.amounts = {2: "1.5"}
    assert faults(flow) == []


def test_each_branch_that_stops_at_a_gate_must_keep_its_amount(model):
    flow = approved_last_first(itemised(model))
    model.note = "In other words."
    assert faults(flow) == []
    for item in (1, 2, 3):
        model.amounts = {item: 200}
        assert faults(flow) == [f'line.usd is "200" instead of "{item}"']


def test_each_branch_gets_its_own_effects_result_whichever_was_approved_first(model):
    flow = approved_last_first(itemised(model))
    assert judged(flow).trial.values["receipts"] == ["paid-1", "paid-2", "paid-3"]
