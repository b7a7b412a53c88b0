"""A server's errors, and replies that are no success."""

import threading
from datetime import timedelta

import pytest
from pydantic import BaseModel

from tests.harness import pass_time, run, start, work
from tests.workflow.calls.flows import SAY, ask, flow_of, statuses
from tests.workflow.calls.server import HANG_UP, KEY, MODELS, Refuse
from tests.workflow.calls.wire import Say
from vidima import Model
from vidima.examples.support import flow as support
from workflow.models import Blob, Branch, Call, Event, Step, Thread
from workflow.store import clock

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite]

BAD_REPLIES = {
    "cut off": (Say("[1, 2]", ending="length"), "cut off at the token limit"),
    "empty": (Say(""), "empty"),
    "blank": (Say(" \n"), "empty"),
    "refused": (Say("", ending="refusal"), "refusal|filtered"),
    "filtered": (Say("[1]", ending="filter"), "refusal|filtered"),
    "wrong shape": (Say('{"value": "many"}'), "wrong shape"),
}


@pytest.mark.parametrize("case", BAD_REPLIES)
def test_a_bad_reply_is_a_failed_attempt_with_its_cost_and_cause(server, model, case):
    reply, causes = BAD_REPLIES[case]
    server.will(reply, "[3]")
    thread = ask(model, output=list[int])
    bad, good = thread.calls()
    assert (statuses(thread), thread.state["value"]) == (["failed", "completed"], [3])
    assert any(cause in bad.reason for cause in causes.split("|"))
    assert [(step.status, step.cost_nanos) for step in thread.steps()] == [
        ("failed", bad.cost_nanos),
        ("completed", good.cost_nanos),
    ]
    assert bad.cost_nanos == good.cost_nanos == thread.cost_nanos / 2 > 0
    assert good.reason == "repeats call 1, which failed"


def test_nan_is_no_answer(server):
    class Rating(BaseModel):
        risk: float

    server.will('{"risk": NaN}', '{"risk": 0.5}')
    thread = run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "the risk"}, output=Rating).risk))
    assert (statuses(thread), thread.state["value"]) == (["failed", "completed"], 0.5)


def test_no_reviewer_sees_a_bad_reply_as_a_draft(server, provider, configure):
    configure(model=MODELS[provider], model_url=None)
    server.will('{"intent": "refund"}', Say('{"text": "We refund", "refund_usd": "5"}', ending="length"))
    thread = run(support, text="I was charged twice, $5 each time.")
    assert (thread.status, thread.requests(), "reply" in thread.state) == ("failed", [], False)
    assert "cut off" in thread.reason


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server, model, status, slow_clock):
    server.will(Refuse(status, headers={"Retry-After": "120"}), "Now.")
    thread = start(flow_of(lambda ctx: ctx.ask(SAY, {"what": "hi"}, model=model)))
    work(skip_backoffs=False)
    branch = Branch.objects.get()
    assert (len(server.seen), branch.phase, thread.cost_nanos) == (1, "ready", 0)
    assert timedelta(seconds=100) < branch.due_at - clock.now() <= timedelta(seconds=120)
    pass_time(seconds=121)
    work(skip_backoffs=False)
    assert (thread.state["value"], len(server.seen)) == ("Now.", 2)


def test_the_sdks_never_retry_by_themselves(server, model):
    server.will(Refuse(500))
    thread = ask(model)
    assert (thread.status, len(server.seen), statuses(thread)) == ("failed", 3, ["failed"] * 3)


@pytest.mark.parametrize(
    ("status", "advice"), [(400, "check the model's settings"), (401, "_API_KEY"), (404, "check the model's name")]
)
def test_a_fault_in_the_request_fails_at_once_and_says_what_to_fix(server, model, status, advice):
    server.will(Refuse(status, "Their own words."))
    thread = ask(model)
    assert (thread.status, len(server.seen), thread.cost_nanos) == ("failed", 1, 0)
    assert advice in thread.reason
    assert "Their own words." in thread.reason


def test_a_key_that_an_error_repeats_is_in_no_record(server, model, caplog):
    server.will(Refuse(401, f"Incorrect API key provided: {KEY}"))
    assert "Incorrect API key provided: [" in ask(model).reason
    rows = [list(table.objects.values()) for table in (Thread, Step, Call, Event)]
    assert KEY not in f"{rows} {[bytes(blob.body) for blob in Blob.objects.all()]} {caplog.text}"


def test_a_missing_key_or_provider_is_named_and_nothing_is_sent(server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "set ANTHROPIC_API_KEY" in ask(Model(MODELS["anthropic"])).reason
    assert "names no provider" in ask(Model("gpt-4o-mini")).reason
    assert "needs a URL" in ask(Model("small", base_url="localhost:11434")).reason
    monkeypatch.setenv("OPENAI_API_KEY", f"\N{LEFT DOUBLE QUOTATION MARK}{KEY}")
    assert "paste it again" in ask(Model(MODELS["openai"])).reason
    assert (server.seen, Call.objects.count()) == ([], 4)


@pytest.mark.parametrize("reply", [HANG_UP, b"<html>", Refuse(504)], ids=["hung up", "garbled", "gateway"])
def test_a_reply_that_may_have_been_billed_is_lost_at_its_reservation(server, model, reply):
    server.will(reply, "There.")
    thread = ask(model)
    lost, second = thread.calls()
    assert (lost.status, lost.estimated, len(server.seen)) == ("lost", True, 2)
    assert lost.cost_nanos == lost.reserved_nanos > second.cost_nanos
    assert lost.input_tokens + lost.output_tokens == lost.reserved_tokens
    assert second.reason == "repeats call 1, which was lost"


def test_a_server_that_never_answers_is_given_up(server):
    released = threading.Event()
    server.will(lambda _: released.wait(60) and HANG_UP)
    thread = ask(Model(timeout=timedelta(seconds=12)), attempts=1)
    released.set()
    assert (thread.status, statuses(thread)) == ("failed", ["lost"])
