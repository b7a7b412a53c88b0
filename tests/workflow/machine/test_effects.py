"""An admin's answer about an unknown outcome, and cancelling, retrying and pausing around one."""

import pytest

from tests.harness import ADA, BEN, in_parallel, pass_time, run, settle_effect, start, work
from tests.workflow.machine.effects import around
from vidima import END, FAIL, START, Flow, InvalidInput, NotPerformed, Patch, Refused, State
from workflow.actions import cancel_thread, pause_flow, resume_flow, retry_thread
from workflow.machine.chain import INSTALLATION
from workflow.machine.lifecycle import mark_restored
from workflow.models import Event
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring
from workflow.store.transaction import change
from workflow.worker import drive_thread

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("slow_clock")]

HELD, DOWN = "waiting_for_reconciliation", OSError("down")


def test_it_happened_goes_on_with_the_output_given():
    case = around("non_idempotent", DOWN)
    thread = run(case.flow)
    with pytest.raises(InvalidInput, match="log"):
        thread.settle("happened", output={"log": ["x"]})
    with pytest.raises(Refused, match="needs a reason"):
        thread.settle("happened", reason="")
    thread.settle("happened", output={"receipt": "R-1"})
    assert (thread.status, thread.state["log"], len(case.keys)) == ("completed", ["R-1"], 1)
    statement = verified_statement(thread.events("effect.settled")[0].data["envelope"], keyring().trusted)
    assert (statement["answer"], statement["output_ref"]) == ("happened", thread.steps()[0].output_ref)


def test_run_again_makes_one_more_attempt_with_the_same_key():
    case = around("non_idempotent", DOWN)
    thread = run(case.flow)
    thread.settle("run_again")
    assert (thread.status, case.keys) == ("completed", case.keys[:1] * 2)
    assert thread.steps("act")[1].trigger == "an admin said to run it again"


def test_giving_up_leads_to_compensation():
    case = around("non_idempotent", DOWN)
    thread = run(case.flow)
    thread.settle("give_up", reason="the bank cannot say")
    assert (thread.path, case.failure.node, case.failure.key) == (["act", "compensate"], "act", case.keys[0])
    assert "the bank cannot say" in case.failure.reason


def test_a_thread_that_compensates_and_then_fails_names_the_node_that_failed():
    flow = Flow("undone", State)

    @flow.non_idempotent()
    def pay(state, ctx):
        raise NotPerformed("declined")

    @flow.pure()
    def undo(state, ctx):
        return Patch()

    flow.chain(START, pay, END)
    flow.fallback(pay, error=undo)
    flow.chain(undo, FAIL)
    assert run(flow).reason == "The flow leads from undo, the fallback of pay, to FAIL."


def test_retrying_a_thread_does_not_repeat_an_effect_that_was_given_up():
    case = around("non_idempotent", DOWN, fallback=False)
    thread = run(case.flow)
    thread.settle("give_up")
    assert thread.status == "failed"
    retry_thread(thread.id, by=BEN, reason="try")
    work()
    assert (thread.status, len(case.keys)) == (HELD, 1)


def test_run_again_needs_an_acknowledgement_while_the_worker_is_silent_and_a_late_success_raises_the_alarm():
    case = around("non_idempotent")
    thread = start(case.flow)
    sleeper = thread.claim(case.flow)
    pass_time(seconds=31)
    with pytest.raises(Refused, match="may still be alive"):
        thread.settle("run_again")
    thread.settle("run_again", acknowledged=True)
    assert not thread.events("effect.alarm")
    sleeper.perform().commit()
    assert [event.data for event in thread.events("effect.alarm")] == [{"step": 1, "node": "act", "after": "run_again"}]


def test_a_late_success_informs_the_admin_and_settles_nothing():
    case = around("non_idempotent")
    thread = start(case.flow)
    sleeper = thread.claim(case.flow).perform()
    pass_time(seconds=31)
    sleeper.commit()
    assert (thread.status, "receipt" in thread.state) == (HELD, False)
    with pytest.raises(Refused, match="reported success"):
        thread.settle("run_again")


@pytest.mark.django_db(transaction=True)
def test_of_two_admins_at_once_one_settles():
    thread = run(around("non_idempotent", DOWN).flow)
    held = thread.events("effect.unknown")[0].seq

    def answering(answer):
        return lambda: settle_effect(thread.id, held, by=ADA, authenticated="password", answer=answer, reason="seen")

    results = in_parallel(answering("run_again"), answering("give_up"))
    assert sum(isinstance(result, Refused) for result in results) == len(thread.events("effect.settled")) == 1


def test_a_cancel_waits_for_a_payment_under_way_and_starts_nothing_after_it():
    case = around("non_idempotent")
    thread = start(case.flow)
    payer = thread.claim(case.flow)
    cancel_thread(thread.id, by=BEN, reason="duplicate")
    assert (thread.status, thread.cause) == ("running", "ending")
    payer.perform().commit()
    work()
    assert (thread.status, thread.reason, thread.path) == ("cancelled", "Cancelled by ben: duplicate", ["act"])


@pytest.mark.parametrize("kind", ["idempotent", "non_idempotent"])
@pytest.mark.parametrize("answer", ["happened", "run_again", "give_up"])
def test_a_cancel_hides_no_unknown_outcome(kind, answer):
    case = around(kind, DOWN)
    thread = start(case.flow)
    work(skip_backoffs=False)
    cancel_thread(thread.id, by=BEN, reason="duplicate")
    work()
    assert thread.status == HELD
    assert thread.reason.endswith(f"The thread then ends as cancelled. Cancelled by {BEN}: duplicate")
    thread.settle(answer)
    assert (thread.status, len(case.keys), thread.path) == ("cancelled", 1, ["act"])


def test_a_cancel_does_not_wait_for_a_node_without_effects():
    case = around("recorded")
    thread = start(case.flow)
    worker = thread.claim(case.flow)
    cancel_thread(thread.id, by=BEN, reason="duplicate")
    worker.perform().commit()
    assert (thread.status, "receipt" in thread.state) == ("cancelled", False)
    with pytest.raises(Refused, match="already cancelled"):
        cancel_thread(thread.id, by=ADA, reason="again")


@pytest.mark.django_db(transaction=True)
def test_a_pause_stops_a_thread_in_mid_drive_until_it_is_resumed():
    case = around("pure", lambda: pause_flow("around", by=ADA, reason="incident"))
    thread = start(case.flow)
    drive_thread(thread.id)
    assert (thread.status, thread.cause, thread.path) == ("running", "paused", ["act"])
    resume_flow("around", by=BEN, reason="over")
    work()
    acts = Event.objects.filter(chain=INSTALLATION, kind__startswith="flow.").order_by("seq")
    assert [(act.kind, act.actor_name) for act in acts] == [("flow.paused", "ada"), ("flow.resumed", "ben")]
    assert thread.status == "completed"


def test_after_a_restore_an_effect_waits_for_an_admin():
    case = around("non_idempotent")
    thread = start(case.flow)
    change(thread.id, lambda run: mark_restored(run, by=ADA))
    work()
    assert (thread.status, case.keys) == (HELD, [])
    thread.settle("run_again")
    assert (thread.status, len(case.keys)) == ("completed", 1)
