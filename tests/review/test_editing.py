"""Edit, see it checked again, then approve."""

from functools import partial

import pytest
from pytest_django.asserts import assertContains, assertNotContains

from review.evidence import differences
from review.models import Decision, ReviewRequest
from tests.harness import in_parallel, run
from tests.review.test_gate_rules import by_size
from tests.workflow.machine.refunds import refunds as rechecked_refunds
from tests.workflow.web.refunds import Refunds, answer, moved_on

pytestmark = pytest.mark.django_db(transaction=True)


def edit(client, request, **fields):
    return client.post(f"/review/{request.id}/edit/", {"_digest": request.manifest_digest, **fields})


def test_an_edit_from_500_to_50_is_checked_again_shown_and_paid_once(rita):
    case = rechecked_refunds()
    first = moved_on(run(case.flow, text="x").id)
    assertContains(rita.get(f"/review/{first.id}/edit/"), 'value="500"')
    waiting = edit(rita, first, amount="50", _comment="A typo").url
    assertContains(rita.get(waiting), "being checked")

    second = moved_on(first.thread_id)
    assert case.paid == []
    page = rita.get(waiting, follow=True)
    for shown in (
        "50 checked",
        "edited by a person",
        "<b><bdi>rita</bdi></b>",
        "A typo",
        "<del>500</del><ins>50</ins>",
    ):
        assertContains(page, shown)
    answer(rita, second, "approved")
    moved_on(first.thread_id)
    assert case.paid == [50]
    assertContains(rita.get(f"/review/{first.id}/"), "500 checked")


def test_an_edit_to_zero_still_waits(rita):
    first = moved_on(run(rechecked_refunds().flow, text="x").id)
    edit(rita, first, amount="0")
    assert moved_on(first.thread_id).follows == first.seq


def test_whoever_edits_is_told_when_it_goes_to_another_role(rita, person, client_of):
    first = moved_on(run(by_size()[0], asked=50).id)
    waiting = edit(rita, first, amount="5000").url
    second = moved_on(first.thread_id)
    assertContains(rita.get(waiting), "It now goes to the role manager")
    assertContains(client_of(person("max", "manager")).get(f"/review/{second.id}/"), "<ins>5000</ins>")


@pytest.mark.parametrize(
    ("posted", "why"),
    [
        ({"offer.refund_usd": "lots"}, "Enter a number"),
        ({"offer.refund_usd": "20.0"}, "Nothing is changed"),
        ({"offer.refund_usd": "5", "_digest": "0" * 64}, "Read it again"),
    ],
)
def test_a_refused_edit_keeps_what_was_typed(rita, posted, why):
    request = Refunds(editable=True).waiting()
    response = edit(rita, request, **{"offer.text": "Draft 1 for a double charge", "_comment": "my words", **posted})
    for shown in (why, "my words", posted["offer.refund_usd"]):
        assertContains(response, shown, status_code=422)
    assert not Decision.objects.exists()


def test_a_gate_that_is_not_editable_takes_no_edit(refunds, rita):
    request = refunds.waiting()
    assertNotContains(rita.get(f"/review/{request.id}/"), "/edit/")
    edit(rita, request, **{"offer.text": "mine", "offer.refund_usd": "1"})
    assert not Decision.objects.exists()


def test_edit_against_approve_has_one_winner(rita, rob):
    request = Refunds(editable=True).waiting()
    edited, approved = in_parallel(
        partial(edit, rita, request, **{"offer.text": "mine", "offer.refund_usd": "1"}),
        partial(answer, rob, request, "approved"),
    )
    if Decision.objects.get().outcome == "edited":
        assertContains(approved, "rita edited the subject first", status_code=409)
    else:
        assertContains(edited, "rob approved first", status_code=409)


def test_a_later_round_shows_the_words_that_changed_and_why(refunds, rita):
    first = refunds.waiting()
    answer(rita, first, "changes", "Be warmer")
    page = rita.get(f"/review/{moved_on(first.thread_id).id}/")
    assertContains(page, "<del>1 </del><ins>2 </ins>")
    assertContains(page, "Be warmer")
    assert ReviewRequest.objects.filter(follows=first.seq).count() == 1


def test_every_difference_is_found_and_stays_text():
    old = {"pay_usd": "5", "same_usd": "1.0", "gone": 1, "flag": 1, "lines": [{"text": "a b"}], "tags": ["x"]}
    new = {"pay_usd": "50", "same_usd": "1", "flag": True, "lines": [{"text": "a <i>\u202e"}], "tags": ["x", "y"]}
    found = dict(differences(old, new, "offer"))
    assert list(found) == ["Pay USD", "Flag", "Lines, item 1, Text", "Tags", "Gone"]
    assert "$5.00" in found["Pay USD"]
    assert '<ins>&lt;i&gt;<mark class="hidden-char">U+202E</mark></ins>' in found["Lines, item 1, Text"]


def test_a_text_too_long_to_match_is_shown_before_and_after():
    ((_, change),) = differences("a\n" * 50_000, "a\n" * 50_000 + "end", "text")
    assert "replaced" in change
    assert "end" in change
