"""What each class of node does when it raises, hangs or loses its worker."""

import threading
from datetime import timedelta

import pytest

from tests.harness import in_parallel, pass_time, run, start, work
from tests.servers import wait_until
from tests.workflow.machine.effects import Order, around
from vidima import Fatal, NotPerformed, TryLater
from workflow.machine.attempts import claim
from workflow.machine.steps import Worker
from workflow.machine.wording import for_node
from workflow.models import Branch
from workflow.store import clock
from workflow.store.transaction import change
from workflow.sweeper import Sweeper
from workflow.worker import drive_thread

pytestmark = pytest.mark.django_db

HELD = "waiting_for_reconciliation"
DOWN, FATAL, DECLINED = OSError("down"), Fatal("never"), NotPerformed("declined")


@pytest.mark.parametrize(
    ("kind", "script", "statuses", "path"),
    [
        ("pure", [DOWN], ["failed", "completed"], "after"),
        ("recorded", [DOWN] * 3, ["failed"] * 3, "compensate"),
        ("recorded", [FATAL], ["failed"], "compensate"),
        ("idempotent", [DOWN], ["failed", "completed"], "after"),
        ("idempotent", [DECLINED] * 3, ["failed"] * 3, "compensate"),
        ("idempotent", [DOWN] * 3, ["failed", "failed", "unknown"], None),
        ("idempotent", [DOWN, DECLINED, DECLINED], ["failed", "failed", "unknown"], None),
        ("idempotent", [FATAL], ["unknown"], None),
        ("non_idempotent", [DOWN], ["unknown"], None),
        ("non_idempotent", [FATAL], ["unknown"], None),
        ("non_idempotent", [DECLINED], ["failed"], "compensate"),
    ],
)
def test_a_node_that_raises_follows_its_class(kind, script, statuses, path):
    case = around(kind, *script)
    thread = run(case.flow)
    assert [step.status for step in thread.steps("act")] == statuses
    assert (thread.status, thread.path) == (("completed", ["act", path]) if path else (HELD, ["act"]))
    assert len(set(case.keys)) == 1


@pytest.mark.parametrize(
    ("kind", "statuses"),
    [
        ("pure", ["crashed", "completed"]),
        ("recorded", ["crashed", "completed"]),
        ("idempotent", ["crashed", "completed"]),
        ("non_idempotent", ["unknown"]),
    ],
)
def test_a_node_that_loses_its_worker_follows_its_class(kind, statuses):
    case = around(kind)
    thread = start(case.flow)
    thread.claim(case.flow).perform()
    pass_time(seconds=31)
    work()
    assert [step.status for step in thread.steps("act")] == statuses
    assert case.keys == case.keys[:1] * len(statuses)


def test_crashes_count_as_attempts_and_each_attempt_says_why_it_was_made():
    case = around("pure", attempts=2, fallback=False)
    thread = start(case.flow)
    for _ in range(2):
        thread.claim(case.flow)
        pass_time(seconds=31)
    assert (thread.status, thread.reason) == ("failed", "act (attempt 2 of 2) lost its worker")
    assert [step.trigger for step in thread.steps()] == ["", "attempt 1 lost its worker"]
    assert thread.steps()[1].policy == "attempts 2, back-off 1 to 300 s, timeout 600 s"


def test_back_offs_double_with_jitter_and_honour_a_request_to_wait(slow_clock):
    case = around("pure", DOWN, DOWN, DOWN, TryLater("busy", seconds=900), attempts=5)
    thread, waits = start(case.flow), []
    for _ in range(4):
        work(skip_backoffs=False)
        assert (thread.status, thread.cause) == ("running", "backing_off")
        due_at = Branch.objects.get().due_at
        waits.append((due_at - thread.steps()[-1].finished_at).total_seconds())
        clock.shift += due_at - clock.now()
    assert 0.5 <= waits[0] <= 1 <= waits[1] <= 2 <= waits[2] <= 4 < waits[3] == 900


def test_an_idempotent_effect_is_not_repeated_once_its_key_is_forgotten():
    case = around("idempotent", key_ttl=timedelta(minutes=5))
    thread = start(case.flow)
    thread.claim(case.flow).perform()
    pass_time(minutes=6)
    work()
    assert (thread.status, len(case.keys)) == (HELD, 1)
    assert "no longer remembers the key" in thread.reason


def hang_and_swallow_errors():
    while True:
        try:
            threading.Event().wait()
        except Exception:
            continue


@pytest.mark.parametrize(
    ("kind", "statuses"),
    [("pure", ["timed_out", "completed"]), ("non_idempotent", ["unknown"])],
)
def test_a_node_that_hangs_times_out_and_follows_its_class(kind, statuses):
    thread = run(around(kind, hang_and_swallow_errors, timeout=timedelta(seconds=1)).flow)
    assert [step.status for step in thread.steps("act")] == statuses
    assert thread.steps()[0].reason == "timed out after 1 s"


@pytest.mark.parametrize(("timeout", "swept_after"), [(5, 31), (600, 3600)])
def test_a_dead_worker_is_no_timeout_however_short_the_timeout_or_late_the_sweeper(timeout, swept_after):
    case = around("pure", timeout=timedelta(seconds=timeout))
    thread = start(case.flow)
    thread.claim(case.flow)
    pass_time(seconds=swept_after)
    assert [(step.status, step.reason) for step in thread.steps()] == [("crashed", "lost its worker")]


@pytest.mark.django_db(transaction=True)
def test_a_node_that_cannot_be_interrupted_is_recorded_as_timed_out_while_it_is_still_blocked():
    release = threading.Event()
    case = around("pure", release.wait, attempts=1, fallback=False, timeout=timedelta(seconds=0.1))
    thread = start(case.flow)

    def watch():
        try:
            wait_until(lambda: thread.status == "failed", "the time-out")
        finally:
            release.set()

    assert in_parallel(lambda: drive_thread(thread.id), watch) == [None, None]
    assert [(step.status, step.reason) for step in thread.steps()] == [("timed_out", "timed out after 0.1 s")]
    assert (len(thread.events("step.late")), "receipt" in thread.state) == (1, False)


def test_a_crash_followed_by_not_performed_is_still_unknown():
    case = around("idempotent", DECLINED, attempts=2, timeout=timedelta(seconds=5))
    thread = start(case.flow)
    thread.claim(case.flow)
    pass_time(seconds=31)
    work()
    assert (thread.status, [step.status for step in thread.steps()]) == (HELD, ["crashed", "unknown"])


def test_an_expired_lease_alone_does_not_make_a_result_late():
    case = around("non_idempotent")
    thread = start(case.flow)
    worker = thread.claim(case.flow).perform()
    clock.shift += timedelta(hours=1)
    worker.commit()
    work()
    assert (thread.status, thread.events("step.late")) == ("completed", [])


def test_a_replaced_worker_that_wakes_up_changes_nothing():
    case = around("recorded")
    thread = start(case.flow)
    sleeper = thread.claim(case.flow)
    pass_time(seconds=31)
    work()
    sleeper.perform().commit()
    assert thread.state == {"receipt": "attempt 2", "log": ["attempt 2"]}
    assert [event.data["step"] for event in thread.events("step.late")] == [1]


def test_committing_a_result_twice_is_committing_it_once():
    case = around("non_idempotent")
    thread = start(case.flow)
    worker = thread.claim(case.flow).perform()
    worker.commit()
    before = thread.seq
    worker.commit()
    assert thread.seq == before


def test_a_worker_that_missed_the_answer_to_its_claim_gets_the_same_job():
    thread, worker = start(around("non_idempotent").flow), Worker("w", {})
    first, second = (change(thread.id, lambda run: claim(run, worker)) for _ in range(2))
    assert first.step == second.step == len(thread.steps()) == 1


def test_a_probe_that_finds_the_effect_completes_the_step():
    case = around("non_idempotent", DOWN, probe=lambda order, ctx: Order.receipt.set(f"found {ctx.key}"))
    thread = run(case.flow)
    assert (thread.status, thread.state["log"]) == ("completed", [f"found {case.keys[0]}"])


@pytest.mark.parametrize(
    ("probe", "found"), [(lambda order, ctx: None, "nothing"), (lambda order, ctx: 1 / 0, "error")]
)
def test_a_probe_that_finds_nothing_only_informs(probe, found):
    thread = run(around("non_idempotent", DOWN, probe=probe).flow)
    assert (thread.status, thread.events("effect.probed")[0].data["found"]) == (HELD, found)


@pytest.mark.django_db(transaction=True)
def test_one_message_delivered_twice_at_once_makes_one_attempt():
    case = around("non_idempotent")
    thread = start(case.flow)
    assert in_parallel(*[lambda: drive_thread(thread.id)] * 4) == [None] * 4
    assert (thread.status, len(case.keys)) == ("completed", 1)


@pytest.mark.django_db(transaction=True)
def test_two_sweepers_that_find_one_orphan_make_one_new_attempt():
    case = around("idempotent")
    thread = start(case.flow)
    thread.claim(case.flow)
    clock.shift += timedelta(seconds=31)
    assert in_parallel(Sweeper().sweep, Sweeper().sweep) == [None, None]
    work()
    assert [step.status for step in thread.steps("act")] == ["crashed", "completed"]


THROTTLED = NotPerformed("throttled", retry_in=timedelta(seconds=2))


@pytest.mark.parametrize(
    ("kind", "script", "statuses", "path"),
    [
        ("non_idempotent", [THROTTLED] * 4, ["failed"] * 4 + ["completed"], "after"),
        ("idempotent", [THROTTLED] * 4 + [DOWN, DOWN], ["failed"] * 6 + ["completed"], "after"),
        ("recorded", [THROTTLED] * 4, ["failed"] * 4 + ["completed"], "after"),
        ("non_idempotent", [THROTTLED] * 50, ["failed"] * 50, "compensate"),
        ("non_idempotent", [THROTTLED, DOWN], ["failed", "unknown"], None),
        ("idempotent", [DOWN, THROTTLED, THROTTLED], ["failed", "failed", "unknown"], None),
        ("non_idempotent", [ExceptionGroup("", [THROTTLED, DOWN])], ["unknown"], None),
        ("non_idempotent", [ExceptionGroup("", [THROTTLED, DECLINED])], ["failed"], "compensate"),
        ("non_idempotent", [NotPerformed("throttled", retry_in="soon")], ["failed"], "compensate"),
    ],
)
def test_retry_in_runs_a_node_again_unless_an_outcome_is_unknown(kind, script, statuses, path):
    case = around(kind, *script)
    thread = run(case.flow)
    assert [(step.attempt, step.status) for step in thread.steps("act")] == list(enumerate(statuses, 1))
    assert (thread.status, thread.path) == (("completed", ["act", path]) if path else (HELD, ["act"]))
    assert len(set(case.keys)) == 1


REFUSED = NotPerformed("refused", retry=False)


@pytest.mark.parametrize(
    ("kind", "script", "statuses", "path"),
    [
        ("idempotent", [REFUSED], ["failed"], "compensate"),
        ("recorded", [REFUSED], ["failed"], "compensate"),
        ("idempotent", [DECLINED, REFUSED], ["failed", "failed"], "compensate"),
        ("idempotent", [DOWN, REFUSED], ["failed", "unknown"], None),
        ("idempotent", [ExceptionGroup("", [THROTTLED, DECLINED, REFUSED])], ["failed"], "compensate"),
        ("idempotent", [ExceptionGroup("", [REFUSED, DOWN])], ["failed", "completed"], "after"),
    ],
)
def test_a_refusal_is_not_tried_again_and_does_not_settle_an_earlier_attempt(kind, script, statuses, path):
    thread = run(around(kind, *script).flow)
    assert [step.status for step in thread.steps("act")] == statuses
    assert (thread.status, thread.path) == (("completed", ["act", path]) if path else (HELD, ["act"]))


def test_a_refusal_is_told_in_words_and_is_not_blamed_for_an_earlier_attempt():
    (step,) = run(around("idempotent", REFUSED).flow).steps("act")
    assert for_node(step.reason) == "raised NotPerformed, and asked not to be tried again"
    assert "an earlier attempt may have had its effect" in run(around("idempotent", DOWN, REFUSED).flow).reason


def test_a_thread_waits_for_retry_in_without_a_worker(slow_clock):
    thread = start(around("non_idempotent", THROTTLED).flow)
    work(skip_backoffs=False)
    assert (thread.status, thread.reason) == ("running", "act was not performed, and asked to be tried again in 2 s.")
    pass_time(seconds=2)
    work(skip_backoffs=False)
    assert thread.status == "completed"
