"""Forks, moves and children keep what people's edits and patches require of later requests."""

import random
from contextlib import suppress

import pytest

from review.models import ReviewRequest
from tests import harness
from tests.review.test_edit_rules import (
    Payment,
    one_gate,
    payments,
    rounded_by_its_recheck,
    routed_by_size,
    two_gates,
    with_a_last_look,
)
from tests.workflow.repair.test_stored import fork
from vidima import END, START, Append, Flow, FlowError, Input, Local, Patch, PolicyResult, Refused, Replace, Risk, State
from vidima.testing import run_flow

RULES = ("gate", "role", "quorum", "passkey", "independent", "edited_by", "against_policy")


class Renamed(State):
    asked: Input[int]
    total: Replace[int]


def rules(thread):
    *_, opened = (event for event in thread.events if event.kind == "gate.opened")
    return {name: opened.data["manifest"].get(name) for name in RULES}


def forked(thread, **options):
    return thread.fork(len(thread.steps), **options)


def idle(flow, name):
    return flow.pure(name=name)(lambda state, ctx: Patch())


def in_order(*names, version=1, state=Payment, field="amount", check=None, **options):
    """Gates over one subject, of which the last needs two people above 500. `check` is a step before them."""
    flow, subject = Flow("payments", state, version=version), getattr(state, field)
    propose = flow.pure(writes=[subject], name="propose")(lambda values, ctx: subject.set(values.asked))
    last = {"quorum": lambda values: 1 + (getattr(values, field) > 500), "independent": True} | options
    gates = [flow.gate(name, subject=subject, editable=True, **(last if name == names[-1] else {})) for name in names]
    flow.chain(START, propose, *([idle(flow, check)] if check else []), gates[0])
    for gate, following in zip(gates, [*gates[1:], END], strict=True):
        flow.outcomes(gate, approved=following, rejected=END)
    return flow


def with_total(*names, nodes=None, **options):
    flow = in_order(*names, version=2, state=Renamed, field="total", **options)
    flow.migrate(from_version=1, nodes=nodes or {}, state=lambda old: {"total": old["amount"]})
    return flow


FLOWS = [
    lambda: one_gate(quorum=lambda p: 1 + (p.amount > 500), independent=True, rechecks=True, evidence=[Payment.policy]),
    lambda: routed_by_size(quorum=2, independent=True),
    lambda: two_gates({"quorum": lambda p: 1 + (p.amount > 500)}, {"quorum": 2, "independent": True}),
    lambda: in_order("manager", "finance"),
    with_a_last_look,
    rounded_by_its_recheck,
]


@pytest.mark.parametrize("seed", range(24))
def test_after_any_answers_and_patches_a_fork_asks_for_what_its_source_does(seed):
    chance = random.Random(seed)
    thread, compared = run_flow(FLOWS[seed % len(FLOWS)](), {"asked": chance.choice([400, 600, 5000])}), 0
    while thread.requests and compared < 6:
        copy, compared = forked(thread), compared + 1
        if rules(copy)["gate"] == rules(thread)["gate"]:  # else it went back for an approval
            assert (rules(copy), copy.state.amount) == (rules(thread), thread.state.amount)
        thread, amount = chance.choice([thread, copy]), chance.choice([100, 300, 700, 2000])
        person = chance.choice(["ada", "ben", "cy", "di"])
        with suppress(Refused):
            match chance.choice(["edit", "edit", "patch", "approve"]):
                case "edit":
                    thread.edit(amount, by=person)
                case "patch":
                    thread.patch({"amount": amount})
                case "approve":
                    thread.approve("Fine", by=person)
    assert compared


def test_a_fork_from_a_shared_recheck_returns_to_the_gate_that_was_edited():
    it = payments()
    again = idle(it.flow, "again")
    finance, legal = (it.gate(name, recheck=again, role=name) for name in ("finance", "legal"))
    it.flow.chain(it.check, legal)
    it.flow.outcomes(legal, approved=finance, rejected=END)
    it.flow.outcomes(finance, approved=it.pay_after(finance), rejected=END)
    source = run_flow(it.flow, {"asked": 600}).edit(900).approve().edit(800)
    assert source.path == ["propose", "check", "legal", "again", "legal", "finance", "again", "finance"]
    assert source.fork(4).path == ["again", "legal"]
    assert source.fork(7).fork(1).path == ["again", "finance"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_total("review"),
        lambda: with_total("sign", nodes={"review": "sign"}),
        lambda: with_total("sign", check="screen", nodes={"review": "screen"}),
    ],
    ids=["its subject", "the gate too", "and a step is put before it"],
)
def test_renaming_lifts_no_rule_in_a_move_or_a_fork(make):
    source, flow = run_flow(in_order("review"), {"asked": 600}).edit(400, by="ada"), make()
    before, early = rules(source), forked(source, flow=flow)
    for thread in (early, source.move(flow), forked(source)):
        assert (rules(thread)["quorum"], rules(thread)["edited_by"]) == (2, before["edited_by"])


def test_a_gate_that_is_put_before_the_edited_one_does_not_take_its_quorum_away():
    source = run_flow(in_order("review"), {"asked": 600}).edit(400)
    flow = in_order("screen", "review", version=2)
    flow.migrate(from_version=1, nodes={"review": "screen"})
    for thread in (forked(source, flow=flow), source.move(flow)):
        assert [thread.approve(by=name).requests[0].gate for name in ("ben", "cy")] == ["screen", "review"]
        assert rules(thread)["quorum"] == 2


def test_a_later_gate_asks_for_what_the_unedited_subject_needed_after_it_is_renamed():
    source = run_flow(in_order("manager", "finance"), {"asked": 600}).edit(400)
    assert rules(source.move(with_total("manager", "finance")).approve())["quorum"] == 2


def test_a_value_that_is_set_under_its_new_name_lowers_no_later_quorum():
    source = run_flow(in_order("manager", "finance"), {"asked": 600})
    assert rules(source.fork(2, {"total": 400}, flow=with_total("manager", "finance")).approve())["quorum"] == 2


def test_a_patch_after_a_move_does_not_read_a_rechecked_field_in_its_old_units():
    class Priced(Payment):
        fee: Replace[int]

    def priced(version, scale):
        flow = Flow("payments", Priced, version=version)
        propose = flow.pure(writes=[Priced.amount], name="propose")(lambda p, ctx: Priced.amount.set(p.asked))
        price = flow.pure(writes=[Priced.fee], name="price")(lambda p, ctx: Priced.fee.set(5 * scale))
        options = {"subject": Priced.amount, "editable": True, "recheck": price}
        manager = flow.gate("manager", quorum=lambda p: 1 + (p.fee > 10 * scale), **options)
        finance = flow.gate("finance", subject=Priced.amount)
        pay = flow.non_idempotent(approval=manager & finance, name="pay")(lambda p, ctx, amount: Patch())
        flow.chain(START, propose, price, manager)
        flow.outcomes(manager, approved=finance, rejected=END)
        flow.outcomes(finance, approved=pay, rejected=END)
        flow.chain(pay, END)
        return flow

    in_dollars = priced(2, scale=1)
    in_dollars.migrate(from_version=1, state=lambda old: {"fee": old["fee"] // 100})
    thread = run_flow(priced(1, scale=100), {"asked": 40}).approve().move(in_dollars).patch({"amount": 30})
    assert (rules(thread)["gate"], rules(thread)["quorum"], rules(forked(thread))["quorum"]) == ("manager", 1, 1)


def test_the_gate_that_remains_keeps_its_quorum_when_the_edited_one_is_removed():
    source = run_flow(in_order("manager", "finance"), {"asked": 600}).edit(400)
    flow = in_order("finance", version=2)
    flow.migrate(from_version=1, nodes={"manager": "finance"})
    assert rules(forked(source, flow=flow))["quorum"] == rules(source.move(flow))["quorum"] == 2


def test_a_second_move_reads_the_unedited_subject_in_the_units_of_the_first():
    source = run_flow(in_order("manager", "finance", quorum=lambda p: 1 + (p.amount > 50_000)), {"asked": 40_000})
    source.edit(30_000)
    in_dollars, same = (in_order("manager", "finance", version=version) for version in (2, 3))
    in_dollars.migrate(from_version=1, state=lambda old: {"amount": old["amount"] // 100})
    assert rules(source.move(in_dollars).move(same).approve())["quorum"] == 1


@pytest.mark.parametrize(("is_allowed", "quorum"), [(True, 1), (False, 2)])
def test_a_forks_later_gate_judges_the_unedited_subject_with_what_was_written_since(is_allowed, quorum):
    it = payments()
    result = PolicyResult(allowed=is_allowed, reason="By now", version="1")
    judge = it.flow.pure(writes=[Payment.policy], name="judge")(lambda p, ctx: Payment.policy.set(result))
    manager = it.gate("manager")
    finance = it.gate("finance", quorum=lambda p: 1 + (p.amount > 500 and not p.policy.allowed))
    it.flow.chain(it.check, manager)
    it.flow.outcomes(manager, approved=judge, rejected=END)
    it.flow.chain(judge, finance)
    it.flow.outcomes(finance, approved=END, rejected=END)
    source = run_flow(it.flow, {"asked": 5000 if is_allowed else 600}).edit(400)
    assert rules(forked(source).approve())["quorum"] == rules(source.approve())["quorum"] == quorum


def in_a_branch(*, recheck_leads_back=False):
    it = payments()
    redraft = it.flow.pure(writes=[Payment.amount], name="redraft", max_visits=2)(lambda p, ctx: Payment.amount.set(10))
    intake, finance = it.gate("intake"), it.gate("finance", quorum=lambda p: 1 + (p.amount > 500))
    manager = it.gate("manager", recheck=it.check if recheck_leads_back else None)
    begin, log = idle(it.flow, "begin"), idle(it.flow, "log")
    it.flow.chain(it.check, intake)
    it.flow.outcomes(intake, approved=begin, rejected=END)
    it.flow.fork(begin, to=[manager, log], join=finance)
    it.flow.chain(log, finance)
    it.flow.outcomes(manager, approved=finance, rejected=finance, changes=redraft)
    it.flow.chain(redraft, manager)
    it.flow.outcomes(finance, approved=it.pay_after(finance), rejected=END)
    return it.flow


def test_a_new_draft_in_a_parallel_branch_lifts_its_edit_in_a_fork_too():
    source = run_flow(in_a_branch(), {"asked": 600}).approve().edit(400).request_changes("Less").approve()
    assert rules(forked(source)) == rules(source)
    assert rules(source)["quorum"] == 1


def test_a_recheck_that_leads_out_of_its_branch_is_refused():
    with pytest.raises(FlowError, match="Give it a recheck of its own"):
        run_flow(in_a_branch(recheck_leads_back=True), {"asked": 600})


def test_a_move_that_voids_an_approval_still_bars_the_editor():
    options = {"quorum": 1, "auto_approve_low_risk": True, "risk": lambda _: Risk(p_error=0.5, harm_usd=600)}
    source = run_flow(in_order("intake", "review", **options), {"asked": 600}).approve().edit(9000, by="ada")
    with pytest.raises(Refused, match="edited this subject"):
        source.move(with_total("intake", "review", **options)).approve(by="ada")


def test_a_fork_keeps_a_refusal_that_was_edited_out_of_the_subject():
    it = payments()
    review = it.flow.gate("review", subject=Payment.policy, editable=True)
    it.flow.chain(it.check, review)
    it.flow.outcomes(review, approved=END, rejected=END)
    source = run_flow(it.flow, {"asked": 5000}).edit(PolicyResult(allowed=True, reason="Fine", version="1"))
    assert rules(forked(source))["against_policy"]


def test_changed_evidence_does_not_lower_the_quorum_of_a_fork():
    flow = one_gate(evidence=[Payment.policy], quorum=lambda p: 1 if p.policy.allowed else 2)
    source, allowed = run_flow(flow, {"asked": 5000}), {"policy.allowed": True}
    assert rules(source.fork(3, allowed))["quorum"] == rules(forked(source.patch(allowed)))["quorum"] == 2


class Lines(State):
    asked: Input[list[int]]
    lines: Replace[list[int]]
    draft: Local[int]
    kept: Append[int]


def test_whoever_only_rejected_items_may_approve_in_a_fork():
    flow = Flow("lines", Lines)
    propose = flow.pure(writes=[Lines.lines], name="propose")(lambda state, ctx: Lines.lines.set(state.asked))
    review = flow.gate("review", subject=Lines.lines, per_item=True, quorum=2, independent=True)
    flow.chain(START, propose, review)
    flow.outcomes(review, approved=END, rejected=END)
    source = run_flow(flow, {"asked": [1, 2]}).approve("Not ordered", reject_items=[0], by="ada")
    assert forked(source).approve(by="ada").approve(by="ben").status == "completed"


@pytest.mark.parametrize("is_forked", [False, True])
@pytest.mark.parametrize("person", ["ada", "admin"])
def test_a_child_bars_whoever_changed_an_item_of_a_map(person, is_forked):
    child = Flow("signing", Renamed)
    sign = child.gate("sign", subject=Renamed.asked, independent=True)
    child.chain(START, sign)
    child.outcomes(sign, approved=END, rejected=END)
    flow = Flow("lines", Lines)
    draft = flow.pure(writes=[Lines.draft], name="draft")(lambda state, ctx: Lines.draft.set(ctx.item(Lines.asked)))
    review = flow.gate("review", subject=Lines.draft, editable=True)
    keep = flow.pure(writes=[Lines.kept], name="keep")(lambda state, ctx: Lines.kept.add(state.draft))
    call = flow.call("call", child, inputs=lambda state: {"asked": sum(state.kept)})
    flow.chain(START, begin := idle(flow, "begin"))
    flow.map(begin, over=Lines.asked, to=draft, join=call)
    flow.chain(draft, review)
    flow.outcomes(review, approved=keep, rejected=call)
    flow.chain(keep, call, END)

    thread = run_flow(flow, {"asked": [5]})
    (thread.edit(9000, by="ada") if person == "ada" else thread.patch({"draft": 9000}, at="review")).approve(by="ben")
    (called,) = (forked(thread) if is_forked else thread).children
    with pytest.raises(Refused, match="someone else must approve"):
        called.approve(by=person)


def test_the_queue_leaves_out_a_forks_request_for_whoever_started_its_source(db):
    source = harness.run(one_gate(independent=True), asked=5)
    assert source.started_by in ReviewRequest.objects.get(thread_id=fork(source, 3).id).barred
