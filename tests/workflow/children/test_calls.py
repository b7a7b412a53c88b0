"""`flow.call`, in the test kit."""

from collections import Counter
from datetime import timedelta

import pytest

from tests.workflow.children.trips import DONE, UNDONE, Stay, Trip, searching, tour, trips
from vidima import END, FAIL, START, Budget, Fatal, Flow, Input, NotPerformed, Patch, State, tool
from vidima.testing import Scenario, check_recovery, run_flow
from workflow.errors import FlowError, Refused
from workflow.machine.children import MAX_DEPTH


def test_a_child_runs_once_and_its_result_goes_into_the_parent():
    trip = trips(child_gate=True)
    thread = run_flow(trip.flow, by="otto")
    (child,) = thread.children
    assert (thread.status, thread.reason) == ("waiting_for_event", "Waiting at hotel for the thread that it called.")
    with pytest.raises(Refused, match="started this thread"):
        child.approve(by="otto")
    child.approve()
    assert (thread.approve().status, thread.state.room, trip.did) == ("completed", "Oslo 12", DONE)
    assert [(step.attempt, step.status) for step in thread.steps if step.node == "hotel"] == [(1, "completed")]


def test_a_map_merges_its_children_in_the_order_of_its_items():
    trip, cities = trips(child_gate=True), [f"city {number}" for number in range(20)]
    thread = run_flow(tour(trip.child), {"cities": cities})
    for child in reversed(thread.children):
        child.approve()
    assert thread.state.rooms == [f"{city} 12" for city in cities]
    assert sorted(trip.did) == sorted(f"book {city}" for city in cities)


@pytest.mark.parametrize("retried", ["parent", "child"])
def test_a_failed_child_fails_its_parent_and_a_retry_of_either_continues_both(retried):
    trip = trips()
    trip.faults["check"] = [NotPerformed("no rooms"), NotPerformed("still none")]
    thread = run_flow(trip.flow)
    (child,) = thread.children
    assert thread.reason == "hotel called stay, which failed: check raised NotPerformed: no rooms"
    for status in ("failed", "waiting_for_human_review"):
        assert (thread if retried == "parent" else child).retry() and thread.status == status
    assert (len(thread.children), trip.did) == (1, DONE)


def test_the_other_children_go_on_while_their_parent_can_be_retried():
    trip = trips(child_gate=True)
    trip.faults["check"] = [NotPerformed("no rooms")]
    thread = run_flow(tour(trip.child), {"cities": ["Oslo", "Rome"]})
    oslo, rome = thread.children
    assert (rome.approve().status, thread.status) == ("completed", "failed")
    thread.retry()
    oslo.approve()
    assert (thread.state.rooms, trip.did) == (["Oslo 12", "Rome 12"], ["book Oslo", "book Rome"])


def test_a_fallback_is_taken_once_the_failed_child_is_cancelled_and_undone():
    trip = trips(fallback=True)
    trip.faults["check"] = [NotPerformed("no rooms")]
    thread = run_flow(trip.flow)
    assert (thread.status, thread.children[0].status) == ("completed", "cancelled")
    assert thread.state.note == "hotel called stay, which failed: check raised NotPerformed: no rooms"
    assert trip.did == ["hold", "book Oslo", "unbook Oslo 12"]


@pytest.mark.parametrize("end", [lambda child: child.cancel(), lambda child: child.reject("Too dear")])
def test_a_child_that_cannot_go_on_fails_its_parent_for_good(end):
    trip = trips(child_gate=True)
    thread = run_flow(trip.flow)
    end(thread.children[0])
    assert (thread.status, trip.did) == ("failed", ["hold", "book Oslo", "unbook Oslo 12", "release"])
    with pytest.raises(Refused):
        thread.retry()


def test_cancelling_a_map_stops_live_children_and_undoes_completed_ones():
    trip, cities = trips(child_gate=True), [str(number) for number in range(20)]
    thread = run_flow(tour(trip.child), {"cities": cities})
    for index in (3, 1, 2):
        thread.children[index].approve()
    assert thread.cancel().status == "cancelled"
    assert {child.status for child in thread.children} == {"cancelled"}
    undone = trip.did[20:]
    assert sorted(undone) == sorted(f"unbook {city} 12" for city in cities)
    assert undone[-3:] == ["unbook 2 12", "unbook 1 12", "unbook 3 12"]


def test_a_grandchild_is_undone_through_a_parent_that_has_no_effect_of_its_own():
    trip, top = trips(), Flow("top", Trip)
    inner = top.call("inner", tour(trip.child), inputs=lambda state: {"cities": ["Oslo"]})
    confirm = top.gate("confirm", subject=Trip.city)
    top.chain(START, inner, confirm)
    top.outcomes(confirm, approved=END, rejected=FAIL)
    thread = run_flow(top)
    thread.children[0].approve()
    assert (thread.reject("No").status, trip.did) == ("failed", ["book Oslo", "unbook Oslo 12"])


@tool(version="1")
def find(city: str) -> str:
    return f"{city} 1"


def test_children_spend_their_parents_budget_and_one_with_nothing_to_undo_stays_completed():
    flow = tour(searching(find), budget=Budget(tool_calls=2))
    thread = run_flow(flow, {"cities": ["a", "b", "c"]}, script={find: "found"})
    assert [child.status for child in thread.children] == ["completed", "completed", "failed"]
    assert "no tool call left" in thread.reason
    assert thread.raise_budget(Budget(tool_calls=3)).state.rooms == ["found"] * 3
    assert thread.cancel().status == "cancelled"
    assert {child.status for child in thread.children} == {"completed"}


def test_a_flow_that_calls_itself_stops_at_the_depth_limit():
    flow = Flow("again", Trip)
    flow.chain(START, flow.call("again", flow), END)
    thread, depth = run_flow(flow), 0
    assert thread.status == "failed"
    while thread.children:
        (thread,), depth = thread.children, depth + 1
    assert (depth, thread.reason) == (MAX_DEPTH, "again would nest calls more than 8 deep")


def test_a_fault_in_into_is_retried_without_a_second_child():
    trip, flow, faults = trips(), Flow("outer", Trip), [Fatal("bad")]

    def into(child):
        if faults:
            raise faults.pop()
        return Trip.room.set(child.room)

    flow.chain(
        START, flow.call("hotel", trip.child, inputs=lambda s: {"city": "Rome"}, into=into, writes=[Trip.room]), END
    )
    thread = run_flow(flow)
    assert thread.status == "failed"
    assert (thread.retry().state.room, trip.did) == ("Rome 12", ["book Rome"])


@pytest.mark.parametrize(("inputs", "why"), [({"town": "Rome"}, "do not fit stay"), (["Rome"], "not a dict")])
def test_inputs_that_do_not_fit_start_no_child(inputs, why):
    flow = Flow("outer", Trip)
    flow.chain(START, flow.call("hotel", trips().child, inputs=lambda state: inputs), END)
    thread = run_flow(flow)
    assert (thread.status, thread.children) == ("failed", [])
    assert why in thread.reason


def test_a_call_is_checked_when_it_is_declared():
    flow = Flow("outer", Trip)
    with pytest.raises(FlowError, match="must call a Flow"):
        flow.call("hotel", "stay")
    with pytest.raises(FlowError, match=r"must take \(child\) or \(child, ctx\)"):
        flow.call("hotel", trips().child, into=lambda: Patch())


def test_a_script_answers_for_a_whole_call_or_for_a_node_of_the_child():
    trip = trips()
    whole = run_flow(trip.flow, script={trip.hotel: Trip.room.set("any")})
    assert (whole.state.room, whole.children) == ("any", [])
    assert run_flow(trip.flow, script={trip.book: Stay.room.set("scripted")}).state.room == "scripted"


def test_time_passes_for_children_too():
    class Nap(State):
        hours: Input[int] = 2

    child, flow = Flow("nap", Nap), Flow("outer", Trip)
    review = child.gate("review", subject=Nap.hours, expires_after=timedelta(hours=2))
    child.chain(START, review)
    child.outcomes(review, approved=END, rejected=END, expired=END)
    flow.chain(START, flow.call("nap", child), END)
    thread = run_flow(flow)
    assert [thread.advance(timedelta(hours=1)).status for _ in range(2)] == ["waiting_for_event", "completed"]


def test_every_effect_and_undo_of_both_threads_happens_once_wherever_a_process_crashes():
    trip = trips()
    effects = dict.fromkeys(["book Oslo", "pay", "unbook Oslo 12", "refund"], 1)  # the others are idempotent

    def count():
        return Counter(each for each in trip.did if each in effects)

    recovery = check_recovery(trip.flow, Scenario(play=lambda thread: thread.cancel(), count=count, effects=effects))
    assert {crash.spot.node for crash in recovery.crashes} >= {"hotel", "book", "unbook", "refund", "release"}
    assert trip.did[: len(DONE + UNDONE)] == DONE + UNDONE
