"""Priorities and queues, with messages handed to the scheduler in the order in which they were sent."""

from collections import deque

import pytest

import vidima
from tests.harness import ADA, Handle, settle_effect
from vidima import END, START, Flow, Input, Patch, State
from workflow import actions, broker, health, serializers
from workflow import scheduler as scheduling
from workflow.errors import FlowError, Refused
from workflow.machine.enums import PROGRAM, Kind, Priority
from workflow.models import Branch
from workflow.scheduler import MAX_AHEAD, Scheduler
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db(transaction=True)


class Job(State):
    name: Input[str]


class Desk:
    """One worker with one slot."""

    def __init__(self):
        self.messages, self.ran, self.scheduler = deque(), [], Scheduler()

    def flow(self, name, *, gated=False, fails=False, **options):
        flow = Flow(name, Job)

        @flow.non_idempotent(**options)
        def act(job, ctx):
            self.ran.append(job.name)
            if fails and self.ran.count(job.name) == 1:
                raise ValueError("no answer")
            return Patch()

        if gated:
            gate = flow.gate("review", subject=Job.name)
            flow.chain(START, gate)
            flow.outcomes(gate, approved=act, rejected=END)
        else:
            flow.chain(START, act)
        flow.chain(act, END)
        return flow

    def start(self, flow, *names, priority="normal"):
        return [Handle(vidima.start(flow, {"name": name}, priority=priority)) for name in names]

    def work(self, drive=drive_thread):
        while self.messages:
            thread_id, _, priority = self.messages.popleft()
            self.scheduler.run(thread_id, Priority(priority), drive)


@pytest.fixture
def desk(monkeypatch):
    desk = Desk()
    monkeypatch.setattr(broker, "wake", lambda *message: desk.messages.append(message))
    monkeypatch.setattr("workflow.worker.scheduler", desk.scheduler)
    monkeypatch.setattr(scheduling, "FRESH_SECONDS", 0)
    monkeypatch.setattr(scheduling, "READING_SHARE", float("inf"))
    return desk


def test_higher_priority_goes_first_and_equal_priority_in_order(desk):
    flow = desk.flow("order.plain")
    for priority in ("low", "normal", "high"):
        desk.start(flow, f"{priority} 1", f"{priority} 2", priority=priority)
    desk.work()
    assert desk.ran == ["high 1", "high 2", "normal 1", "normal 2", "low 1", "low 2"]


def test_low_priority_runs_while_higher_work_keeps_coming(desk):
    flow = desk.flow("order.plain")
    desk.start(flow, "low", priority="low")
    desk.start(flow, *["high"] * (MAX_AHEAD + 3), priority="high")
    desk.work()
    assert desk.ran == ["high"] * MAX_AHEAD + ["low"] + ["high"] * 3


def test_an_approval_and_a_reconciliation_go_ahead_of_high_priority(desk):
    (approved,) = desk.start(desk.flow("order.gated", gated=True), "approved", priority="low")
    (settled,) = desk.start(desk.flow("order.failing", fails=True), "settled", priority="low")
    desk.work()
    desk.start(desk.flow("order.plain"), "high", priority="high")
    assert desk.scheduler.take_urgent() is None

    approved.answer("approved")
    held = settled.events(Kind.EFFECT_UNKNOWN)[0].seq
    settle_effect(settled.id, held, by=ADA, authenticated="password", answer="run_again", reason="Not in the ledger")
    desk.work()
    assert desk.ran == ["settled", "approved", "settled", "high"]


def test_a_full_worker_is_offered_a_decided_thread_once(desk):
    (thread,) = desk.start(desk.flow("order.gated", gated=True), "a")
    desk.work()
    thread.answer("approved")
    assert [desk.scheduler.take_urgent(), desk.scheduler.take_urgent()] == [thread.id, None]


@pytest.mark.parametrize(("started", "afterwards"), [("low", Priority.NORMAL), ("high", Priority.HIGH)])
def test_urgency_lasts_until_the_effect_has_run(desk, started, afterwards):
    flow, seen = Flow("order.steps", Job), []

    def node(name):
        def body(job, ctx):
            seen.append(Branch.objects.get().priority)
            return Patch()

        body.__name__ = name
        return body

    gate = flow.gate("review", subject=Job.name)
    prepare, pay, note = flow.pure()(node("prepare")), flow.idempotent()(node("pay")), flow.pure()(node("note"))
    flow.chain(START, gate)
    flow.outcomes(gate, approved=prepare, rejected=END)
    flow.chain(prepare, pay, note, END)
    (thread,) = desk.start(flow, "a", priority=started)
    desk.work()
    thread.answer("approved")
    desk.work()
    assert seen == [Priority.URGENT, Priority.URGENT, afterwards]


def test_a_damaged_or_paused_thread_of_high_priority_delays_no_other(desk):
    def drive(thread_id, priority):
        tried.append(thread_id)
        if thread_id == damaged.id:
            raise ValueError
        drive_thread(thread_id)

    flow, tried = desk.flow("order.plain"), []
    (damaged,) = desk.start(flow, "damaged", priority="high")
    desk.start(desk.flow("order.paused"), "paused", priority="high")
    actions.pause_flow("order.paused", by=PROGRAM, reason="Upgrade")
    desk.messages.clear()
    first, second = desk.start(flow, "a", "b")
    desk.work(drive)
    assert (tried, desk.ran) == ([damaged.id, first.id, second.id], ["a", "b"])


def test_a_node_runs_only_on_a_worker_of_its_queue_and_the_thread_says_when_there_is_none(desk):
    def reason():
        return serializers.summary(thread.row)["reason"]

    desk.scheduler.serve(["celery", "vidima", "vidima.bulk"])
    health.beat(health.WORKER, queues=["vidima", "vidima.bulk"])
    (thread,) = desk.start(desk.flow("order.erp", gated=True, queue="erp"), "a")
    desk.work()
    thread.answer("approved")
    assert [broker.queue_name(*lane) for _, *lane in desk.messages] == ["vidima.erp"]
    assert desk.scheduler.take_urgent() is None
    desk.work()
    assert desk.ran == []
    assert reason() == "act waits in the queue erp, which no worker takes. Start one with: vidima worker --queues erp"
    assert health.check_health()[0].finding == "No worker takes the queue erp"

    desk.scheduler.serve(["vidima.erp"])
    health.beat(health.WORKER, queues=["vidima", "vidima.bulk", "vidima.erp"])
    assert (reason(), health.check_health()[0].is_up) == ("Queued for act.", True)
    drive_thread(thread.id)
    assert (desk.ran, thread.status) == (["a"], "completed")


def test_a_ready_step_follows_its_node_to_another_queue_with_no_new_version(desk):
    before, after = desk.flow("order.moved"), desk.flow("order.moved", queue="erp")
    assert before.graph.fingerprint == after.graph.fingerprint
    (thread,) = desk.start(after, "a")
    Branch.objects.update(queue="default")  # as the earlier code stored it
    desk.messages.clear()
    desk.scheduler.serve(["vidima"])
    drive_thread(thread.id)
    assert (desk.ran, [queue for _, queue, _ in desk.messages]) == ([], ["erp"])


@pytest.mark.parametrize("queue", ["", "ERP", "a,b", "../erp", "vidima.bulk", "bulk", 3])
def test_a_bad_queue_is_refused_where_it_is_declared(desk, queue):
    with pytest.raises(FlowError, match="`queue` of act"):
        desk.flow("order.bad", queue=queue)


@pytest.mark.parametrize("priority", ["urgent", "High", 2, None])
def test_a_bad_priority_starts_nothing(desk, priority):
    with pytest.raises(Refused, match="Use low, normal or high"):
        desk.start(desk.flow("order.plain"), "a", priority=priority)
    assert not Branch.objects.exists()
