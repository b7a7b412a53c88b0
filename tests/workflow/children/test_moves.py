"""A thread that has called a flow, or has something to undo, is moved to a newer version."""

import pytest

from tests.workflow.children.trips import Stay, Trip, tour, trips
from vidima import END, START, Flow, Patch
from vidima.testing import run_flow
from workflow.errors import Refused


def version(number, trip, *, hold="hold", hotel="hotel", undo=True, **migration):
    flow = Flow("trip", Trip, version=number)
    options = {}
    if undo:

        @flow.idempotent()
        def release(state, ctx):
            trip.did.append(f"release in {number}")
            return Patch()

        options["undo"] = release
    first = flow.idempotent(name=hold, **options)(lambda state, ctx: Patch())
    call = flow.call(hotel, trip.child, inputs=lambda state: {"city": state.city})
    confirm = flow.gate("confirm", subject=Trip.city)
    flow.chain(START, first, call, confirm)
    flow.outcomes(confirm, approved=END, rejected=END)
    if number > 1:
        flow.migrate(from_version=1, **migration)
    return flow


def test_a_renamed_call_keeps_its_child_and_a_renamed_effect_is_still_undone():
    trip = trips(child_gate=True)
    thread = run_flow(version(1, trip))
    thread.move(version(2, trip, hold="reserve", hotel="lodge", nodes={"hold": "reserve", "hotel": "lodge"}))
    thread.children[0].approve()
    assert (thread.cancel().status, len(thread.children)) == ("cancelled", 1)
    assert trip.did == ["book Oslo", "unbook Oslo 12", "release in 2"]


@pytest.mark.parametrize(
    ("child_gate", "change", "why"),
    [
        (True, {"nodes": {"hotel": "confirm"}}, "cannot leave that node"),
        (False, {"nodes": {"confirm": "hotel"}}, "could run hotel again"),
        (False, {"undo": False}, "could no longer undo"),
        (False, {"state": lambda old: {"room": "other"}}, "would read `room` as it was before the move"),
    ],
)
def test_a_move_is_refused_if_it_would_lose_or_repeat_a_child_or_spoil_an_undo(child_gate, change, why):
    trip = trips(child_gate=child_gate)
    with pytest.raises(Refused, match=why):
        run_flow(version(1, trip)).move(version(2, trip, **change))


def test_into_gets_the_state_of_the_version_that_the_child_was_moved_to():
    trip, newer = trips(child_gate=True), Flow("stay", Stay, version=2)
    unbook = newer.non_idempotent(name="unbook", reads=[Stay.city])(lambda state, ctx: Patch())
    review = newer.gate("review", subject=Stay.room)
    newer.chain(START, newer.non_idempotent(name="book", undo=unbook)(lambda state, ctx: Patch()), review)
    newer.outcomes(review, approved=END, rejected=END)
    newer.migrate(from_version=1, state=lambda old: {"room": old["room"].upper()})
    thread = run_flow(trip.flow)
    thread.children[0].move(newer).approve()
    assert thread.state.room == "OSLO 12"


def test_a_waiting_call_cannot_become_the_call_of_another_flow():
    trip = trips(child_gate=True)
    thread = run_flow(version(1, trip))
    trip.child = tour(trip.child)
    with pytest.raises(Refused):
        thread.move(version(2, trip))
