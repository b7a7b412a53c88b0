from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import vidima
from tests import harness
from tests.vidima.testing.flows import RATE, Order, orders, rater
from vidima import Budget, Refused, Risk
from vidima.testing import REAL, InTurn, run_flow

LARGE = {"parts": ["bolt", "gear"]}
SCRIPT = {"price_of": REAL, RATE: InTurn("good", "bad")}


def test_a_flow_runs_through_a_map_a_gate_and_a_wait():
    world = orders()
    thread = run_flow(world.flow, LARGE, script=SCRIPT)
    assert (thread.current_nodes, thread.state.ratings, world.charges) == (["review"], ["good", "bad"], [])
    thread.edit(20).approve().send("signed", "Ada")
    assert (thread.status, thread.state.signatures, world.charges) == ("completed", ["Ada"], [20])
    assert thread.path[-5:] == ["review", "review", "charge", "signed", "notify"]


def test_the_clock_expires_a_request_and_ends_a_wait():
    thread = run_flow(orders().flow, LARGE, script=SCRIPT)
    assert thread.advance(timedelta(days=1)).status == "waiting_for_human_review"
    assert thread.advance(timedelta(days=1)).edges[-1].label == "expired"
    thread = run_flow(orders().flow, LARGE, script=SCRIPT).approve()
    assert thread.advance(timedelta(days=6)).status == "waiting_for_event"
    assert thread.advance(timedelta(days=2)).status == "completed"


def test_a_gate_keeps_its_rules_and_a_refusal_changes_nothing():
    thread = run_flow(orders(quorum=2, independent=True).flow, LARGE, script=SCRIPT, by="ada").approve(by="ben")
    events = thread.events
    for name, why in (("ada", "started this thread"), ("ben", "already approved")):
        with pytest.raises(Refused, match=why):
            thread.approve(by=name)
    assert thread.events == events
    assert thread.approve(by="cy").current_nodes == ["signed"]


def test_an_answer_with_no_open_request_says_where_the_thread_is():
    with pytest.raises(AssertionError, match=r"No request is open\. The thread is completed"):
        run_flow(orders().flow, {"parts": []}).approve()


def test_an_effect_in_doubt_is_reconciled():
    world = orders()
    world.trouble += [OSError(), OSError()]
    thread = run_flow(world.flow, LARGE, script=SCRIPT).approve().reconcile("run_again")
    assert thread.status == "waiting_for_reconciliation"
    assert thread.reconcile("happened", Order.receipt.set("by hand")).state.receipt == "by hand"


def test_operators_retry_raise_budgets_and_cancel():
    script = {"price_of": InTurn(OSError, OSError, OSError, 11), RATE: "good"}
    thread = run_flow(orders(budget=Budget(tokens=1)).flow, {"parts": ["bolt"]}, script=script)
    assert "raised OSError" in thread.reason
    assert "over budget" in thread.retry().reason
    assert thread.raise_budget(Budget(tokens=10_000)).current_nodes == ["review"]
    for budget, why in ((Budget(tokens=5), "must be above"), (Budget(usd="1"), "no such limit")):
        with pytest.raises(Refused, match=why):
            thread.raise_budget(budget)
    assert thread.cancel().status == "cancelled"


@pytest.mark.parametrize(("spot_check", "node"), [(False, "signed"), (True, "review")])
def test_a_spot_check_is_the_tests_choice_and_never_chance(spot_check, node):
    flow = orders(auto_approve_low_risk=True, risk=lambda o: Risk(p_error=0, harm_usd="1", review_usd="1")).flow
    assert run_flow(flow, LARGE, script=SCRIPT, spot_check=spot_check).current_nodes == [node]


def test_the_kit_and_the_database_write_the_same_history(transactional_db):
    flow = orders(model=rater()).flow
    real = harness.run(flow, **LARGE)
    real.decide("approved")
    simulated = run_flow(flow, LARGE, script={"price_of": REAL, RATE: REAL}).approve()
    assert [event.kind for event in simulated.events] == [event.kind for event in real.events()]
    assert (simulated.path, simulated.status, simulated.cost.usd) == (real.path, real.status, real.cost_usd)


def test_a_nodes_start_is_listed_once_for_each_key_and_starts_no_real_thread():
    class Job(vidima.State):
        number: vidima.Input[int]

    class Sweep(vidima.State):
        pass

    job, sweep, ids = vidima.Flow("job", Job), vidima.Flow("sweep", Sweep), []

    @sweep.idempotent()
    async def fan_out(state, ctx):
        with ThreadPoolExecutor(1) as pool:
            ids.extend(pool.map(lambda number: vidima.start(job, {"number": number}, key=f"job {number}"), (1, 2, 1)))
        await vidima.aio.start("by_name", {})
        with pytest.raises(Refused, match="other inputs"):
            vidima.start(job, {"number": 3}, key="job 1")
        with pytest.raises(vidima.InvalidInput):
            vidima.start(job, {"number": "many"})
        return vidima.Patch()

    sweep.chain(vidima.START, fan_out, vidima.END)
    thread = run_flow(sweep)
    assert (thread.status, ids[0] == ids[2] != ids[1]) == ("completed", True)
    assert thread.started == [("job", {"number": 1}), ("job", {"number": 2}), ("by_name", {})]


def test_a_node_that_sends_to_or_cancels_another_thread_reaches_no_database():
    class Notice(vidima.State):
        pass

    flow = vidima.Flow("notice", Notice)

    @flow.idempotent()
    async def tell(state, ctx):
        vidima.send("order", "paid", 40, key="once")
        await vidima.aio.send("order", "paid", 40, key="once")
        with pytest.raises(Refused, match="another value"):
            vidima.send("order", "paid", 41, key="once")
        vidima.send("order", "paid", 40)
        vidima.cancel("reminder", reason="It is paid.")
        await vidima.aio.cancel("dunning", reason="No longer due.")
        return vidima.Patch()

    flow.chain(vidima.START, tell, vidima.END)
    thread = run_flow(flow)
    assert (thread.status, thread.sent) == ("completed", [("order", "paid", 40)] * 2)
    assert thread.cancellations == [("reminder", "It is paid."), ("dunning", "No longer due.")]
