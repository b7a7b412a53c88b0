"""A value that a wait takes restarts the count for `max_visits`. A deadline does not."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

import vidima
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from tests.harness import run, work
from vidima import END, START, Append, Choice, Flow, Patch, State
from vidima.testing import run_flow
from workflow.analysis import report
from workflow.machine import format1
from workflow.machine.reasons import Code
from workflow.machine.state import Counters


class Chat(State):
    said: Append[str]


def chat(**wait):
    flow = Flow("chat", Chat)
    listen = flow.wait("listen", into=Chat.said, **wait)

    @flow.pure(max_visits=2)
    def answer(state, ctx):
        return Patch()

    @flow.route(listen, more=answer, bye=END)
    def heard(state, ctx):
        return Choice("bye" if "bye" in state.said else "more", because="")

    flow.chain(START, answer, listen)
    return flow


def long_ago(state):
    return datetime(2000, 1, 1, tzinfo=UTC)


def test_a_conversation_outlasts_the_cap_and_replays(transactional_db):
    thread = run(flow := chat())
    for said in ("a", "b", "c", "d", "bye"):  # all but the first are kept until the thread waits again
        vidima.send(thread.id, "listen", said)
    work()
    assert (thread.status, thread.path.count("answer")) == ("completed", 5)
    verify_thread(thread.id)
    assert replay(transcript_of(thread.id), flow).difference is None


def test_a_loop_on_deadlines_still_ends_at_the_cap():
    thread = run_flow(chat(until=long_ago))
    assert (thread.status, thread.path.count("answer")) == ("failed", 2)


def test_a_thread_that_version_0_1_stopped_at_the_cap_replays_alike(transactional_db):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Counters, "restart_rounds", lambda self: None)
        thread = run(flow := chat())
        for said in ("a", "b"):
            vidima.send(thread.id, "listen", said)
            work()
    assert thread.status == "failed"
    recorded = transcript_of(thread.id)
    assert replay(recorded, flow).difference is not None
    for number, step in recorded.steps.items():
        if step.reason == Code.VALUE_ARRIVED():
            recorded.steps[number] = replace(step, reason=format1.SENTENCES["value_arrived"])
    assert replay(recorded, flow).difference is None


def test_check_begins_a_segment_at_each_value():
    lines = [line.strip() for line in report(chat().graph)]
    assert lines[2:4] == ["From the start: 1 path", "START > answer > listen"]
    assert lines[6:9] == ["After listen [value]: 2 paths", "listen [more] > answer > listen", "listen [bye] > END"]
    assert "answer [visits] > FAIL" in "\n".join(report(chat(until=long_ago).graph))


def test_only_a_wait_with_no_deadline_bounds_a_loop_through_a_visits_fallback():
    def looping(**wait):
        flow = Flow("chat", Chat)
        listen = flow.wait("listen", into=Chat.said, **wait)
        think = flow.pure(max_visits=2)(idle)
        flow.chain(START, listen, think)
        flow.route(think, again=think, done=END)(lambda state, ctx: Choice("again", because=""))
        flow.fallback(think, visits=listen)
        return flow

    def idle(state, ctx):
        return Patch()

    thread = run_flow(looping()).send("listen", "a").send("listen", "b")
    assert (thread.status, thread.path.count("idle")) == ("waiting_for_event", 4)
    with pytest.raises(vidima.FlowError, match="does not end it"):
        _ = looping(until=long_ago).graph
