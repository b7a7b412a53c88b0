from itertools import count

import pytest

from tests.vidima.testing.flows import RATE, Order, orders
from tests.workflow.recovery import matrix
from vidima import END, START, Flow, Patch, tool
from vidima.testing import REAL, InTurn, RecoveryError, Scenario, check_recovery


def one_node(kind, body, **options):
    flow = Flow("planted", Order)
    flow.chain(START, getattr(flow, kind)(writes=[Order.quote], **options)(body), END)
    return flow


def outcomes(recovery, node):
    return {
        str(crash.spot).removesuffix(f" of {node}"): crash.outcome
        for crash in recovery.crashes
        if crash.spot.node == node
    }


def test_a_sound_flow_survives_every_crash_with_the_outcome_of_each_class():
    world = orders()
    scenario = Scenario(
        {"parts": ["bolt", "gear"]},
        script={"price_of": REAL, RATE: InTurn("good", "bad")},
        play=lambda thread: thread.edit(20).approve().send("signed", "Ada"),
        count=world.count,
        effects={"charges": 1, "notices": 1},
    )
    recovery = check_recovery(world.flow, scenario)
    assert len(world.charges) == len(recovery.crashes) + 1
    assert outcomes(recovery, "charge") == {
        "before committing a claim": "resumed",
        "after committing a claim": "waits for reconciliation",
        "before the code": "waits for reconciliation",
        "after the code": "waits for reconciliation",
        "before committing a result": "waits for reconciliation",
        "after committing a result": "retried safely",  # the next node, which the same commit claimed
    }
    assert (
        outcomes(recovery, "rate")["after a call"] == outcomes(recovery, "notify")["after the code"] == "retried safely"
    )


def test_a_node_declared_idempotent_that_is_not_is_named():
    sent = []

    def mail(o, ctx):
        sent.append(ctx.key)
        return Patch()

    scenario = Scenario({"parts": []}, count=lambda: {"mails": len(sent)}, effects={"mails": 1})
    with pytest.raises(RecoveryError, match="mail, declared idempotent, is not safe to repeat") as failure:
        check_recovery(one_node("idempotent", mail), scenario)
    assert "the count of `mails` is 2, and should be 1" in str(failure.value)
    failed = [str(crash.spot) for crash in failure.value.recovery.crashes if crash.faults]
    assert failed == ["after the code of mail", "before committing a result of mail"]
    assert check_recovery(one_node("non_idempotent", mail), scenario).outcomes["waits for reconciliation"] == 4


def test_a_node_declared_pure_that_gives_different_answers_is_named():
    numbers = count()

    def draw(o, ctx):
        return Order.quote.set(next(numbers))

    with pytest.raises(RecoveryError, match=r"draw, declared pure, wrote quote=\d+; undisturbed, it wrote quote=0"):
        check_recovery(one_node("pure", draw), Scenario({"parts": []}))
    assert check_recovery(one_node("pure", draw), Scenario({"parts": []}, ignore=[Order.quote])).crashes


def test_an_effect_hidden_in_a_tool_of_a_recorded_node_is_found():
    paid = []

    @tool(version="1")
    def pay() -> None:
        paid.append(1)

    def buy(o, ctx):
        ctx.call(pay)
        return Patch()

    scenario = Scenario({"parts": []}, script={pay: REAL}, count=lambda: {"paid": len(paid)}, effects={"paid": 1})
    with pytest.raises(RecoveryError, match="after a call of buy"):
        check_recovery(one_node("recorded", buy), scenario)
    assert check_recovery(one_node("non_idempotent", buy), scenario).outcomes["waits for reconciliation"]


def test_a_probe_that_claims_an_effect_that_never_happened_is_found():
    paid = []

    def pay(o, ctx):
        paid.append(1)
        return Patch()

    scenario = Scenario({"parts": []}, count=lambda: {"paid": len(paid)}, effects={"paid": 1})
    with pytest.raises(RecoveryError, match="the count of `paid` is 0"):
        check_recovery(one_node("non_idempotent", pay, probe=lambda o, ctx: Patch()), scenario)


def test_a_scenario_must_count_its_effects_and_count_them_rightly():
    world = orders()
    with pytest.raises(ValueError, match="runs the effect notify"):
        check_recovery(world.flow, Scenario({"parts": []}))
    with pytest.raises(RecoveryError, match="With no crash at all, the count of `notices` is 1, and should be 2"):
        check_recovery(world.flow, Scenario({"parts": []}, count=world.count, effects={"notices": 2}))


MOMENTS = {
    "before committing a claim": matrix.BEFORE_CLAIM,
    "after committing a claim": matrix.AFTER_CLAIM,
    "before the code": matrix.AFTER_CLAIM,
    "after a call": matrix.AFTER_CALL,
    "before committing a result": matrix.BEFORE_RESULT,
    "before committing an opened request": matrix.BEFORE_RESULT,
    "after committing a result": matrix.AFTER_RESULT,
    "after committing an opened request": matrix.AFTER_RESULT,
}


@pytest.mark.parametrize("kind", dict.fromkeys(kind for kind, _ in matrix.MATRIX))
def test_the_helper_agrees_with_the_crash_matrix_of_real_processes(kind):
    calls = []

    @tool(version="1")
    def outside(thread: str) -> None:
        calls.append(thread)

    def act(o, ctx):
        if kind != "pure":
            ctx.call(outside, ctx.thread_id)
        return Patch()

    if kind == "gate":
        flow = Flow("planted", Order)
        flow.chain(START, gate := flow.gate("act", subject=Order.parts))
        flow.outcomes(gate, approved=END, rejected=END)
    elif kind == "probed":
        flow = one_node("non_idempotent", act, probe=lambda o, ctx: Patch() if ctx.thread_id in calls else None)
    else:
        flow = one_node(kind, act)
    is_silent = kind in ("pure", "gate")
    scenario = Scenario(
        {"parts": []}, script={outside: REAL}, count=lambda: {"acts": len(set(calls))}, effects={"acts": 1 - is_silent}
    )

    moments, seen = MOMENTS | ({"after the code": matrix.AFTER_CALL} if is_silent else {}), set()
    for crash in check_recovery(flow, scenario).crashes:
        if moment := moments.get(str(crash.spot).removesuffix(" of act")):
            steps, made = crash.thread.steps, calls.count(crash.thread.id)
            found = (crash.thread.status, tuple(step.status for step in steps), made)
            if crash.outcome == "waits for reconciliation":
                # The helper has since answered as an admin, and any further call was made on that answer.
                found = (matrix.RECONCILIATION, ("unknown",), made - len(steps[1:]))
            assert found == matrix.MATRIX[kind, moment], crash.spot
            assert (crash.outcome == "retried safely") == ("crashed" in found[1])
            seen.add(moment)
    assert seen == set(matrix.MOMENTS)
