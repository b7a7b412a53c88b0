"""The queue's order, its filters, and who is on what."""

from datetime import timedelta
from functools import partial

import pytest
from django.contrib.auth import get_user_model
from pytest_django.asserts import assertContains, assertNotContains

from review.actions import raise_expiring
from review.models import ReviewRequest
from tests.harness import in_parallel, pass_time
from tests.workflow.web.refunds import Refunds, answer
from vidima import Risk
from workflow.machine.enums import Actor


def listed(client, **query):
    return [row.preview for row in client.get("/review/", query).context["rows"]]


def holder(request):
    return str(ReviewRequest.objects.get(id=request.id).holder)


def page_of(request):
    return f"/review/{request.id}/"


def test_the_order_is_by_worth_and_a_request_without_a_risk_stands_at_break_even(ranked, refunds, rita):
    for name, amount in [("slight", 2), ("grave", 90), ("middling", 30)]:
        ranked.waiting(name, amount_usd=amount)
    refunds.waiting("unknown")
    assert listed(rita) == ["grave", "middling", "unknown", "slight"]
    for words in ("Worth 9\u00d7 a review", "10% chance of $90.00 harm", "Worth 0.2\u00d7", "No estimate"):
        assertContains(rita.get("/review/"), words)


def test_even_a_request_worth_nothing_passes_newcomers_in_time(ranked, rita):
    Refunds(risk=lambda claim: Risk(p_error=0, harm_usd="0", review_usd="1")).waiting("old")
    pass_time(days=9)
    ranked.waiting("ninth day", amount_usd=90)
    pass_time(days=1)
    ranked.waiting("tenth day", amount_usd=90)
    assert listed(rita) == ["ninth day", "old", "tenth day"]


def test_requests_rise_in_the_last_quarter_of_their_time_the_soonest_first(ranked, rita):
    Refunds("slow", expires_after=timedelta(minutes=110)).waiting("later")
    Refunds("quick", expires_after=timedelta(minutes=100)).waiting("sooner")
    ranked.waiting("grave", amount_usd=100)
    for minutes, order in [(74, ["grave", "later", "sooner"]), (10, ["sooner", "later", "grave"])]:
        pass_time(minutes=minutes)
        raise_expiring()
        assert listed(rita) == order
    assert listed(rita, show="expiring") == ["sooner", "later"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"q": "MÜNCHEN  cafe"}, ["Café in München"]),
        ({"q": "draft 100%"}, ["100% wrong"]),
        ({"q": "%"}, ["100% wrong"]),
        ({"q": "\x00", "gate": "\x00"}, []),
        ({"gate": "ranked/sign_off"}, ["100% wrong"]),
        ({"only": "against_policy"}, ["100% wrong"]),
        ({"only": "later_round"}, []),
        ({"only": "nonsense", "show": "nonsense", "after": "nonsense"}, ["100% wrong", "Café in München"]),
    ],
)
def test_search_and_filters(refunds, ranked, rita, query, found):
    refunds.waiting("Café in München")
    ranked.waiting("100% wrong", amount_usd=500)
    assert listed(rita, **query) == found


def test_search_finds_a_thread_by_its_id_and_nothing_of_another_role(refunds, rita):
    mine, theirs = refunds.waiting("mine"), Refunds("money", role="finance").waiting("theirs")
    assert listed(rita, q=str(mine.thread_id)[:8]) == ["mine"]
    assert listed(rita, q="theirs") == []
    for action in ("claim", "next", "edit", "challenge"):
        assert rita.post(f"{page_of(theirs)}{action}/").status_code == 403


def test_a_claim_is_shown_to_others_can_be_taken_over_and_lapses(refunds, rita, rob):
    request = refunds.waiting()
    claim = f"{page_of(request)}claim/"
    rita.post(claim)
    assert (listed(rita, show="mine"), listed(rob, show="mine")) == (["a double charge"], [])
    assert listed(rob, only="unclaimed") == []
    assertContains(rob.post(claim, follow=True), "rita has claimed this request")
    rob.post(claim, {"release": ""})
    assert holder(request) == "rita"

    rob.post(claim, {"from": get_user_model().objects.get(username="rita").pk})
    assert holder(request) == "rob"
    rob.post(claim, {"release": ""})
    assert listed(rob, only="unclaimed") == ["a double charge"]
    rita.post(claim)
    pass_time(hours=9)
    assert holder(request) == "None"


def test_a_request_is_handed_only_to_someone_with_its_role(refunds, rita, rob, person):
    request = refunds.waiting()
    person("otto", "operator")
    assertContains(rita.post(f"{page_of(request)}claim/", {"to": "otto"}, follow=True), "Choose someone who has")
    rita.post(f"{page_of(request)}claim/", {"to": "rob"})
    assert listed(rob, show="mine") == ["a double charge"]


def test_two_people_who_take_the_next_at_once_get_different_requests(refunds, rita, rob):
    requests = [refunds.waiting() for _ in range(2)]
    taken = in_parallel(partial(rita.post, "/review/next/"), partial(rob.post, "/review/next/"))
    assert {response.url for response in taken} == set(map(page_of, requests))


def test_next_stays_within_the_filters_and_a_skipped_request_stays_away_for_an_hour(ranked, rita):
    first, _, last = (ranked.waiting(text, amount_usd=usd) for text, usd in [("fee", 90), ("card", 50), ("fee", 9)])
    assert rita.post("/review/next/?q=fee").url == f"{page_of(first)}?q=fee"
    assert rita.post(f"{page_of(first)}next/?q=fee").url == f"{page_of(last)}?q=fee"
    assert (holder(first), holder(last)) == ("None", "rita")
    form = {"outcome": "approved", "manifest_digest": last.manifest_digest, "go_on": "on"}
    assert rita.post(f"{page_of(last)}?q=fee", form).url == f"{page_of(last)}?q=fee#decision"
    assertContains(rita.post("/review/next/?q=fee", follow=True), "Open one that you skipped")
    pass_time(minutes=61)
    assert rita.post("/review/next/?q=fee").url == f"{page_of(first)}?q=fee"


def test_next_passes_over_what_one_may_not_approve(transactional_db, rita, rob):
    two = Refunds(quorum=2, independent=True)
    own = two.waiting(by=Actor.of(get_user_model().objects.get(username="rita")))
    voted = two.waiting()
    rita.post(f"{page_of(voted)}claim/")
    answer(rita, voted, "approved")
    assert rita.post("/review/next/").url == "/review/"
    assertContains(rita.get(page_of(own)), "You started this thread, so someone else must approve")
    assertNotContains(rob.get(page_of(voted)), "has claimed")
