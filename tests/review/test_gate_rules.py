"""Who may decide, what an edit sets off, and when a gate passes by itself."""

from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest

from tests.harness import ADA, BEN, CY, pass_time, run, work
from tests.workflow.machine.refunds import refunds
from vidima import END, START, Choice, Flow, Input, Patch, Refused, Replace, Risk, State
from workflow.errors import FlowError
from workflow.signing.envelopes import unverified_statement

pytestmark = pytest.mark.django_db


class Payment(State):
    asked: Input[Decimal]
    amount: Replace[Decimal]


def by_size(**desk_options):
    """The desk may approve up to 100. Larger sums, and whatever the desk leaves too long, go to a manager."""
    flow, paid = Flow("by_size", Payment), []

    @flow.pure(writes=[Payment.amount])
    def propose(p, ctx):
        return Payment.amount.set(p.asked)

    @flow.pure()
    def weigh(p, ctx):
        return Patch()

    terms = {"subject": Payment.amount, "editable": True, "recheck": weigh}
    desk = flow.gate("desk", expires_after=timedelta(hours=1), **terms, **desk_options)
    manager = flow.gate("manager", role="manager", independent=True, **terms)

    @flow.non_idempotent(approval=desk | manager)
    def pay(p, ctx, amount):
        paid.append((amount.value, list(amount.by)))
        return Patch()

    @flow.route(weigh, small=desk, large=manager)
    def after_weighing(p, ctx):
        return Choice("small" if p.amount <= 100 else "large", because="by its size")

    flow.chain(START, propose, weigh)
    flow.outcomes(desk, approved=pay, rejected=END, expired=manager)
    flow.outcomes(manager, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow, paid


def slight(state):
    return Risk(p_error=0.01, harm_usd="100", review_usd="1")


def test_a_request_that_expires_escalates_and_the_second_gate_unlocks_the_effect():
    flow, paid = by_size()
    thread = run(flow, asked=50)
    pass_time(hours=2)
    work()
    assert thread.current_nodes == ["manager"]
    thread.decide(by=BEN)
    assert paid == [(50, ["ben"])]


def test_an_edit_that_leads_to_another_gate_drops_the_votes_and_bars_its_editor_there():
    flow, paid = by_size(quorum=2)
    thread = run(flow, asked=50)
    thread.decide(by=BEN)
    thread.decide("edited", by=ADA, edit="5000")
    assert (thread.current_nodes, paid) == (["manager"], [])
    with pytest.raises(Refused, match="edited this subject"):
        thread.answer("approved", by=ADA)
    thread.decide(by=CY)
    assert paid == [(5000, ["cy"])]


def test_an_edited_subject_goes_to_a_person_at_a_gate_that_would_have_passed_it(configure):
    configure(spot_check_share=0)
    flow, paid = by_size(auto_approve_low_risk=True, risk=slight)
    thread = run(flow, asked=5000)
    thread.decide("edited", edit="5")
    assert (thread.current_nodes, paid) == (["desk"], [])


def test_at_break_even_the_policy_approves_and_signs_its_figures(configure):
    configure(spot_check_share=0)
    flow, paid = by_size(auto_approve_low_risk=True, risk=slight)
    statement = unverified_statement(run(flow, asked=5).events("gate.decided")[0].data["envelope"])
    assert (statement["actor"], statement["authenticated"]) == ("policy", "policy")
    assert [Decimal(statement["risk"][name]) for name in ("p_error", "harm_usd", "review_usd")] == [
        Decimal("0.01"),
        100,
        1,
    ]
    assert paid == [(5, ["policy"])]


def figures(**changes):
    return lambda state: SimpleNamespace(**{"p_error": 0, "harm_usd": Decimal(1), "review_usd": Decimal(1), **changes})


@pytest.mark.parametrize(
    "risk",
    [
        lambda state: 1 / 0,
        lambda state: None,
        lambda state: Risk(p_error=float("nan"), harm_usd="1", review_usd="1"),
        lambda state: Risk(p_error=0.0101, harm_usd="100", review_usd="1"),
        figures(p_error=-1),
        figures(harm_usd=Decimal(-5)),
        figures(harm_usd=Decimal("Infinity")),
        figures(review_usd=Decimal("Infinity")),
    ],
)
def test_a_risk_that_fails_is_nonsense_or_is_worth_a_look_goes_to_a_person(configure, risk):
    configure(spot_check_share=0)
    case = refunds(auto_approve_low_risk=True, risk=risk)
    assert (run(case.flow, text="x").status, case.paid) == ("waiting_for_human_review", [])


def test_a_spot_check_goes_to_a_person(configure):
    configure(spot_check_share=1)
    (request,) = run(refunds(auto_approve_low_risk=True, risk=slight).flow, text="x").requests()
    assert request.data["manifest"]["spot_check"]


@pytest.mark.parametrize("terms", [{"quorum": 2}, {"quorum": lambda state: 1}, {"passkey": True}])
def test_passing_alone_is_refused_beside_a_quorum_or_a_passkey(terms):
    with pytest.raises(FlowError, match="cannot approve by itself"):
        run(refunds(auto_approve_low_risk=True, risk=slight, **terms).flow, text="x")
