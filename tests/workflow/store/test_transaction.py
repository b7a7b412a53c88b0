"""Every change of a thread is one commit, which includes what receivers and budgets add to it."""

import re

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from review.models import Notice, ReviewRequest
from tests.harness import start, work
from tests.workflow.machine.refunds import refunds
from vidima import END, START, Flow, Input, Patch, Price, Prompt, StandIn, State
from workflow.machine import budgets
from workflow.machine.enums import WORKER, Kind
from workflow.models import Call, Day, Event, Pause
from workflow.runtime import failpoints
from workflow.signals import event_committed, event_recorded
from workflow.store.queries import load_state
from workflow.store.sql import insert
from workflow.store.transaction import apply, commit, snapshot

pytestmark = pytest.mark.django_db(transaction=True)


class Question(State):
    text: Input[str]


def with_daily_budget():
    flow = Flow("daily", Question, daily_usd="1.00")
    model = StandIn("echo", lambda name, prompt: "yes", price=Price(input="1", output="2"))

    @flow.recorded()
    def ask(state, ctx):
        ctx.ask(Prompt("ask", "{{ text }}", version="1"), {"text": state.text}, model=model)
        return Patch()

    flow.chain(START, ask, END)
    return flow


@pytest.mark.postgres
def test_a_worker_needs_no_transaction_for_receivers_failpoints_or_a_daily_budget(monkeypatch):
    monkeypatch.setattr(failpoints, "hook", lambda point, subject: None)
    threads = [start(refunds().flow, text="it's 100% broken"), start(with_daily_budget(), text="Ready?")]

    with CaptureQueriesContext(connection) as queries:  # the commit itself does not use Django's cursor
        work()

    assert {re.search(r"(?m)^\w+", query["sql"].lstrip())[0] for query in queries} == {"SELECT"}
    assert [thread.status for thread in threads] == ["waiting_for_human_review", "completed"]
    assert "it's 100% broken" in ReviewRequest.objects.get().search_text
    assert (Notice.objects.count(), Day.objects.get().spent_nanos) == (1, threads[1].cost_nanos)


def test_a_stale_commit_writes_nothing_that_a_receiver_added():
    thread, committed = start(refunds().flow, text="broken"), []

    def add_row(event, changeset, **_):
        changeset.writes.append(insert(Pause(flow=event.data["name"], by_name="", reason_ref="", since=event.at)))

    def note(event, **_):
        committed.append(event.data["name"])

    states = {name: load_state(thread.id, lock=False) for name in ("first", "second")}
    for name, state in states.items():
        apply(state, lambda state, name=name: state.changeset.append(Kind.THREAD_RESTORED, WORKER, {"name": name}))
    event_recorded.connect(add_row, sender=Kind.THREAD_RESTORED)
    event_committed.connect(note, sender=Kind.THREAD_RESTORED)
    try:
        assert [commit(state) for state in states.values()] == [True, False]
    finally:
        event_recorded.disconnect(add_row, sender=Kind.THREAD_RESTORED)
        event_committed.disconnect(note, sender=Kind.THREAD_RESTORED)
    assert list(Pause.objects.values_list("flow", flat=True)) == committed == ["first"]


@pytest.mark.parametrize(("worst_nanos", "fit"), [(500_000_000, 2), (500_000_001, 1)])
def test_threads_that_read_the_same_daily_total_cannot_together_exceed_it(worst_nanos, fit, midday):
    flow = with_daily_budget()
    threads = [start(flow, text="Ready?") for _ in range(2)]
    request = budgets.CallRequest(
        kind="model", name="ask", version="1", source_digest="", body=b"{}", worst_nanos=worst_nanos
    )
    for thread in threads:
        thread.claim(flow)
    states = [load_state(thread.id, lock=False) for thread in threads]
    for state in states:
        assert apply(state, lambda state: budgets.reserve(state, state.step(1), [(request, 1)]))

    assert [commit(state) for state in states] == [True, fit == 2]
    assert (Call.objects.count(), Day.objects.get().reserved_nanos) == (fit, fit * worst_nanos)


def test_an_iterator_left_unfinished_in_a_snapshot_does_not_abort_a_later_transaction():
    start(refunds().flow, text="broken")
    work()
    with snapshot():
        events = Event.objects.iterator(1)
        next(events)
    with transaction.atomic():
        events.close()
        assert Event.objects.count() > 1
