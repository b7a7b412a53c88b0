"""Children and undo on a database: delivery, budgets, pages, replay, verification, bundles and erasure."""

from zipfile import ZipFile

import pytest
from django.urls import reverse

from audit import retention
from audit.bundles import export_bundle
from audit.evals.cases import case_from
from audit.evals.trials import SpendingCap, try_case
from audit.events import Signer
from audit.index.update import catch_up
from audit.integrity.database import verify_database, verify_now
from audit.replay import replay, transcript_of
from audit.verifier.bundle import verify_bundle
from review.models import UnknownOutcome
from tests.harness import ADA, Handle, in_parallel, pass_time, run, start, work
from tests.workflow.children.trips import DONE, UNDONE, Trip, searching, tour, trips
from vidima import END, START, Budget, Flow, NotPerformed, Patch, tool
from workflow import actions, serializers
from workflow.errors import Refused, Unverified
from workflow.machine import lifecycle
from workflow.machine.enums import Kind
from workflow.models import Blob, Day, Thread, ThreadMessage
from workflow.moves import check_deploy
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.signing.keys import keyring
from workflow.store import relay
from workflow.store.transaction import change
from workflow.teams import Scope, scoped
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db(transaction=True)


def children_of(thread):
    return [Handle(child.id) for child in Thread.objects.filter(parent_id=thread.id).order_by("created_at")]


def cancel(thread):
    actions.cancel_thread(thread.id, by=ADA, reason="Called off")
    work()


def retry(thread):
    actions.retry_thread(thread.id, by=ADA, reason="Fixed")
    work()


def assert_sound(*flows):
    assert not verify_now(ADA).fault
    by_name = {flow.name: flow for flow in flows}
    for thread in Thread.objects.all():
        assert replay(transcript_of(thread.id), by_name[thread.flow]).difference is None, thread.flow
    assert not ThreadMessage.objects.exists()


def test_a_cancelled_thread_says_that_its_undos_lack_their_code():
    trip = trips(child_gate=True)
    thread = run(trip.flow)
    children_of(thread)[0].decide()
    forget_added_flows()
    cancel(thread)
    assert [child.cause for child in children_of(thread)] == ["no_definition"]
    add_flow(trip.flow)
    work()
    assert (thread.status, trip.did) == ("cancelled", DONE + UNDONE)


def test_a_parent_whose_child_went_to_another_team_is_not_reported_as_damaged(tmp_path):
    thread = run(trips().flow)
    with scoped(Scope(("a",), (thread.flow,))), pytest.raises(Refused, match="belongs to another team"):
        export_bundle(thread.id, tmp_path / "bundle.zip", Signer.command())


def test_each_way_of_ending_verifies_and_replays():
    trip = trips(child_gate=True)

    undone = run(trip.flow)
    children_of(undone)[0].decide()
    trip.faults |= {"refund": [NotPerformed("closed")]}
    cancel(undone)
    undone.settle("run_again")
    assert (undone.status, trip.did) == ("cancelled", DONE + UNDONE)

    trip.faults["check"] = [NotPerformed("no rooms")] * 2
    retried = run(trip.flow)
    retry(retried)
    retry(children_of(retried)[0])
    children_of(retried)[0].decide("rejected", comment="Too dear")
    assert (retried.status, retried.cause) == ("failed", "fail")

    trip.faults["check"] = [NotPerformed("no rooms")]
    mapped = tour(trip.child)
    failed = run(mapped, cities=["a", "b", "c"])
    children_of(failed)[1].decide()
    assert failed.status == "failed"
    assert_sound(trip.flow, trip.child, mapped)
    cancel(failed)
    assert {each.status for each in (failed, *children_of(failed))} == {"cancelled"}
    assert_sound(trip.flow, trip.child, mapped)


def test_replay_runs_inputs_and_into_again():
    trip = trips(fallback=True)
    trip.faults["check"] = [NotPerformed("no rooms")]
    run(trip.flow)
    assert_sound(trip.flow, trip.child)

    def outer(city, suffix):
        flow = Flow("outer", Trip)
        options = {"inputs": lambda s: {"city": city}, "into": lambda c: Trip.room.set(c.room + suffix)}
        flow.chain(START, flow.call("hotel", trip.child, writes=[Trip.room], **options), END)
        return flow

    recorded = transcript_of(run(outer("Oslo", "")).id)
    assert replay(recorded, outer("Rome", "")).difference.how == [
        'its child\'s input.city was "Oslo", and is now "Rome"'
    ]
    assert replay(recorded, outer("Oslo", "!")).difference.how == ['room was "Oslo 12", and is now "Oslo 12!"']


def test_a_message_outlives_its_sender_and_is_delivered_once(monkeypatch):
    trip = trips(child_gate=True)
    thread = run(trip.flow)
    (child,) = children_of(thread)
    with monkeypatch.context() as dead:
        dead.setattr(relay, "_deliver", lambda *_: 0)
        actions.cancel_thread(thread.id, by=ADA, reason="Called off")
        child.decide()  # it completes before it hears of the cancellation
    assert (child.status, ThreadMessage.objects.count()) == ("completed", 2)
    in_parallel(relay.deliver_all, relay.deliver_all)
    work()
    assert (thread.status, trip.did) == ("cancelled", ["hold", "book Oslo", "unbook Oslo 12", "release"])
    assert len(child.events(Kind.THREAD_CANCELLED)) == 1
    assert_sound(trip.flow, trip.child)


@pytest.mark.sqlite
def test_a_completed_child_needs_its_code_to_be_undone_and_an_admin_after_a_restore():
    trip = trips()
    thread = run(trip.flow)
    forget_added_flows()
    assert "stay version 1 is needed to undo 1 completed child thread:" in [each.heading for each in check_deploy()]
    add_flow(trip.flow)
    change(thread.id, lambda state: lifecycle.mark_restored(state, by=ADA))
    cancel(thread)
    assert (children_of(thread)[0].status, trip.did) == ("waiting_for_reconciliation", DONE)


def test_a_worker_that_was_replaced_starts_no_second_child():
    trip = trips()
    flow = tour(trip.child)
    thread = start(flow, cities=["Oslo"])
    thread.claim(flow).perform().commit()  # counts the items
    slow = thread.claim(flow).perform()
    pass_time(hours=1)
    work()
    slow.commit()
    work()
    assert (len(children_of(thread)), trip.did) == (1, ["book Oslo"])
    assert_sound(flow, trip.child)


def test_children_that_run_at_once_never_pass_their_parents_budget():
    calls = []

    @tool(version="1")
    def find(city: str) -> str:
        calls.append(city)
        return city

    child = searching(find)
    flow = tour(child, budget=Budget(tool_calls=2))
    thread = start(flow, cities=list("abcde"))
    drive_thread(thread.id)
    assert in_parallel(*(lambda each=each: drive_thread(each.id) for each in children_of(thread))) == [None] * 5
    work()
    assert (len(calls), thread.status, thread.cause) == (2, "failed", "budget")
    actions.raise_budget(thread.id, Budget(tool_calls=5), by=ADA, authenticated="password", reason="More")
    work()
    shown = serializers.details(thread.row)
    assert (shown["state"]["rooms"], shown["cost"]["tool_calls"], shown["total_cost"]["tool_calls"]) == (
        list("abcde"),
        0,
        5,
    )
    assert {serializers.summary(Handle(each).row)["parent"] for each in shown["children"]} == {str(thread.id)}
    assert_sound(flow, child)


@pytest.mark.parametrize(("parents", "own", "made"), [("1", None, 3), ("1", "0.7", 2), (None, "1", 3)])
def test_children_of_several_threads_never_pass_the_daily_budget_of_their_flow_or_its_caller(
    parents, own, made, midday
):
    calls = []

    @tool(version="1", price="0.30")
    def find(city: str) -> str:
        calls.append(city)
        return city

    flow = tour(searching(find, daily_usd=own), daily_usd=parents)
    threads = [start(flow, cities=list("ab")) for _ in range(3)]
    for thread in threads:
        drive_thread(thread.id)
    children = [child for thread in threads for child in children_of(thread)]
    assert in_parallel(*(lambda each=each: drive_thread(each.id) for each in children)) == [None] * 6
    work()
    assert (len(calls), sum("budget for today" in child.reason for child in children)) == (made, 6 - made)
    days = Day.objects.values_list("flow", "spent_nanos", "reserved_nanos")
    assert sorted(days) == [(name, made * 3 * 10**8, 0) for name in ("search", "tour")]


@pytest.mark.sqlite
def test_the_pages_follow_the_link_and_say_what_cancelling_undoes(person, client_of):
    trip, client = trips(child_gate=True), client_of(person("otto", "operator", "auditor", "admin"))
    thread = run(trip.flow)
    (child,) = children_of(thread)
    assert f"/threads/{child.id}/" in client.get(f"/threads/{thread.id}/").text
    assert f"/threads/{thread.id}/" in client.get(f"/threads/{child.id}/").text

    def plan(of):
        found = client.get(f"/threads/{of.id}/cancel/").context["plan"]
        return [[(effect.flow, effect.node, effect.undo) for effect, _ in each] for each in (found.undone, found.kept)]

    assert plan(child) == [[("", "book", "unbook"), ("trip", "hold", "release")], [("", "check", None)]]
    child.decide()
    assert plan(thread) == [
        [("stay", "book", "unbook"), ("", "pay", "refund"), ("", "hold", "release")],
        [("stay", "check", None), ("", "mail", None)],
    ]
    trip.faults["refund"] = [NotPerformed("closed")]
    client.post(f"/threads/{thread.id}/cancel/", {"reason": "Called off"})
    work()
    held = UnknownOutcome.objects.get()
    assert "is an undo" in client.get(reverse("vidima_reconcile:effect", args=[held.id])).text
    thread.settle("run_again")
    for each in (thread, child):
        moves = [f"/audit/threads/{each.id}/branches/{move.seq}/" for move in each.moves if move.label == "undo"]
        steps = [f"/threads/{each.id}/steps/{step.number}/" for step in each.steps()]
        pages = [f"/threads/{each.id}/", f"/audit/threads/{each.id}/", f"/flows/{each.flow}/", *moves, *steps]
        assert {client.get(page).status_code for page in pages} == {200}
    assert "undoes pay, which ran as step 3" in client.get(f"/audit/threads/{thread.id}/").text
    assert "The thread that called it has given it up." in client.get(f"/threads/{child.id}/").text


@pytest.mark.sqlite
def test_a_bundle_holds_the_children_and_does_not_verify_without_them(tmp_path):
    thread = run(trips().flow)
    cancel(thread)
    (child,) = children_of(thread)
    whole, part = tmp_path / "whole.zip", tmp_path / "part.zip"
    export_bundle(thread.id, whole, Signer.command())
    export_bundle(child.id, part, Signer.command())
    assert verify_bundle(part, keyring().trusted).history.ledger.started.data["parent"]["thread"] == str(thread.id)
    events = f"children/{child.id}/events.jsonl"
    for damage, why in (
        (lambda body: None, "is missing"),
        (lambda body: body.replace(b"unbook", b"rebook"), "was changed"),
    ):
        with ZipFile(whole) as old, ZipFile(part, "w") as new:
            for name in old.namelist():
                if (body := damage(old.read(name)) if name == events else old.read(name)) is not None:
                    new.writestr(name, body)
        with pytest.raises(Unverified, match=why):
            verify_bundle(part, keyring().trusted)


@pytest.mark.sqlite
def test_verification_finds_an_effect_that_is_undone_twice():
    thread = run(trips().flow)
    cancel(thread)
    undo = next(event for event in thread.events(Kind.MOVED) if "undoes" in event.data)
    change(thread.id, lambda state: state.changeset.append(Kind.MOVED, ADA, undo.data))
    with pytest.raises(Unverified, match="already undone"):
        verify_database()


def holds(text):
    return any(text.encode() in bytes(body) for body in Blob.objects.values_list("body", flat=True))


def test_a_parent_and_its_children_are_erased_together():
    thread = run(trips().flow, city="Tromsø")
    (child,) = children_of(thread)
    with pytest.raises(Refused, match=f"Erase {thread.id}"):
        retention.erase_thread(child.id, Signer.command(), reason="Asked")
    thread.decide()
    retention.place_hold(child.id, Signer.command(), reason="A dispute")
    with pytest.raises(Refused, match="legal hold"):
        retention.erase_thread(thread.id, Signer.command(), reason="Asked")
    retention.release_hold(child.id, Signer.command(), reason="Settled")
    assert holds("Tromsø")
    retention.erase_thread(thread.id, Signer.command(), reason="Asked")
    assert child.erased_at
    assert not holds("Tromsø")
    verify_database()


@pytest.mark.sqlite
@pytest.mark.parametrize("child_days", [None, 1, 60])
def test_a_child_follows_its_own_retention_period_or_else_its_parents_but_never_while_it_may_be_undone(
    child_days, tmp_path
):
    def after(days):
        pass_time(days=days)
        assert [refusal for _, refusal in retention.enforce(Signer.command()) if refusal] == []
        return [Thread.objects.filter(id=each.id, erased_at=None).exists() for each in (thread, child)]

    thread = run(trips().flow)
    (child,) = children_of(thread)
    retention.set_periods("trip", Signer.command(), content_days=30)
    if child_days:
        retention.set_periods("stay", Signer.command(), content_days=child_days, metadata_days=child_days)
    assert after(2) == [True, True]
    thread.decide()
    assert after(2) == [True, child_days != 1]
    assert after(30) == [False, child_days == 60]
    verify_database()
    export_bundle(thread.id, tmp_path / "bundle.zip", Signer.command())


@pytest.mark.sqlite
def test_an_eval_uses_the_recorded_result_of_a_call():
    trip = trips()
    case = case_from(
        transcript_of(run(trip.flow).id), trip.flow.graph, name="oslo", usual_budget=None, correction=False
    )
    trial = try_case(trip.flow, case, SpendingCap(0), live=False, prompts={})
    assert (trial.status, trial.values["room"], trip.did) == ("waiting_for_human_review", "Oslo 12", DONE)


def calling(child, name):
    flow = Flow(name, Trip)
    flow.chain(START, flow.call("call", child, inputs=lambda state: {"city": state.city}), END)
    return flow


@pytest.mark.sqlite
def test_a_retry_that_fails_again_at_once_is_reported_to_the_parent():
    trip = trips()
    trip.faults["check"] = [NotPerformed("no rooms")]
    middle = calling(trip.child, "middle")
    thread = run(top := calling(middle, "top"))
    cancel(children_of(children_of(thread)[0])[0])
    retry(thread)
    assert (thread.status, thread.cause) == ("failed", "fail")
    assert_sound(top, middle, trip.child)


@pytest.mark.sqlite
def test_a_failed_parent_whose_other_child_takes_a_fallback_still_verifies():
    trip, flow = trips(child_gate=True), Flow("both", Trip)
    hotel = flow.call("hotel", trip.child, inputs=lambda state: {"city": state.city})
    sorry, join = (flow.pure(name=name)(lambda state, ctx: Patch()) for name in ("sorry", "join"))
    broken = flow.pure(name="broken", attempts=1)(lambda state, ctx: 1 / 0)
    flow.fork(START, to=[hotel, broken], join=join)
    flow.chain(broken, join, END)
    flow.chain(hotel, join)
    flow.fallback(hotel, error=sorry)
    flow.chain(sorry, join)
    thread = run(flow)
    catch_up()
    children_of(thread)[0].decide("rejected", comment="Too dear")
    catch_up()
    assert (thread.status, verify_now(ADA).fault) == ("failed", "")


@pytest.mark.sqlite
def test_a_parent_that_cannot_read_its_completed_child_takes_no_fallback():
    def deploy(version):
        forget_added_flows()
        child = Flow("child", Trip, version=version)
        gate = child.gate("gate", subject=Trip.city)
        child.chain(START, gate)
        child.outcomes(gate, approved=END, rejected=END)
        flow = Flow("top", Trip)
        flow.chain(START, call := flow.call("call", child, inputs=lambda state: {}), END)
        flow.fallback(call, error=END)
        add_flow(flow)
        return flow

    thread = run(deploy(1))
    actions.pause_flow("top", by=ADA, reason="A deploy")
    children_of(thread)[0].decide()
    deploy(2)
    problems = [each.heading for each in check_deploy() if each.is_problem]
    assert problems == ["child version 1 is needed to read 1 completed child thread:"]
    actions.resume_flow("top", by=ADA, reason="Deployed")
    work()
    assert thread.status == "failed"
    deploy(1)
    retry(thread)
    assert (thread.status, thread.moves[-1].label) == ("completed", "next")
