"""An edge to CANCEL."""

import pytest

from audit.evals.cases import case_from
from audit.evals.trials import SpendingCap, try_case
from audit.replay import transcript_of
from tests.harness import run, start, work
from tests.workflow.children.test_database import assert_sound, children_of
from tests.workflow.children.trips import DONE, UNDONE, Tour, tour, trips
from vidima import CANCEL, END, FAIL, START, Choice, Fatal, Flow, FlowError, NotPerformed, Patch, Refused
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


def test_it_reaches_the_threads_above_that_had_failed_with_a_sibling():
    trip, top = trips(child_gate=True, rejected=CANCEL), Flow("top", Tour)
    top.chain(START, top.call("tour", tour(trip.child), inputs=lambda state: {"cities": state.cities}), END)
    trip.faults["check"] = [NotPerformed("no rooms")]
    thread = run_flow(top, {"cities": ["Oslo", "Rome"]})
    [parent] = thread.children
    assert [each.status for each in (thread, parent, parent.children[0])] == ["failed"] * 3
    parent.children[1].reject("Too far")
    assert {each.status for each in (thread, parent, *parent.children)} == {"cancelled"}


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
    assert sum(hour.cancelled for hour in operator.get("/").context["today"].hours) == 2


def test_an_eval_can_expect_it_but_not_of_the_parent(db):
    def case(thread, flow):
        return case_from(transcript_of(thread.id), flow.graph, name="oslo", usual_budget=None, correction=False)

    trip = trips(child_gate=True, rejected=CANCEL)
    thread = run(trip.flow)
    [child] = children_of(thread)
    child.decide("rejected", comment="Too far")
    saved = case(child, trip.child)
    trial = try_case(trip.child, saved, SpendingCap(0), live=False, prompts={})
    assert (saved.expect.status, trial.status, trial.path) == ("cancelled", "cancelled", saved.expect.path)
    with pytest.raises(Refused, match="Save that thread"):
        case(thread, trip.flow)


@pytest.mark.parametrize("target", [FAIL, CANCEL])
def test_a_childs_cancel_page_lists_the_effects_of_a_parent_whose_fallback_ends_it(target, person, client_of):
    trip = trips(child_gate=True)
    trip.flow.fallback(trip.hotel, error=target)
    [child] = children_of(run(trip.flow))
    plan = client_of(person("otto", "operator")).get(f"/threads/{child.id}/cancel/").context["plan"]
    assert ([effect.undo for effect, _ in plan.undone], plan.goes_on) == (["unbook", "release"], None)


def test_no_node_takes_its_name_and_no_edge_leaves_it():
    flow = Flow("bad", Tour)
    with pytest.raises(FlowError, match="already a node called CANCEL"):
        flow.pure(name="CANCEL")(lambda state, ctx: Patch())
    with pytest.raises(FlowError, match="no edge can leave CANCEL"):
        flow.chain(START, CANCEL, FAIL)
