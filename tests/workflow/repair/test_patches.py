from datetime import timedelta

import pytest

from tests.workflow.repair.refunds import Claim, Offer, Refunds
from vidima import END, START, Append, Choice, Flow, Input, InvalidInput, Patch, Refused, Replace, Risk, State, Sum
from vidima.testing import run_flow

CENTURY = timedelta(days=36_500)


def requests(thread):
    return [event.data["manifest"] for event in thread.events if event.kind == "gate.opened"]


def test_a_failed_thread_is_patched_and_retried_without_paying_again():
    refunds = Refunds()
    thread = run_flow(refunds.flow, {"asked": 40}).patch({"email": "nobody"}).approve()
    assert thread.status == "failed"
    assert thread.patch({"email": "ada@example.org"}).status == "failed"
    assert thread.retry().status == "completed"
    assert (refunds.paid, refunds.mailed) == ([(40, "DE1")], ["example.org"])
    assert thread.path[-3:] == ["announce", "(patch)", "announce"]


def test_a_patch_at_a_gate_is_checked_again_and_opens_a_request_that_is_no_weaker():
    refunds = Refunds(quorum=lambda claim: 2 if claim.offer.usd > 100 else 1, independent=True)
    thread = run_flow(refunds.flow, {"asked": 2000}).approve("Against policy", by="ada").patch({"offer.usd": 50})
    first, second = requests(thread)
    assert (first["against_policy"], second["against_policy"], second["quorum"]) == (True, False, 2)
    with pytest.raises(Refused, match="someone else must approve"):
        thread.approve(by="admin")
    assert thread.approve(by="ben").status == "waiting_for_human_review"
    assert thread.approve(by="ada").state.offer == Offer(text="Sorry", usd=50)
    assert refunds.paid == [(50, "DE1")]


@pytest.mark.parametrize(("values", "paid"), [({"offer.usd": 900}, (900, "DE1")), ({"iban": "XX9"}, (40, "XX9"))])
def test_an_approval_does_not_cover_a_value_that_is_patched_after_it(values, paid):
    refunds = Refunds(wait=True)
    thread = run_flow(refunds.flow, {"asked": 40}).approve().patch(values).advance(CENTURY)
    assert (thread.current_nodes, refunds.paid) == (["review"], [])
    assert (thread.approve().status, refunds.paid) == ("completed", [paid])


def test_an_approval_stands_if_its_effect_cannot_see_the_patch():
    refunds = Refunds(wait=True)
    thread = run_flow(refunds.flow, {"asked": 40}).approve().patch({"email": "a@b", "notes": ["Checked"]})
    assert (thread.advance(CENTURY).status, thread.state.notes, refunds.mailed) == ("completed", ["Checked"], ["b"])


def test_an_effect_that_was_refused_needs_a_new_approval_for_the_corrected_value():
    refunds = Refunds()
    thread = run_flow(refunds.flow, {"asked": 40}).patch({"iban": "closed"}).approve()
    assert thread.patch({"iban": "DE2"}).retry().current_nodes == ["review"]
    assert (thread.approve().facts, refunds.paid) == ({"iban": "DE2"}, [(40, "DE2")])


@pytest.mark.parametrize("kind", ["idempotent", "non_idempotent"])
def test_an_effect_that_may_have_happened_is_not_patched(kind):
    thread = run_flow(Refunds(kind=kind).flow, {"asked": 40}).patch({"iban": "slow"}).approve()
    for _ in ("unknown", "given up"):
        with pytest.raises(Refused, match="outcome of pay is unknown"):
            thread.patch({"iban": "DE2"})
        if thread.status != "failed":
            thread.reconcile("give_up")


def test_a_patch_cannot_enlarge_what_a_route_sent_past_the_reviewers():
    refunds = Refunds(unreviewed=50)
    thread = run_flow(refunds.flow, {"asked": 40}, script={refunds.flow.nodes["check"]: ValueError})
    with pytest.raises(Refused, match="pay_small could run on `offer` without a review"):
        thread.patch({"offer.usd": 5000})
    thread = run_flow(refunds.flow, {"asked": 500}).patch({"offer.usd": 5})
    assert (thread.current_nodes, refunds.paid) == (["review"], [])


def test_no_policy_approves_a_patched_subject():
    risk = lambda claim: Risk(p_error=0.1, harm_usd=claim.offer.usd, review_usd="2")  # noqa: E731
    refunds = Refunds(risk=risk, auto_approve_low_risk=True)
    assert run_flow(refunds.flow, {"asked": 5}).status == "completed"
    assert run_flow(refunds.flow, {"asked": 500}).patch({"offer.usd": 5}).current_nodes == ["review"]


def two_effects():
    flow = Flow("letters", Claim)
    review = flow.gate("review", subject=Claim.asked)

    @flow.non_idempotent(approval=review)
    def pay(claim, ctx, asked):
        return Patch()

    @flow.pure(writes=[Claim.receipt], reads=[Claim.email], attempts=1)
    def address(claim, ctx):
        raise ValueError

    @flow.non_idempotent(approval=review, reads=[Claim.receipt])
    def send(claim, ctx, asked):
        return Patch()

    flow.chain(START, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, address, send, END)
    return flow


def test_a_thread_does_not_go_back_over_a_payment_for_a_new_approval():
    thread = run_flow(two_effects(), {"asked": 1}).approve()
    with pytest.raises(Refused, match=r"pay would run a second time\. Fork it from step 1"):
        thread.patch({"email": "reaches@send.through.receipt"})
    assert thread.patch({"iban": "unread"}).state.iban == "unread"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"offer": {"text": "Hi", "usd": -1}}, "greater than or equal to 0"),
        ({"offer.usd": "many"}, "valid integer"),
        ({"offer.cents": 1}, "no member `cents`"),
        ({"receipt.id": 1}, "is not set"),
        ({"notes": "one"}, "valid list"),
        ({"asked": 1}, "an input is never written"),
        ({"ofer": 1, "iban": "DE2"}, "no such field"),
    ],
)
def test_a_value_that_does_not_fit_changes_nothing(values, message):
    thread = run_flow(Refunds().flow, {"asked": 40})
    before = thread.events
    with pytest.raises(InvalidInput, match=message):
        thread.patch(values)
    assert thread.events == before


def test_an_ended_thread_and_an_unchanged_value_are_refused():
    thread = run_flow(Refunds().flow, {"asked": 40})
    with pytest.raises(Refused, match="nothing to patch"):
        thread.patch({"iban": "DE1"})
    with pytest.raises(Refused, match="has ended"):
        thread.approve().patch({"iban": "DE2"})


class Lines(State):
    given: Input[list[int]]
    divisor: Replace[int] = Replace(0)
    lines: Replace[list[int]]
    shares: Append[int]
    total: Sum[int]


def shares():
    flow = Flow("shares", Lines)

    @flow.pure(writes=[Lines.lines, Lines.total])
    def load(state, ctx):
        return Lines.lines.set(state.given) | Lines.total.add(1)

    @flow.pure()
    def split(state, ctx):
        return Patch()

    @flow.pure(writes=[Lines.shares, Lines.total], attempts=1)
    def divide(state, ctx):
        return Lines.shares.add(60 // ctx.item(Lines.lines)) | Lines.total.add(1)

    flow.chain(START, load)
    flow.route(load, go=split)(lambda state, ctx: Choice("go", because=f"{1 // state.divisor}"))
    flow.map(split, over=Lines.lines, to=divide, join=END)
    flow.chain(divide, END)
    return flow


def test_a_failed_route_and_one_item_of_a_map_are_patched_without_repeating_a_step():
    thread = run_flow(shares(), {"given": [2, 0, 3]}).patch({"divisor": 1, "total": 10}).retry()
    with pytest.raises(Refused, match="Choose a step of the branch"):
        thread.patch({"lines.1": 5})
    assert thread.patch({"lines.1": 5}, item=1).retry().status == "completed"
    assert (thread.state.shares, thread.state.total, thread.state.lines) == ([30, 12, 20], 13, [2, 0, 3])
