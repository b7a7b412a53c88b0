"""An answer reaches only its own question, and what was approved is what runs."""

import re

from django.utils import timezone
from pytest_django.asserts import assertContains, assertNotContains

from review.models import Decision, ReviewRequest
from tests.workflow.web.refunds import answer, moved_on
from vidima import END, START, Flow, Input, Patch, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM
from workflow.models import Blob, Step, Thread
from workflow.runtime.registry import add_flow


class Contract(State):
    text: Input[str]


def test_the_form_of_an_earlier_round_decides_nothing(refunds, rita):
    first = refunds.waiting()
    answer(rita, first, "changes", "Again")
    second = moved_on(first.thread_id)

    assertContains(answer(rita, first, "approved"), "You already requested changes", status_code=409)
    assertContains(answer(rita, second, "approved", digest=first.manifest_digest), "Read it again", status_code=422)
    assert moved_on(first.thread_id) == second
    assert refunds.paid == []

    answer(rita, second, "approved")
    moved_on(first.thread_id)
    assert [offer.text for offer in refunds.paid] == ["Draft 2 for a double charge"]
    assert len(refunds.drafts) == 2


def test_the_digest_of_a_like_request_in_another_thread_is_refused(refunds, rita):
    mine, other = refunds.waiting(), refunds.waiting()
    assert answer(rita, mine, "approved", digest=other.manifest_digest).status_code == 422
    assert ReviewRequest.objects.waiting().count() == 2


def test_of_two_waiting_branches_only_the_answered_one_moves(transactional_db, rita):
    flow = Flow("contract", Contract)
    legal, money = flow.gate("legal", subject=Contract.text), flow.gate("money", subject=Contract.text)

    @flow.pure()
    def prepare(contract, ctx):
        return Patch()

    @flow.pure()
    def file(contract, ctx):
        return Patch()

    flow.chain(START, prepare)
    flow.fork(prepare, to=[legal, money], join=file)
    flow.outcomes(legal, approved=file, rejected=END)
    flow.outcomes(money, approved=file, rejected=END)
    flow.chain(file, END)
    add_flow(flow)
    thread_id = start_thread(flow, {"text": "terms"}, by=PROGRAM).id
    moved_on(thread_id)
    earlier, later = ReviewRequest.objects.order_by("seq")

    assertNotContains(rita.get(f"/review/{later.id}/"), 'value="changes"')
    answer(rita, later, "approved")
    assert moved_on(thread_id) == earlier
    assert Thread.objects.get().current_nodes == [earlier.gate]
    assert not Step.objects.filter(node="file").exists()


def test_opening_every_link_decides_nothing(refunds, rita):
    request = refunds.waiting()
    url = f"/review/{request.id}/"
    links = re.findall(r'(?:href|action|hx-get|hx-post)="(/review[^"]*)"', rita.get(url).text)
    for link in (*links, f"{url}?outcome=approved&manifest_digest={request.manifest_digest}"):
        assert rita.get(link).status_code in (200, 405)
    assert not Decision.objects.exists()
    assert ReviewRequest.objects.get().claimant is None

    answer(rita, request, "rejected", "No")
    assert moved_on(request.thread_id) is None
    assert refunds.paid == []


def test_a_draft_altered_in_the_database_is_neither_shown_nor_approved(refunds, rita):
    request = refunds.waiting()
    Blob.objects.filter(digest=request.manifest.subject.ref).update(body=b'{"text":"forged","refund_usd":"9"}')
    page = rita.get(f"/review/{request.id}/")
    assertContains(page, "has been altered")
    assertNotContains(page, "forged")
    assertContains(answer(rita, request, "approved"), "This cannot be approved", status_code=422)
    assert answer(rita, request, "rejected", "Tampered with").status_code == 302


def test_a_request_row_that_was_made_to_show_something_else_cannot_be_approved(refunds, rita):
    request = refunds.waiting(amount_usd=90)
    ReviewRequest.objects.update(manifest_data=request.manifest_data | {"unlocks": []})
    assertContains(rita.get(f"/review/{request.id}/"), "manifest has been altered")

    ReviewRequest.objects.update(manifest_digest=ReviewRequest.objects.get().manifest.digest)
    shown = rita.get(f"/review/{request.id}/").context["shown_digest"]
    assert answer(rita, request, "approved", digest=shown).status_code == 422


def test_a_draft_altered_after_approval_is_not_paid_and_the_thread_says_why(refunds, rita, person, client_of):
    request = refunds.waiting()
    answer(rita, request, "approved")
    Blob.objects.filter(digest=request.manifest.subject.ref).update(body=b'{"text":"forged","refund_usd":"9"}')
    moved_on(request.thread_id)
    assert refunds.paid == []
    assertContains(client_of(person("ada", "auditor")).get(f"/threads/{request.thread_id}/"), "has been altered")


def test_an_approval_inserted_as_a_row_pays_nothing(refunds):
    request, now = refunds.waiting(), timezone.now()
    request.decisions.create(seq=99, outcome="approved", final=True, actor="user:1", decided_at=now)
    ReviewRequest.objects.update(status="approved", closed_at=now)
    moved_on(request.thread_id)
    assert refunds.paid == []
