"""Forks of threads that call other flows and undo their effects."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from tests import harness
from tests.servers import wait_until
from tests.workflow.children.trips import DONE, UNDONE, Stay, Trip, trips
from tests.workflow.repair.test_stored import ADMIN, assert_sound, fork
from vidima import END, START, Flow, Patch, Refused
from vidima.testing import run_flow
from workflow.actions import cancel_thread
from workflow.models import Thread
from workflow.repairs import fork_thread
from workflow.store.sql import query

HOLD, HOTEL, PAY, MAIL, CONFIRM = range(1, 6)
HELD = "waiting_for_reconciliation"


def test_an_undo_waits_for_an_admin_while_a_fork_builds_on_its_effect():
    trip = trips()
    source = run_flow(trip.flow)
    heir = source.fork(CONFIRM).fork(1).approve()
    child = source.cancel().children[0]
    assert (child.status, trip.did) == (HELD, DONE)
    child.reconcile("give_up")
    assert (source.status, trip.did, heir.status) == (HELD, DONE, "completed")
    assert "an effect that thread" in source.steps[-1].reason
    assert (source.reconcile("run_again").reconcile("give_up").status, trip.did) == ("cancelled", [*DONE, "refund"])


def test_a_cancelled_fork_holds_no_undo_and_is_not_forked_after_one():
    trip = trips()
    source = run_flow(trip.flow)
    heir = source.fork(CONFIRM).cancel()
    assert (source.cancel().status, trip.did) == ("cancelled", DONE + UNDONE)
    with pytest.raises(Refused, match=f"thread {source.id} has since set out to undo"):
        heir.fork(1)


def paying(did):
    flow = Flow("paying", Trip)
    refund = flow.non_idempotent(name="refund")(lambda state, ctx: did.append("refund") or Patch())
    pay = flow.non_idempotent(name="pay", undo=refund)(lambda state, ctx: did.append("pay") or Patch())
    confirm = flow.gate("confirm", subject=Trip.city)
    flow.chain(START, pay, confirm)
    flow.outcomes(confirm, approved=END, rejected=END)
    return flow


@pytest.mark.parametrize("cancelled", [0, 1])
@pytest.mark.parametrize(
    ("answer", "status", "done"), [("happened", HELD, ["pay"]), ("run_again", "cancelled", ["pay", "pay", "refund"])]
)
def test_an_undo_waits_if_two_relatives_count_one_payment_as_theirs(cancelled, answer, status, done):
    did = []
    threads = [source := run_flow(paying(did)), source.fork(1).reconcile(answer)]
    assert (threads[cancelled].cancel().status, did) == (status, done)


def hotel_only(child):
    flow = Flow("trip", Trip)
    hotel = flow.call("hotel", child, inputs=lambda state: {"city": state.city})
    confirm = flow.gate("confirm", subject=Trip.city)
    flow.chain(START, hotel, confirm)
    flow.outcomes(confirm, approved=END, rejected=END)
    return flow


def test_a_fork_starts_before_a_child_that_was_undone():
    trip = trips()
    source = run_flow(hotel_only(trip.child)).cancel()
    again = source.fork(2)
    assert (again.path, [child.status for child in again.children]) == (["hotel"], [HELD])


def test_a_payment_that_a_new_version_has_put_in_a_child_is_not_repeated():
    did, child, newer = [], Flow("payment", Stay), Flow("paying", Trip, version=2)
    child.chain(START, child.non_idempotent(name="pay")(lambda state, ctx: did.append("pay") or Patch()), END)
    newer.chain(START, newer.call("settle", child, inputs=lambda state: {"city": state.city}), END)
    newer.migrate(from_version=1, nodes={"pay": "settle", "confirm": END})
    again = run_flow(paying(did)).fork(1, flow=newer)
    assert (again.children[0].status, did) == (HELD, ["pay"])


def test_held_undos_verify_and_replay(transactional_db, tmp_path):
    trip = trips()
    source = harness.run(trip.flow)
    heir = fork(source, CONFIRM)
    cancel_thread(source.id, by=harness.ADA, reason="Forked")
    harness.work()
    child = harness.Handle(Thread.objects.get(parent_id=source.id).id)
    assert (child.status, trip.did) == (HELD, DONE)
    child.settle("give_up")
    harness.work()
    assert (source.status, trip.did) == (HELD, DONE)
    cancel_thread(heir.id, by=harness.ADA, reason="Called off")
    source.settle("run_again")
    harness.work()
    assert (source.status, trip.did) == ("cancelled", [*DONE, "refund", "release"])
    assert_sound(trip.flow, tmp_path, source, heir)


@pytest.mark.postgres
def test_a_fork_of_a_fork_sees_an_undo_that_the_first_source_is_just_committing(transactional_db):
    source = harness.run(paying([]))
    heir = fork(source, 2)
    cancel_thread(heir.id, by=harness.ADA, reason="Called off")

    def fork_again():
        with closing(connection):
            return fork_thread(heir.id, 1, {}, **ADMIN)

    is_blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    with ThreadPoolExecutor(1) as threads:
        with transaction.atomic():
            cancel_thread(source.id, by=harness.ADA, reason="Called off")
            forking = threads.submit(fork_again)
            wait_until(lambda: forking.done() or query(is_blocked), "the fork to wait")
        with pytest.raises(Refused, match="has since set out to undo"):
            forking.result()


@pytest.mark.sqlite
def test_the_cancel_page_says_which_undos_will_wait(db, person, client_of):
    trip, client = trips(), client_of(person("otto", "operator"))
    source = harness.run(trip.flow)

    def held():
        page = client.get(f"/threads/{source.id}/cancel/")
        undos = [effect.undo for effect, _ in page.context["plan"].undone if effect.is_held]
        assert page.text.count("will wait for an admin") == len(undos)
        return undos

    assert held() == []
    Thread.objects.filter(id=source.id).update(restored=True)
    assert held() == ["refund", "release"]
    Thread.objects.update(restored=False)
    fork(source, PAY)
    assert held() == ["unbook", "release"]

    cancel_thread(source.id, by=harness.ADA, reason="Forked")
    harness.work()
    child = harness.Handle(Thread.objects.get(parent_id=source.id).id)
    assert child.status == HELD and "an effect that thread" in child.steps()[-1].reason
    child.settle("give_up")
    assert (source.status, trip.did) == (HELD, [*DONE, "refund"])


def test_a_childs_undo_runs_if_no_fork_builds_on_it(db):
    trip = trips()
    source = harness.run(trip.flow)
    cancel_thread(fork(source, CONFIRM).id, by=harness.ADA, reason="Called off")
    cancel_thread(source.id, by=harness.ADA, reason="Called off")
    harness.work()
    assert (source.status, trip.did) == ("cancelled", DONE + UNDONE)
