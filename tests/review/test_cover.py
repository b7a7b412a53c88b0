"""A request is held only by someone who can approve it, and admins see those that nobody can."""

from datetime import timedelta

import pytest
from django.contrib.auth import get_user_model
from pytest_django.asserts import assertContains, assertNotContains

from review.accounts.actions import set_active, set_roles
from review.claims import check_approvers
from review.models import Absence, ReviewRequest
from review.notifications import send_notices
from tests.harness import pass_time
from tests.workflow.web.refunds import Refunds, answer, moved_on
from vidima import END, START, Flow, Input, Patch, State
from workflow.actions import start_thread
from workflow.machine.enums import PROGRAM, Actor
from workflow.models import Event
from workflow.runtime.registry import add_flow
from workflow.store import clock

pytestmark = pytest.mark.django_db(transaction=True)


def user(name):
    return get_user_model().objects.get(username=name)


def holder(request):
    return str(ReviewRequest.objects.get(id=request.id).holder)


def claim(client, request, **form):
    return client.post(f"/review/{request.id}/claim/", form, follow=True)


def go_away(client, cover="", days=3, at="/review/away/"):
    form = {"back_on": (clock.now() + timedelta(days=days)).date(), "cover": cover and user(cover).pk}
    return client.post(at, form, follow=True)


def mailed(mailoutbox):
    mailoutbox.clear()
    pass_time(minutes=3)
    send_notices()
    return {mail.to[0].partition("@")[0]: mail.subject for mail in mailoutbox}


def test_a_cover_gets_what_they_can_approve_and_the_absence_is_on_record(rita, rob, mailoutbox):
    flow = Refunds(independent=True)
    plain, robs_own, later = flow.waiting(), flow.waiting(by=Actor.of(user("rob"))), flow.waiting()
    claim(rita, plain), claim(rita, robs_own)
    assertContains(go_away(rita, "rob"), "as cover")
    assert (holder(plain), holder(robs_own)) == ("rob", "None")
    assertContains(rob.get("/review/"), "you are the cover")
    assert mailed(mailoutbox) == {"rob": "Vidima: 1 request was handed to you, 3 requests wait for review"}

    assertContains(claim(rob, later, to="rita"), "to rob")
    assertContains(claim(rita, robs_own), "while away")
    assertContains(rita.post("/review/next/", follow=True), "End your absence")
    rita.post("/review/away/", {"back": ""})
    claim(rita, robs_own)
    assert holder(robs_own) == "rita"

    went, came = Event.objects.filter(kind__in=["account.away", "account.back"]).order_by("seq")
    me, cover = Actor.of(user("rita")).id, Actor.of(user("rob")).id
    assert (went.actor, went.data["account"], went.data["cover"], came.data) == (me, me, cover, {"account": me})


def test_an_absence_needs_a_fit_cover_and_ends_by_itself(rita, rob, person, client_of):
    person("otto", "operator")
    admin = client_of(person("ada", "admin"))
    assertContains(go_away(rita, "otto"), "Select a valid choice", status_code=422)
    for days in (0, 400):
        assertContains(go_away(rita, days=days), "within a year", status_code=422)
    assert go_away(rita, at="/review/away/rob/").status_code == 403
    go_away(admin, at="/review/away/rob/")
    assert Event.objects.get(kind="account.away").actor_name == "ada"
    assertContains(go_away(rita, "rob"), "rob is away too", status_code=422)
    pass_time(days=3)
    assert not Absence.objects.current().exists()


def test_nobody_gets_a_request_that_they_cannot_approve(rita, rob):
    robs_own = Refunds(independent=True).waiting(by=Actor.of(user("rob")))
    assertNotContains(rita.get(f"/review/{robs_own.id}/"), "Hand this request to")
    assertContains(claim(rita, robs_own, to="rob"), "rob started this thread")
    assertContains(claim(rob, robs_own), "so you cannot claim")

    voted = Refunds("two", quorum=2).waiting()
    answer(rob, voted, "approved")
    assertContains(claim(rita, voted, to="rob"), "Choose someone else")

    signed = Refunds("signed", passkey=True).waiting()
    assertContains(claim(rita, signed, to="rob"), "without a passkey")
    assert rob.post("/review/next/").url == "/review/"
    assert {holder(each) for each in (robs_own, voted, signed)} == {"None"}


@pytest.mark.parametrize(
    "change", [lambda rob: set_roles(rob, [], by=PROGRAM), lambda rob: set_active(rob, False, by=PROGRAM)]
)
def test_a_claim_ends_when_its_holder_can_no_longer_approve(refunds, rita, rob, change):
    lost, kept = refunds.waiting(), refunds.waiting()
    claim(rob, lost), claim(rita, kept)
    change(user("rob"))
    check_approvers()
    assert (holder(lost), holder(kept)) == ("None", "rita")


def test_admins_see_what_nobody_can_approve_until_somebody_can(refunds, rita, person, client_of, mailoutbox):
    admin = client_of(person("ada", "admin", email="ada@example.test"))
    refunds.waiting()
    check_approvers()
    assertNotContains(admin.get("/"), "No approver")

    Refunds("legal", role="counsel").waiting()
    Refunds("own", independent=True).waiting(by=Actor.of(user("rita")))
    Refunds("two", quorum=2).waiting()
    Refunds("signed", passkey=True).waiting()
    check_approvers(), check_approvers()
    assertContains(admin.get("/"), "No approver")
    for why in ("which nobody has", "started this thread", "needs 2 approvals", "without a passkey"):
        assertContains(admin.get("/review/unapprovable/"), why)
    assert mailed(mailoutbox)["ada"] == "Vidima: 4 requests have nobody who can approve them"

    person("cleo", "counsel", "reviewer")
    check_approvers()
    assert [each.flow for each in ReviewRequest.objects.unapprovable()] == ["signed"]
    assert mailed(mailoutbox) == {}

    go_away(rita)
    check_approvers()
    assert {each.flow for each in ReviewRequest.objects.unapprovable()} == {"signed", "two"}


def test_an_approval_at_one_gate_bars_its_author_at_the_other(rita):
    class Payment(State):
        amount: Input[int]

    flow = Flow("four_eyes", Payment)
    first, second = (flow.gate(name, subject=Payment.amount) for name in ("first", "second"))

    @flow.non_idempotent(approval=first & second)
    def pay(payment, ctx, amount):
        return Patch()

    flow.chain(START, first)
    flow.outcomes(first, approved=second, rejected=END)
    flow.outcomes(second, approved=pay, rejected=END)
    flow.chain(pay, END)
    add_flow(flow)
    request = moved_on(start_thread(flow, {"amount": 5}, by=PROGRAM).id)
    answer(rita, request, "approved")
    request = moved_on(request.thread_id)
    assert rita.post("/review/next/").url == "/review/"
    check_approvers()
    assert ReviewRequest.objects.unapprovable().get() == request
