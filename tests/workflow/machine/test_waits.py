from datetime import timedelta

import pytest
from django.db import transaction

import vidima
from audit.replay import replay, transcript_of
from tests.harness import in_parallel, pass_time, run, start, work
from vidima import END, FAIL, START, Append, Choice, Flow, InvalidInput, Refused, State
from workflow import broker
from workflow.models import Thread
from workflow.store import clock
from workflow.sweeper import Sweeper

pytestmark = pytest.mark.django_db


class Invoice(State):
    payments: Append[int]


def collecting(needed=1):
    flow = Flow("collecting", Invoice)
    payment = flow.wait("payment", until=lambda i: clock.now() + timedelta(days=3), into=Invoice.payments)

    @flow.pure(max_visits=5)
    def count(invoice, ctx):
        return vidima.Patch()

    flow.chain(START, payment, count)

    @flow.route(count, paid=END, more=payment, overdue=FAIL)
    def tally(invoice, ctx):
        if len(invoice.payments) < ctx.visit:
            return Choice("overdue", because="nothing came")
        return Choice("paid" if ctx.visit == needed else "more", because="counted")

    return flow


def test_a_wait_sleeps_until_its_time():
    thread = run(collecting())
    pass_time(days=2)
    assert thread.status == "waiting_for_event"
    pass_time(days=2)
    work()
    assert (thread.status, thread.reason) == ("failed", "nothing came")


def test_early_values_are_kept_in_order_and_a_key_delivers_once():
    thread = start(collecting(needed=3))
    for amount, key in [(1, "a"), (1, "a"), (2, None)]:
        vidima.send(thread.id, "payment", amount, key=key)
    work()
    assert (thread.status, thread.state["payments"]) == ("waiting_for_event", [1, 2])
    vidima.send(thread.id, "payment", "3", key="c")
    work()
    vidima.send(thread.id, "payment", "3", key="c")
    assert (thread.status, thread.state["payments"]) == ("completed", [1, 2, 3])
    with pytest.raises(Refused, match="has ended"):
        vidima.send(thread.id, "payment", 4)


def test_a_value_for_no_wait_or_of_the_wrong_type_is_refused():
    thread = run(collecting())
    with pytest.raises(Refused, match="Those that do: payment"):
        vidima.send(thread.id, "count", 1)
    with pytest.raises(InvalidInput, match="payments"):
        vidima.send(thread.id, "payment", "many")
    assert thread.status == "waiting_for_event"


@pytest.mark.django_db(transaction=True)
def test_a_value_that_races_the_deadline_ends_the_wait_once():
    thread = run(collecting())
    in_parallel(lambda: vidima.send(thread.id, "payment", 1), lambda: pass_time(days=4))
    work()
    (wait,) = thread.steps("payment")
    outcome = (wait.reason, thread.status, thread.state["payments"])
    assert outcome in [("a value arrived", "completed", [1]), ("its deadline was reached", "failed", [])]


@pytest.mark.django_db(transaction=True)
def test_a_thread_started_in_a_transaction_is_woken_after_the_commit_or_never(monkeypatch):
    woken = []
    monkeypatch.setattr(broker, "wake", lambda thread_id, *lane: woken.append(thread_id))
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        start(collecting())
        _ = 1 / 0
    assert not Thread.objects.exists()
    with transaction.atomic():
        thread = start(collecting())
        assert in_parallel(Sweeper().sweep) == [None]
        assert woken == []
    assert woken == [thread.id]


@pytest.mark.parametrize(("hours", "taken"), [(1, [7]), (3, [])])
def test_a_value_that_was_kept_for_a_wait_is_taken_only_if_it_came_before_the_deadline(hours, taken):
    class Auction(State):
        bids: Append[int]

    flow, closes = Flow("auction", Auction), clock.now() + timedelta(hours=2)
    flow.chain(START, flow.wait("bid", until=lambda auction: closes, into=Auction.bids), END)
    thread = start(flow)
    pass_time(hours=hours)
    vidima.send(thread.id, "bid", 7)
    pass_time(hours=4)
    work()
    assert (thread.status, thread.state["bids"]) == ("completed", taken)
    assert replay(transcript_of(thread.id), flow).difference is None
