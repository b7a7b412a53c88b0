"""An edit never weakens the rules of its own request."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from audit.integrity.database import verify_database
from audit.replay import replay, transcript_of
from review.models import ReviewRequest
from tests.harness import ADA, BEN, CY, pass_time, run, work
from tests.workflow.repair.test_stored import fork
from vidima import END, START, Choice, Flow, Input, Patch, PolicyResult, Refused, Replace, State
from vidima.testing import run_flow

pytestmark = pytest.mark.django_db


class Payment(State):
    asked: Input[int]
    amount: Replace[int]
    policy: Replace[PolicyResult]


def two_above_500(payment):
    return 2 if payment.amount > 500 else 1


def payments():
    flow = Flow("payments", Payment)

    @flow.pure(writes=[Payment.amount], max_visits=3)
    def propose(p, ctx):
        return Payment.amount.set(p.asked if ctx.visit == 1 else 10)

    @flow.pure(writes=[Payment.policy])
    def check(p, ctx):
        return Payment.policy.set(PolicyResult(allowed=p.amount <= 1000, reason="The limit is 1,000.", version="1"))

    def gate(name, **options):
        return flow.gate(name, subject=Payment.amount, **{"editable": True} | options)

    def pay_after(approval):
        pay = flow.non_idempotent(approval=approval)(pay_out)
        flow.chain(pay, END)
        return pay

    def pay_out(p, ctx, amount):
        return Patch()

    flow.chain(START, propose, check)
    return SimpleNamespace(flow=flow, propose=propose, check=check, gate=gate, pay_after=pay_after)


def one_gate(*, rechecks=False, **options):
    it = payments()
    review = it.gate("review", recheck=it.check if rechecks else None, **options)
    it.flow.chain(it.check, review)
    it.flow.outcomes(review, approved=it.pay_after(review), rejected=END, changes=it.propose)
    return it.flow


def two_gates(first, second):
    it = payments()
    manager, finance = it.gate("manager", **first), it.gate("finance", **second)
    it.flow.chain(it.check, manager)
    it.flow.outcomes(manager, approved=finance, rejected=END)
    it.flow.outcomes(finance, approved=it.pay_after(manager & finance), rejected=END)
    return it.flow


def routed_by_size(**senior_options):
    it = payments()
    senior, junior = it.gate("senior", recheck=it.check, **senior_options), it.gate("junior", recheck=it.check)
    last_look = it.gate("last_look")
    it.flow.route(it.check, large=senior, small=junior)(
        lambda p, ctx: Choice("large" if p.amount > 500 else "small", because="by its size")
    )
    pay = it.pay_after(senior | junior)
    it.flow.outcomes(senior, approved=pay, rejected=END)
    it.flow.outcomes(junior, approved=last_look, rejected=END)
    it.flow.outcomes(last_look, approved=pay, rejected=END)
    return it.flow


def terms(thread, *names):
    verify_database()
    (request,) = thread.requests()
    return tuple(request.data["manifest"][name] for name in names)


@pytest.mark.parametrize(("asked", "edits"), [(600, [400]), (600, [400, 300]), (400, [600, 400])])
def test_the_quorum_never_goes_down(asked, edits):
    thread = run(one_gate(quorum=two_above_500), asked=asked)
    for amount in edits:
        thread.decide("edited", edit=amount)
    thread.decide(by=ADA)
    assert terms(thread, "quorum") == (2,)
    thread.decide(by=BEN)
    assert thread.status == "completed"


def test_a_new_draft_has_its_own_quorum():
    thread = run(one_gate(quorum=two_above_500), asked=600)
    thread.decide("edited", edit=400)
    thread.decide("changes", comment="Less")
    assert terms(thread, "quorum", "edited_by") == (1, [])


def test_an_edit_does_not_lower_the_quorum_of_a_partner_that_is_still_to_come():
    thread = run(two_gates({}, {"quorum": two_above_500}), asked=600)
    thread.decide("edited", edit=400)
    assert terms(thread, "gate", "quorum") == ("manager", 1)
    thread.decide(by=ADA)
    assert terms(thread, "gate", "quorum") == ("finance", 2)


def test_an_edit_inside_a_fork_is_remembered_after_the_join():
    it = payments()
    manager, finance = it.gate("manager"), it.gate("finance", quorum=two_above_500)

    @it.flow.pure()
    def log(p, ctx):
        return Patch()

    it.flow.fork(it.check, to=[manager, log], join=finance)
    it.flow.chain(log, finance)
    it.flow.outcomes(manager, approved=finance, rejected=finance)
    it.flow.outcomes(finance, approved=END, rejected=END)
    thread = run(it.flow, asked=600)
    thread.decide("edited", edit=400)
    thread.decide()
    assert terms(thread, "gate", "quorum") == ("finance", 2)


def test_an_edit_does_not_lower_the_quorum_of_a_partner_whose_approval_it_lapses():
    thread = run(two_gates({"quorum": two_above_500}, {"quorum": 3, "independent": True}), asked=600)
    thread.decide(by=ADA)
    thread.decide(by=BEN)
    thread.decide("edited", edit=400, by=CY)
    assert terms(thread, "gate", "quorum") == ("manager", 2)


def test_a_gate_that_the_recheck_leads_to_keeps_the_rules_of_the_edited_request():
    thread = run(routed_by_size(quorum=2, independent=True), asked=600)
    thread.decide("edited", edit=400, by=ADA)
    thread.decide("edited", edit=300, by=BEN)
    assert terms(thread, "gate", "quorum", "independent") == ("junior", 2, True)
    assert ADA.id in ReviewRequest.objects.waiting().get().barred
    with pytest.raises(Refused, match="edited this subject"):
        thread.answer("approved", by=ADA)


def test_a_gate_that_the_recheck_leads_to_keeps_the_passkey():
    thread = run(routed_by_size(passkey=True), asked=600)
    thread.decide("edited", edit=400)
    assert terms(thread, "gate", "passkey") == ("junior", True)
    with pytest.raises(Refused, match="takes a passkey"):
        thread.answer("approved")


def test_in_the_kit_a_later_gate_has_its_own_rules_once_the_kept_ones_are_met():
    thread = run_flow(routed_by_size(quorum=2, passkey=True), {"asked": 600}).edit(400)
    assert thread.approve(by="ada").current_nodes == ["junior"]
    assert thread.approve(by="ben").current_nodes == ["last_look"]
    assert thread.approve(by="cy").status == "completed"


def test_an_edit_does_not_put_off_the_deadline_and_a_retry_starts_a_new_one():
    thread = run_flow(one_gate(expires_after=timedelta(days=2)), {"asked": 5})
    thread.advance(timedelta(days=1)).edit(6)
    assert thread.advance(timedelta(days=1)).status == "failed"
    assert thread.retry().advance(timedelta(days=1)).approve().status == "completed"


def test_the_kept_deadline_is_in_the_manifest():
    thread = run(one_gate(expires_after=timedelta(days=2)), asked=5)
    deadline = terms(thread, "expires_at")
    pass_time(days=1)
    thread.answer("edited", edit=6)
    work()
    assert terms(thread, "expires_at") == deadline


@pytest.mark.parametrize("rechecks", [False, True])
def test_only_the_recheck_lifts_a_policys_refusal(rechecks):
    thread = run(one_gate(evidence=[Payment.policy], rechecks=rechecks), asked=5000)
    thread.decide("edited", edit=50)
    assert terms(thread, "against_policy") == (not rechecks,)


def test_a_policys_refusal_follows_the_subject_to_a_gate_that_does_not_show_it():
    it = payments()

    @it.flow.pure()
    def weigh(p, ctx):
        return Patch()

    senior, junior = it.gate("senior", evidence=[Payment.policy], recheck=weigh), it.gate("junior")
    it.flow.chain(it.check, weigh)
    it.flow.route(weigh, large=senior, small=junior)(
        lambda p, ctx: Choice("large" if p.amount > 500 else "small", because="by its size")
    )
    for gate in (senior, junior):
        it.flow.outcomes(gate, approved=END, rejected=END)
    thread = run(it.flow, asked=5000)
    thread.decide("edited", edit=50)
    assert terms(thread, "gate", "against_policy") == ("junior", True)


def test_editing_the_policys_result_does_not_lift_its_refusal():
    it = payments()
    review = it.flow.gate("review", subject=Payment.policy, editable=True)
    it.flow.chain(it.check, review)
    it.flow.outcomes(review, approved=END, rejected=END)
    thread = run_flow(it.flow, {"asked": 5000}).edit(PolicyResult(allowed=True, reason="Fine", version="1"))
    with pytest.raises(Refused, match="against policy"):
        thread.approve()


def with_a_last_look():
    it = payments()
    review, last_look = it.gate("review", quorum=2), it.gate("last_look")
    it.flow.chain(it.check, review)
    it.flow.outcomes(review, approved=last_look, rejected=END)
    it.flow.outcomes(last_look, approved=it.pay_after(last_look), rejected=END)
    return it.flow


def rounded_by_its_recheck():
    it = payments()
    tidy = it.flow.pure(writes=[Payment.amount], name="tidy")(lambda p, ctx: Payment.amount.set(round(p.amount, -1)))
    review = it.gate("review", recheck=tidy, quorum=two_above_500, independent=True)
    it.flow.chain(it.check, tidy, review)
    it.flow.outcomes(review, approved=it.pay_after(review), rejected=END)
    return it.flow


@pytest.mark.parametrize(
    ("make", "answers"),
    [
        (lambda: one_gate(quorum=two_above_500, independent=True), [(400, ADA), (300, BEN)]),
        (lambda: one_gate(quorum=two_above_500), [(400, ADA), ("changes", BEN)]),
        (rounded_by_its_recheck, [(404, ADA)]),
        (lambda: routed_by_size(quorum=2, independent=True, passkey=True), [(400, ADA)]),
        (with_a_last_look, [(400, ADA), ("approved", BEN), ("approved", CY)]),
    ],
    ids=["two edits", "a new draft", "a recheck that writes", "another gate", "a later gate"],
)
def test_a_fork_and_its_own_fork_ask_for_what_their_source_does(make, answers):
    thread = run(flow := make(), asked=600)
    for answer, person in answers:
        if isinstance(answer, int):
            thread.decide("edited", edit=answer, by=person)
        else:
            thread.decide(answer, comment="Seen", by=person)

    def rules(thread):
        (request,) = thread.requests()
        names = ("gate", "quorum", "passkey", "independent", "edited_by")
        return {name: request.data["manifest"].get(name) for name in names}

    first = fork(thread, len(thread.steps()))
    second = fork(first, len(first.steps()))
    assert rules(thread) == rules(first) == rules(second)
    verify_database()
    assert replay(transcript_of(second.id), flow).difference is None


def test_a_fork_keeps_the_quorum_of_a_gate_that_its_source_has_not_come_to():
    source = run_flow(two_gates({}, {"quorum": two_above_500}), {"asked": 600}).edit(400)
    (request,) = source.fork(4).approve().requests
    assert (request.gate, request.quorum) == ("finance", 2)


@pytest.mark.parametrize(("step", "quorum"), [(1, 1), (2, 1), (3, 2)])
def test_a_value_that_is_set_in_a_fork_does_not_lower_the_quorum_of_the_request_that_it_starts_at(step, quorum):
    source = run_flow(one_gate(quorum=two_above_500), {"asked": 600})
    (request,) = source.fork(step, {"asked" if step == 1 else "amount": 400}).requests
    assert request.quorum == quorum
