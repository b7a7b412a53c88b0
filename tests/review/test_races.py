"""A race has one winner, and the loser is told. Each runner has a database connection of its own."""

from datetime import timedelta
from functools import partial

import pytest
from django.utils import timezone
from pytest_django.asserts import assertContains, assertNotContains

from tests.harness import in_parallel, pass_time
from tests.workflow.web.refunds import Refunds, answer, moved_on
from workflow.actions import cancel_thread
from workflow.machine.enums import PROGRAM
from workflow.models import Branch, Event, Thread

ROUNDS = 5


def cancel(request):
    cancel_thread(request.thread_id, by=PROGRAM, reason="The customer left")


@pytest.mark.parametrize("htmx", [False, True])
def test_approve_against_reject(refunds, rita, rob, htmx):
    for _ in range(ROUNDS):
        request, paid_before = refunds.waiting(), len(refunds.paid)
        approval, rejection = in_parallel(
            partial(answer, rita, request, "approved", "Yes", htmx=htmx),
            partial(answer, rob, request, "rejected", "No", htmx=htmx),
        )
        approved = request.decisions.get().outcome == "approved"
        winner, loser = (approval, rejection) if approved else (rejection, approval)
        assert winner.status_code == (200 if htmx else 302)
        assertContains(loser, "rita approved first" if approved else "rob rejected first", status_code=409)
        assertNotContains(loser, "<textarea", status_code=409)
        assert Event.objects.filter(chain=request.thread_id, kind="gate.decided").count() == 1
        moved_on(request.thread_id)
        assert len(refunds.paid) - paid_before == approved


def test_a_double_click(refunds, person, client_of):
    request, user = refunds.waiting(), person("rita", "reviewer")
    clicks = [partial(answer, client, request, "approved") for client in map(client_of, [user, user])]
    first, second = sorted(in_parallel(*clicks), key=lambda response: response.status_code)
    assert first.status_code == 302
    assertContains(second, "You already approved", status_code=409)
    moved_on(request.thread_id)
    assert len(refunds.paid) == 1


def test_approve_against_cancel(refunds, rita):
    for _ in range(ROUNDS):
        request = refunds.waiting()
        response, _ = in_parallel(partial(answer, rita, request, "approved"), partial(cancel, request))
        request.refresh_from_db()
        assert (response.status_code, request.status) in [(302, "approved"), (409, "withdrawn")]
        moved_on(request.thread_id)
        assert Thread.objects.get(id=request.thread_id).status == "cancelled"
    assert refunds.paid == []


def test_whoever_answers_after_a_cancel_is_told_why_it_was_withdrawn(refunds, rita):
    request = refunds.waiting()
    cancel(request)
    response = answer(rita, request, "approved", "Looks right")
    for shown in ("was withdrawn", "The customer left", "Looks right"):
        assertContains(response, shown, status_code=409)


def test_an_answer_past_the_deadline_loses_though_nothing_has_swept_yet(transactional_db, rita):
    expiring = Refunds(expires_after=timedelta(hours=1))
    request = expiring.waiting()
    Branch.objects.update(due_at=timezone.now() - timedelta(seconds=1))
    assertContains(answer(rita, request, "approved"), "has expired", status_code=409)
    pass_time(seconds=1)
    assertContains(answer(rita, request, "approved"), "has expired", status_code=409)
    assert (request.decisions.get().outcome, expiring.paid) == ("expired", [])


def test_approve_against_expiry(transactional_db, rita):
    expiring = Refunds(expires_after=timedelta(hours=1))
    for _ in range(ROUNDS):
        request, paid_before = expiring.waiting(), len(expiring.paid)
        response, _ = in_parallel(partial(answer, rita, request, "approved"), partial(pass_time, hours=2))
        outcome = request.decisions.get().outcome
        assert (response.status_code, outcome) in [(302, "approved"), (409, "expired")]
        moved_on(request.thread_id)
        assert len(expiring.paid) - paid_before == (outcome == "approved")


def test_the_last_two_votes_of_a_quorum_make_one_transition(transactional_db, rita, rob):
    two = Refunds(quorum=2)
    request = two.waiting()
    in_parallel(partial(answer, rita, request, "approved"), partial(answer, rob, request, "approved"))
    assert [decision.final for decision in request.decisions.all()] == [False, True]
    moved_on(request.thread_id)
    assert len(two.paid) == 1
