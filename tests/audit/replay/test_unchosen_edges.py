"""A thread can stop between a node and its edge, while a worker has yet to choose the edge or count a map's items."""

import pytest

from audit.replay import replay, transcript_of
from tests.harness import ADA, run, settle_effect, start
from tests.workflow.children.trips import Tour, Trip
from vidima import END, START, Choice, Flow, Patch
from workflow.actions import cancel_thread
from workflow.machine.enums import Answer

FOUND = {"by": ADA, "authenticated": "password", "answer": Answer.HAPPENED, "reason": "In the ledger"}


def mapped():
    flow = Flow("mapped", Tour)
    visit, gather = (flow.pure(name=name)(lambda state, ctx: Patch()) for name in ("visit", "gather"))
    flow.map(START, over=Tour.cities, to=visit, join=gather)
    flow.chain(visit, gather, END)
    return flow, start(flow, cities=["Oslo"])


def settled():
    flow = Flow("settled", Trip)

    @flow.non_idempotent()
    def pay(state, ctx):
        raise TimeoutError

    flow.chain(START, pay)
    flow.route(pay, done=END)(lambda state, ctx: Choice("done", because="it is paid"))
    thread = run(flow)
    settle_effect(thread.id, thread.events("effect.unknown")[0].seq, **FOUND)
    return flow, thread


@pytest.mark.parametrize("stopped", [mapped, settled])
def test_replay_takes_no_edge_that_the_thread_had_yet_to_take(stopped, db):
    flow, thread = stopped()
    assert replay(transcript_of(thread.id), flow).difference is None
    cancel_thread(thread.id, by=ADA, reason="Called off")
    assert replay(transcript_of(thread.id), flow).difference is None
