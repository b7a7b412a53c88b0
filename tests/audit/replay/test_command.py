import json
from decimal import Decimal

import pytest
from django.db import connection

from tests.harness import run, work
from tests.tampering import tampering
from tests.vidima.testing import flows
from tests.vidima.testing.flows import orders, rater
from vidima import Prompt
from vidima.examples.services import client
from vidima.examples.support import flow as support
from vidima.examples.support import policy
from workflow.models import Blob, Event, Thread
from workflow.runtime.registry import add_flow

pytestmark = pytest.mark.sqlite

CHATTY = """
from vidima import END, START, Flow, Patch, State

print("loading")
flow = Flow("chatty", State)

@flow.pure()
def talk(state, ctx):
    print("running")
    return Patch()

flow.chain(START, talk, END)
"""


@pytest.fixture
def thread(transactional_db):
    return run(orders(model=rater()).flow, parts=["bolt", "gear"])


def test_a_thread_that_replays_alike_exits_zero_and_nothing_is_written(vidima, thread):
    before = (Event.objects.count(), Blob.objects.count(), list(Thread.objects.values()))
    result = vidima("replay", thread.id)
    assert (result.exit_code, result.stdout) == (0, f"{thread.id} replays alike: path and state agree.\n")
    assert (Event.objects.count(), Blob.objects.count(), list(Thread.objects.values())) == before


def test_what_a_flow_prints_stays_out_of_the_results(vidima, transactional_db, configure, tmp_path):
    (file := tmp_path / "chatty.py").write_text(CHATTY)
    configure(flows=[str(file)])
    started = vidima("start", "chatty", "--input", "{}")
    work()
    replayed = vidima("replay", started.stdout.strip(), "--json")
    assert [each["result"] for each in json.loads(replayed.stdout)] == ["same"]
    assert ("loading" in started.stderr, "running" in replayed.stderr) == (True, True)


def test_the_first_step_that_differs_is_named_with_its_value_and_its_edge(vidima, thread):
    add_flow(orders(model=rater(), markup=-5).flow)
    result = vidima("replay", thread.id)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        f"{thread.id} differs at step 6 (quote):",
        "  quote was 11, and is now 6",
        "  it led to review (large), and now leads to notify (small): the quote is 6",
    ]


def test_a_node_that_now_raises_is_named(vidima, thread):
    add_flow(orders(model=rater(), markup="five").flow)
    assert "it completed, and now it raised TypeError: unsupported operand" in vidima("replay", thread.id).stdout


def test_a_gate_that_now_wants_more_approvals_is_named(vidima, thread):
    thread.decide()
    add_flow(orders(model=rater(), quorum=2).flow)
    assert "(review):\n  it completed, and now it waits" in vidima("replay", thread.id).stdout


def test_a_changed_prompt_has_no_recording(vidima, thread, monkeypatch):
    monkeypatch.setattr(flows, "RATE", Prompt("rate", "Judge {{ part }}", version="2"))
    result = vidima("replay", thread.id, "--json")
    (found,) = json.loads(result.stdout)
    assert (result.exit_code, found["result"], found["at"]) == (1, "no_recording", "step 3 (rate)")
    assert "with other text than before (version 1 then, 2 now)" in found["how"][0]


def test_a_missing_recording_is_not_taken_for_a_difference(vidima, thread):
    with tampering(connection):
        Blob.objects.filter(digest=thread.calls()[-1].reply_ref).delete()
    result = vidima("replay", thread.id)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is missing or damaged" in result.stderr


def test_erased_content_is_said_to_be_erased(vidima, thread):
    Thread.objects.update(erased_at=thread.created_at)
    result = vidima("replay", thread.id)
    assert (result.exit_code, "was erased on" in result.stderr) == (1, True)


@pytest.mark.parametrize("arguments", [[], ["nonsense"], ["--flow", "nonsense"]])
def test_nothing_to_replay_is_a_failure(vidima, arguments):
    assert vidima("replay", *arguments).exit_code != 0


def test_after_one_policy_rule_changes_exactly_the_affected_threads_differ(vidima, service, monkeypatch):
    threads = {usd: run(support, text=f"The garage charged me twice, ${usd} each time.") for usd in (20, 60, 90, 500)}
    threads[20].decide("changes", comment="Refund $10.")
    threads[20].decide()
    threads[60].decide("edited", edit={**threads[60].state["reply"], "text": "We have refunded $6.", "refund_usd": "6"})
    run(support, text="How do I renew a card that expires soon?")
    ledgers = client.ledgers()
    assert vidima("replay", "--flow", "support").stdout == "5 of 5 threads replay alike.\n"

    over_limit = policy.refund_over_limit

    def refund_over_limit(case):
        return over_limit(case) or ("Too much." if case.reply.refund_usd > Decimal(50) else None)

    monkeypatch.setattr(policy, "BREACHES", (refund_over_limit, *policy.BREACHES[1:]))
    results = json.loads(vidima("replay", "--flow", "support", "--json").stdout)
    differing = {each["thread"]: each["at"] for each in results if each["result"] != "same"}
    assert differing == {str(threads[usd].id): "step 4 (policy_check)" for usd in (60, 90)}
    assert client.ledgers() == ledgers
