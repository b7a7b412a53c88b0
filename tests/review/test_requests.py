import pytest
from django.contrib.auth import get_user_model
from django.db import IntegrityError, transaction
from pytest_django.asserts import assertContains, assertNotContains

from review.actions import NotAllowed, decide
from review.models import Decision
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import Refunds, answer, moved_on
from workflow.machine.enums import Actor
from workflow.models import Event
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring


def test_the_page_shows_the_draft_its_evidence_and_what_approval_sets_off(refunds, rita):
    request = refunds.waiting()
    assertContains(rita.get("/review/"), f"/review/{request.id}/")
    page = rita.get(f"/review/{request.id}/")
    for shown in ("Draft 1 for a double charge", "$20.00", "fees.md", "Within policy", "<b>Pay</b>"):
        assertContains(page, shown)
    assert page.context["shown_digest"] == request.manifest_digest


@pytest.mark.parametrize("htmx", [False, True])
def test_an_approval_is_signed_with_who_and_how_and_pays_once(refunds, person, client, htmx):
    request, user = refunds.waiting(), person("rita", "reviewer")
    client.post("/accounts/login/", {"login": "rita", "password": PASSWORD})
    assert answer(client, request, "approved", htmx=htmx).status_code == (200 if htmx else 302)

    event = Event.objects.get(chain=request.thread_id, seq=request.decisions.get().seq)
    signed = verified_statement(event.data["envelope"], keyring().trusted)
    expected = {"actor": f"user:{user.pk}", "authenticated": "password", "manifest": request.manifest_digest}
    assert expected.items() <= signed.items()
    assert moved_on(request.thread_id) is None
    assert refunds.paid == refunds.drafts
    assertContains(client.get("/review/"), "Nothing waits for you")
    assertContains(client.get("/review/?show=closed"), "Approved")


@pytest.mark.parametrize(("outcome", "amount"), [("changes", 20), ("rejected", 20), ("approved", 500)])
def test_some_answers_need_a_comment(refunds, rita, outcome, amount):
    request = refunds.waiting(amount_usd=amount)
    assertContains(answer(rita, request, outcome, " \r\n"), "needs a comment", status_code=422)
    assert not Decision.objects.exists()
    assert answer(rita, request, outcome, "Because").status_code == 302


@pytest.mark.parametrize("outcome", ["", "expired", "edited", "APPROVED"])
def test_an_answer_that_was_not_offered_is_refused_and_the_comment_kept(refunds, rita, outcome):
    assertContains(answer(rita, refunds.waiting(), outcome, "my <words>"), "my &lt;words&gt;", status_code=422)
    assert not Decision.objects.exists()


def test_the_next_round_shows_the_comment_that_caused_it(refunds, rita, rob):
    first = refunds.waiting()
    answer(rita, first, "changes", "Be warmer\x00")
    page = rob.get(f"/review/{moved_on(first.thread_id).id}/")
    for shown in ("Draft 2", "round 2", "Be warmer", "U+0000"):
        assertContains(page, shown)
    assertContains(rob.get(f"/review/{first.id}/"), "Draft 1")


def test_a_gate_that_names_another_role_is_for_that_role_alone(transactional_db, rita, person, client_of):
    finance, manager = Refunds(role="finance"), client_of(person("fay", "finance"))
    assertContains(manager.get("/", follow=True), "Nothing waits for you")
    request = finance.waiting()
    assertNotContains(rita.get("/review/"), str(request.id))
    assert rita.get(f"/review/{request.id}/").status_code == 403
    assert rita.get(f"/review/{request.id}/standing/").status_code == 403
    assert answer(rita, request, "approved").status_code == 403
    assert answer(manager, request, "approved").status_code == 302


@pytest.mark.parametrize("lost", ["role", "account"])
def test_role_and_account_are_checked_at_the_moment_of_deciding(refunds, person, lost):
    request, user = refunds.waiting(), person("rita", "reviewer")
    if lost == "role":
        user.groups.clear()
    else:
        get_user_model().objects.update(is_active=False)
    with pytest.raises(NotAllowed):
        decide(request, by=user, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
    assert not Decision.objects.exists()


def test_a_quorum_takes_different_people(transactional_db, rita, rob):
    two = Refunds(quorum=2)
    request = two.waiting()
    voted = answer(rita, request, "approved", htmx=True)
    assertContains(voted, "1 of 2 approvals")
    assertNotContains(voted, "<textarea")
    assertContains(answer(rita, request, "approved"), "already approved", status_code=422)
    assert moved_on(request.thread_id) == request
    answer(rob, request, "approved")
    moved_on(request.thread_id)
    assert len(two.paid) == 1


def test_whoever_started_a_thread_is_told_why_they_cannot_approve_it(transactional_db, person, client_of):
    user = person("ada", "operator", "reviewer")
    request = Refunds(independent=True).waiting(by=Actor.of(user))
    assertContains(answer(client_of(user), request, "approved"), "You started this thread", status_code=422)


def test_the_database_allows_one_final_decision(refunds, rita):
    answer(rita, refunds.waiting(), "approved")
    second = Decision.objects.get()
    second.pk, second.seq = None, second.seq + 1
    with pytest.raises(IntegrityError), transaction.atomic():
        second.save()
