"""An edge to CANCEL."""

import pytest

from tests.harness import run, start, work
from tests.workflow.children.test_database import assert_sound, children_of
from tests.workflow.children.trips import DONE, UNDONE, Tour, tour, trips
from vidima import CANCEL, END, FAIL, START, Choice, Fatal, Flow, FlowError, Patch, Refused
from vidima.testing import run_flow


def test_it_undoes_the_threads_effects_and_leaves_nothing_to_retry_or_cancel():
    trip = trips(rejected=CANCEL)
    thread = run_flow(trip.flow).reject("Too far")
    assert (thread.status, thread.outcome, trip.did) == ("cancelled", "rejected", DONE + UNDONE)
    assert thread.reason.startswith("Cancelled after confirm: ") and thread.reason.endswith("Too far")
    for action in (thread.retry, thread.cancel):
        with pytest.raises(Refused):
            action()


def test_a_child_that_reaches_it_cancels_its_parent_and_so_its_siblings():
    trip = trips(child_gate=True, rejected=CANCEL)
    thread = run_flow(tour(trip.child), {"cities": ["Oslo", "Rome"]})
    thread.children[0].reject("Too far")
    assert [each.status for each in (thread, *thread.children)] == ["cancelled"] * 3
    assert trip.did == ["book Oslo", "book Rome", "unbook Oslo 12", "unbook Rome 12"]
    assert thread.reason.startswith("Cancelled after hotel: ") and thread.reason.endswith("Too far")


def test_a_parent_with_a_fallback_takes_it():
    thread = run_flow(trips(child_gate=True, fallback=True, rejected=CANCEL).flow)
    thread.children[0].reject("Too far")
    assert (thread.status, thread.path[-1]) == ("completed", "do_without")


@pytest.mark.parametrize("order", [("stop", "other"), ("other", "stop")])
def test_it_rules_out_the_retry_of_a_sibling_that_failed_whichever_ends_first(order, db):
    flow = Flow("race", Tour)
    stop, join = (flow.pure(name=name)(lambda state, ctx: Patch()) for name in ("stop", "join"))

    @flow.pure()
    def other(state, ctx):
        raise Fatal("no")

    flow.route(stop, stop=CANCEL, go=join)(lambda state, ctx: Choice("stop", because="Not needed."))
    flow.fork(START, to=[stop, other], join=join)
    flow.chain(other, join, END)
    thread = start(flow, cities=[])
    claims = {name: thread.claim(flow) for name in ("stop", "other")}
    for name in order:
        claims[name].perform().commit()
    work()
    assert (thread.status, thread.reason) == ("cancelled", "Cancelled after stop: Not needed.")
    assert_sound(flow)


def test_it_verifies_replays_and_is_drawn_but_is_not_among_the_failures(person, client_of):
    trip = trips(child_gate=True, rejected=CANCEL)
    thread = run(trip.flow)
    [child] = children_of(thread)
    child.decide("rejected", comment="Too far")
    assert (thread.status, child.status, trip.did[2:]) == ("cancelled", "cancelled", ["unbook Oslo 12", "release"])
    assert_sound(trip.flow, trip.child)
    operator = client_of(person("otto", "operator"))
    assert 'data-node="CANCEL"' in operator.get(f"/threads/{child.id}/").text
    assert not operator.get("/failures/").context["groups"]


def test_no_node_takes_its_name_and_no_edge_leaves_it():
    flow = Flow("bad", Tour)
    with pytest.raises(FlowError, match="already a node called CANCEL"):
        flow.pure(name="CANCEL")(lambda state, ctx: Patch())
    with pytest.raises(FlowError, match="no edge can leave CANCEL"):
        flow.chain(START, CANCEL, FAIL)
