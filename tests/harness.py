"""Runs threads in the test's own process, through the real engine and database, with no broker."""

from datetime import timedelta
from types import SimpleNamespace

from django.db import connection, transaction

import vidima
from review.actions import record_decision
from review.models import ReviewRequest
from review.reconcile.actions import record_settlement
from workflow import actions, serializers
from workflow.actions import decide_gate
from workflow.machine.attempts import claim, expire_due, finish
from workflow.machine.decisions import DecisionInput
from workflow.machine.enums import Actor, Kind, Outcome, Phase
from workflow.machine.wording import sentence
from workflow.models import Branch, Event, Pause, Thread
from workflow.runtime.executor import Executor, worker_for
from workflow.runtime.registry import add_flow
from workflow.store import blobs, clock, limits, queries, relay
from workflow.store.transaction import change
from workflow.worker import DatabaseStore, drive_thread

ADA, BEN, CY = Actor("user:901", "ada"), Actor("user:902", "ben"), Actor("user:903", "cy")


def pass_time(**duration):
    """Move the engine's clock, and do what the sweeper would about leases and deadlines."""
    clock.shift += timedelta(**duration)
    for thread_id in set(Branch.objects.filter(due_at__lte=clock.now()).values_list("thread_id", flat=True)):
        change(thread_id, expire_due)
    with transaction.atomic():
        limits.expire(leases=True)
        limits.clear_stranded()


def work(*, skip_backoffs=True):
    """Be the workers until nothing is ready."""
    while branch := _next_ready():
        if (wait := branch.due_at - clock.now()) > timedelta(0):
            if not skip_backoffs:
                return
            clock.shift += wait
        drive_thread(branch.thread_id)
        if Thread.objects.get(pk=branch.thread_id).cause == "no_definition":
            return


def _next_ready():
    while relay.deliver_all():  # inside a test's transaction, no commit sends them
        continue
    return _ready().order_by("due_at").first()


def _ready():
    return Branch.objects.filter(phase=Phase.READY, due_at__isnull=False).exclude(
        thread__flow__in=Pause.objects.values("flow")
    )


def start(flow, by=None, **values):
    """Start a thread and run nothing."""
    return Handle(vidima.start(flow, values, by=by))


def run(flow, by=None, **values):
    """Start a thread and run it until it waits or ends."""
    thread = start(flow, by=by, **values)
    work()
    return thread


def in_parallel(*actions):
    """Call each action at the same moment on a connection of its own. Gives each one's result or exception."""
    from concurrent.futures import ThreadPoolExecutor
    from threading import Barrier

    barrier = Barrier(len(actions))

    def act(action):
        try:
            connection.ensure_connection()
            barrier.wait()
            return action()
        except Exception as error:
            return error
        finally:
            connection.close()

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(act, actions))


def in_english(record, *names):
    for name in names:
        setattr(record, name, sentence(getattr(record, name)))
    return record


class Handle:
    """A thread, always read afresh, with its reasons as sentences. Any attribute of its row can be read from it."""

    def __init__(self, thread_id):
        self.id = serializers.get_thread(thread_id).id

    def __getattr__(self, name):
        return getattr(self.row, name)

    @property
    def row(self):
        return Thread.objects.get(pk=self.id)

    @property
    def reason(self):
        return sentence(self.row.reason)

    @property
    def state(self):
        return queries.state_of(self.row)

    @property
    def path(self):
        return serializers.summary(self.row)["branch_path"]

    @property
    def moves(self):
        def move(event):
            ref, names = event.data["because_ref"], {"source": event.data["from"], "target": event.data["to"]}
            because = sentence(event.data.get("because", ""), blobs.read(self.id, ref).decode() if ref else "") or None
            return SimpleNamespace(**event.data | {"because": because}, **names, seq=event.seq, actor=event.actor)

        return [move(event) for event in self.events(Kind.MOVED)]

    def steps(self, node=None):
        steps = (step for step in self.row.steps.order_by("number") if node in (None, step.node))
        return [in_english(step, "reason", "trigger", "policy") for step in steps]

    def calls(self):
        return [in_english(call, "reason") for call in self.row.calls.order_by("number")]

    def events(self, kind=None):
        return [event for event in Event.objects.filter(chain=self.id).order_by("seq") if kind in (None, event.kind)]

    def requests(self, gate=None):
        """The `gate.opened` events of its open requests."""
        closed = {
            event.data["opened"] for event in self.events() if event.kind in (Kind.GATE_DECIDED, Kind.GATE_WITHDRAWN)
        }
        opened = [event for event in self.events(Kind.GATE_OPENED) if event.seq not in closed]
        return [event for event in opened if gate in (None, event.data["manifest"]["gate"])]

    def answer(self, outcome, *, request=None, gate=None, by=ADA, authenticated="password", **more):
        """Answer a gate, and run nothing."""
        request = request or self.requests(gate)[0]
        digest = request.data["digest"]
        decision_input = DecisionInput(
            by=by, outcome=Outcome(outcome), manifest_digest=digest, authenticated=authenticated, **more
        )
        with transaction.atomic():
            event = decide_gate(self.id, request.seq, decision_input)
            record_decision(ReviewRequest.objects.get(thread_id=self.id, seq=request.seq), event)
        return event

    def decide(self, outcome="approved", **more):
        self.answer(outcome, **more)
        work()

    def settle(self, answer, reason="checked the ledger", **more):
        held = self.events(Kind.EFFECT_UNKNOWN)[-1].seq
        settle_effect(self.id, held, by=ADA, authenticated="password", answer=answer, reason=reason, **more)
        work()

    def claim(self, flow, *, prefer=None):
        """Claim one job as a worker that then does only what the test tells it to. None if nothing is due."""
        add_flow(flow)
        worker = SlowWorker(flow, self.id, prefer)
        return worker if worker.job else None


class SlowWorker:
    count = 0

    def __init__(self, flow, thread_id, prefer):
        SlowWorker.count += 1
        self.store = DatabaseStore(thread_id)
        self.executor = Executor(flow, self.store)
        worker = worker_for(self.executor, f"slow-{self.count}")
        self.job = self.store.change(lambda run: claim(run, worker, prefer=prefer))

    def perform(self):
        self.result = self.executor.perform(self.job)
        return self

    def commit(self):
        self.store.change(lambda run: finish(run, self.job, self.result))


def settle_effect(thread_id, held, **answer):
    """Settle as an admin does, but with no account."""
    with transaction.atomic():
        record_settlement(actions.settle_effect(thread_id, held, **answer))
