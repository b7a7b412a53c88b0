"""`undo=`, in the test kit."""

import pytest

from tests.workflow.children.trips import DONE, UNDONE, Trip, trips
from vidima import END, FAIL, START, Append, Fatal, Flow, Input, Local, NotPerformed, Patch, State
from vidima.testing import run_flow
from workflow import analysis, drawing
from workflow.errors import FlowError


@pytest.mark.parametrize(("end", "status"), [(lambda t: t.cancel(), "cancelled"), (lambda t: t.reject("No"), "failed")])
def test_children_are_undone_first_and_then_its_own_effects_in_reverse(end, status):
    trip = trips()
    thread = end(run_flow(trip.flow))
    assert (thread.status, trip.did, thread.state.undone) == (status, DONE + UNDONE, ["pay", "hold"])
    assert (thread.path[-3:], thread.children[0].status) == (["confirm", "refund", "release"], "cancelled")


def test_nothing_is_undone_while_a_retry_is_possible_and_nothing_is_undone_twice():
    trip = trips()
    trip.faults["mail"] = [NotPerformed("down")] * 3
    thread = run_flow(trip.flow)
    assert (thread.status, trip.did) == ("failed", DONE[:3])
    assert (thread.retry().reject("No").cancel().status, trip.did) == ("cancelled", DONE + UNDONE)


@pytest.mark.parametrize(
    ("answer", "undone"),
    [("happened", UNDONE), ("run_again", ["unbook Oslo 12", "release"]), ("give_up", ["unbook Oslo 12", "release"])],
)
def test_an_unknown_outcome_is_settled_first_and_undone_only_if_it_happened(answer, undone):
    trip = trips()
    trip.faults["pay"] = [TimeoutError()]
    thread = run_flow(trip.flow).cancel()
    assert (thread.status, trip.did) == ("waiting_for_reconciliation", DONE[:2])
    assert (thread.reconcile(answer).status, trip.did[2:]) == ("cancelled", undone)


@pytest.mark.parametrize("error", [NotPerformed("closed"), Fatal("unknown account")])
@pytest.mark.parametrize(
    ("answer", "rest"), [("run_again", UNDONE[1:]), ("happened", UNDONE[2:]), ("give_up", UNDONE[2:])]
)
def test_an_undo_that_fails_waits_for_a_person_and_so_do_those_after_it(error, answer, rest):
    trip = trips()
    trip.faults["refund"] = [error]
    thread = run_flow(trip.flow).cancel()
    assert (thread.status, trip.did) == ("waiting_for_reconciliation", DONE + UNDONE[:1])
    assert thread.reason.startswith("refund may not have undone pay, and waits for an admin.")
    assert (thread.reconcile(answer).status, trip.did[5:]) == ("cancelled", rest)


def test_a_parent_waits_for_the_person_that_its_childs_undo_waits_for():
    trip = trips()
    trip.faults["unbook"] = [NotPerformed("closed")]
    thread = run_flow(trip.flow).cancel()
    assert (thread.status, trip.did) == ("waiting_for_event", DONE)
    thread.children[0].reconcile("run_again")
    assert (thread.status, trip.did) == ("cancelled", DONE + UNDONE)


class Seats(State):
    names: Input[list[str]]
    seat: Local[str]
    freed: Append[str]


def test_in_a_map_each_undo_has_its_own_key_and_the_item_and_state_of_its_effect():
    flow, keys, seen = Flow("seats", Seats, facts=[Seats.freed]), {}, []

    @flow.idempotent(writes=[Seats.freed])
    def free(state, ctx):
        seen.append((ctx.item(Seats.names), state.seat, keys[ctx.original_key], ctx.key in keys))
        keys[ctx.key] = "undo"
        return Seats.freed.add(state.seat)

    @flow.idempotent(writes=[Seats.seat], undo=free)
    def take(state, ctx):
        keys[ctx.key] = name = ctx.item(Seats.names)
        return Seats.seat.set(name.upper())

    @flow.pure(writes=[Seats.seat])
    def forget(state, ctx):
        return Seats.seat.set("forgotten")

    @flow.pure()
    def give_up(state, ctx):
        return Patch()

    flow.map(START, over=Seats.names, to=take, join=give_up)
    flow.chain(take, forget, give_up, FAIL)
    thread = run_flow(flow, {"names": ["a", "b"]})
    assert seen == [("b", "B", "b", False), ("a", "A", "a", False)]
    assert (thread.status, thread.state.freed, thread.facts) == ("failed", ["B", "A"], {"freed": ["B", "A"]})


def test_an_undo_must_be_an_effect_that_is_wired_nowhere():
    def build(kind, *, wired):
        flow = Flow("bad", Trip)
        back = getattr(flow, kind)(name="back")(lambda state, ctx: Patch())
        forth = flow.idempotent(name="forth", undo=back)(lambda state, ctx: Patch())
        flow.chain(START, forth, *[back] * wired, END)
        return flow.graph

    with pytest.raises(FlowError, match="must be an idempotent or non-idempotent node"):
        build("pure", wired=False)
    with pytest.raises(FlowError, match="cannot be wired"):
        build("idempotent", wired=True)


def test_check_and_the_pictures_show_calls_and_undos():
    graph = trips().flow.graph
    assert analysis.unguarded(graph) == ["pay"]
    assert "hold > hotel > pay" in "\n".join(analysis.report(graph))
    assert analysis.mermaid(graph).count('|"undo"|') == 2
    assert all(word in drawing.draw(graph) for word in ("refund", "calls a flow"))
