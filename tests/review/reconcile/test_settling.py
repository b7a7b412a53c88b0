import pytest
from django.contrib.auth.models import User

from review.models import Alarm, UnknownOutcome
from review.reconcile import actions
from tests.harness import ADA, in_parallel, pass_time, run, start, work
from tests.workflow.machine.effects import around
from workflow.actions import cancel_thread, retry_thread
from workflow.errors import Refused
from workflow.machine.reasons import Code
from workflow.machine.steps import Failed, Fault
from workflow.runtime.registry import forget_added_flows
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring

GIVE_UP = {"_answer": "give_up", "_reason": "Nobody knows"}
RUN_AGAIN = {"_answer": "run_again", "_reason": "Not in the ledger", "_acknowledged": "on"}


def test_an_answer_is_signed_in_the_admins_name(shop, admin):
    lost = shop.lose()
    assert admin.post(lost.url, RUN_AGAIN).status_code == 302

    statement = verified_statement(lost.thread.events("effect.settled")[0].data["envelope"], keyring().trusted)
    assert [statement[name] for name in ("actor_name", "answer", "acknowledged")] == ["alma", "run_again", True]
    assert "Not in the ledger" in admin.get(f"/threads/{lost.thread.id}/").text
    assert "Did not happen" in admin.get("/reconcile/?show=settled").text


@pytest.mark.parametrize(
    "posted",
    [
        {"_reason": "No answer"},
        GIVE_UP | {"_answer": "probe"},
        GIVE_UP | {"_reason": "  "},
        {"_answer": "run_again", "_reason": "Unacknowledged"},
        {"_answer": "happened", "_reason": "Seen", "receipt": "R", "warning": "w", "fees_usd": "a lot"},
    ],
)
def test_a_bad_answer_changes_nothing_and_loses_no_text(shop, admin, posted):
    lost = shop.lose()
    seq = lost.thread.seq
    response = admin.post(lost.url, posted)
    assert (response.status_code, lost.thread.seq) == (422, seq)
    assert posted["_reason"] in response.text


def test_a_success_that_came_after_the_page_was_drawn_must_be_seen_and_fills_the_form(shop, admin):
    lost = shop.lose()
    lost.worker.perform().commit()

    response = admin.post(lost.url, RUN_AGAIN | {"_late_results": "0"})

    assert (response.status_code, lost.thread.status) == (409, "waiting_for_reconciliation")
    assert "running it again repeats it" in response.text
    parts = {part.name: part for part in response.context["form"].parts}
    assert (parts["receipt"].form["receipt"].value(), parts["lines"].form["lines.0.sku"].value()) == ("R-1", "tea")
    assert parts["warning"].unchanged


def test_of_two_admins_at_once_one_settles_and_the_other_is_told_who(shop, person):
    lost = shop.lose()

    def give_up(admin):
        doubt = UnknownOutcome.objects.get()
        return lambda: actions.settle(doubt, by=admin, authenticated="password", answer="give_up", reason="Lost")

    results = in_parallel(give_up(person("alma", "admin")), give_up(person("arno", "admin")))

    (refusal,) = filter(None, results)
    assert str(refusal) == f"{UnknownOutcome.objects.get().actor_name} already gave it up, and that stands."
    assert len(lost.thread.events("effect.settled")) == 1


def test_no_other_role_may_settle(shop, person):
    lost = shop.lose()
    user = person("otto", "operator", "reviewer", "auditor")
    with pytest.raises(Refused, match="role admin"):
        actions.settle(lost.doubt, by=user, authenticated="password", answer="give_up", reason="Lost")


def test_asking_the_probe_again_settles_what_it_finds(shop, admin):
    lost = shop.lose()
    shop.ledger[lost.doubt.key] = "R-9"
    admin.post(f"{lost.url}probe/")
    work()

    assert (lost.thread.status, lost.thread.state["receipt"]) == ("completed", "R-9")
    assert "Found by its probe" in admin.get(lost.url).text
    assert "The probe already found the effect" in admin.post(lost.url, GIVE_UP).text


def test_a_cancel_leaves_the_effect_in_the_queue(shop, admin):
    lost = shop.lose()
    cancel_thread(lost.thread.id, by=ADA, reason="Ordered twice")
    assert lost.url in admin.get("/reconcile/").text
    assert "ending as cancelled" in admin.get(lost.url).text

    admin.post(lost.url, RUN_AGAIN)
    work()
    assert (lost.thread.status, shop.paid) == ("cancelled", [])


def test_a_retry_after_giving_up_is_a_new_unknown_outcome(transactional_db, admin):
    thread = run(around("non_idempotent", RuntimeError("<script>reset</script>"), fallback=False).flow)
    url = f"/reconcile/{UnknownOutcome.objects.get().id}/"
    assert "&lt;script&gt;reset" in admin.get(url).text
    admin.post(url, GIVE_UP)
    assert thread.status == "failed"

    retry_thread(thread.id, by=ADA, reason="Look again")
    assert list(UnknownOutcome.objects.order_by("seq").values_list("answer", flat=True)) == ["give_up", ""]


def test_a_late_success_of_an_earlier_idempotent_attempt_sounds_the_alarm_for_every_reader(admin, person, client_of):
    flow = around("idempotent", attempts=2).flow
    thread, workers = start(flow), []
    for _ in range(2):
        workers.append(thread.claim(flow))
        pass_time(minutes=1)
    thread.settle("give_up")

    workers[0].perform().commit()

    assert "Act happened after all" in client_of(person("otto", "operator")).get(f"/threads/{thread.id}/").text
    doubt, alma = UnknownOutcome.objects.get(), User.objects.get(username="alma")
    assert admin.post(f"/reconcile/{doubt.id}/alarm/", {"_reason": ""}).status_code == 422
    actions.clear_alarms(doubt, by=alma, reason="Refunded")
    assert not Alarm.objects.sounding().exists()
    assert (thread.events()[-1].kind, thread.events()[-1].actor_name) == ("effect.alarm_cleared", "alma")


def test_without_the_flows_code_only_the_output_cannot_be_given(shop, admin):
    lost = shop.lose()
    forget_added_flows()

    assert "needs the code of order version 1" in admin.get(lost.url).text
    assert admin.post(lost.url, {"_answer": "happened", "_reason": "Seen"}).status_code == 422
    assert admin.post(lost.url, GIVE_UP).status_code == 302


def test_a_late_failure_is_explained_and_no_page_shows_a_stored_code(shop, admin):
    lost = shop.lose()
    lost.worker.result = Failed(Fault.ERROR, Code.RAISED("OSError"), "no line")
    lost.worker.commit()
    assert "raised OSError: no line" in admin.get(lost.url).text
    thread, step = f"/threads/{lost.thread.id}/", lost.thread.steps()[-1].number
    for url in (lost.url, "/reconcile/", "/", thread, f"{thread}steps/{step}/"):
        text = admin.get(url).text
        assert ("lost its worker" in text, "[&quot;" in text) == (True, False), url
