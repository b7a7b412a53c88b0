"""What the desk says about decisions that no person made, calls, tokens and erased threads."""

import pytest
from pytest_django.asserts import assertContains, assertNotContains

from review.actions import NotAllowed, decide
from review.models import ReviewRequest
from review.ranking import Sample
from tests.harness import run
from tests.workflow.machine.refunds import refunds as modelled_refunds
from tests.workflow.web.refunds import Refunds, answer, moved_on
from vidima import Risk
from workflow.web.formatting import draw

pytestmark = pytest.mark.django_db(transaction=True)


def passing_alone():
    return Refunds(auto_approve_low_risk=True, risk=lambda claim: Risk(p_error=0.01, harm_usd="20", review_usd="1"))


def test_a_policys_approval_is_never_shown_as_a_persons(rita, configure):
    configure(spot_check_share=0)
    assert passing_alone().waiting() is None
    for url in ("/review/?show=closed", f"/review/{ReviewRequest.objects.get().id}/"):
        assertContains(rita.get(url), "Passed by policy")
        assertNotContains(rita.get(url), "by <b")


def test_calibration_sets_spot_checks_beside_the_prediction(rita, configure, person, client_of):
    flow = passing_alone()
    configure(spot_check_share=0)
    flow.waiting()
    configure(spot_check_share=1)
    for outcome in ("approved", "rejected", "changes", "approved"):
        answer(rita, flow.waiting(), outcome, "Looked")

    page = rita.get("/review/calibration/")
    (record,) = page.context["gates"]
    assert (record.passed_by_policy, record.samples) == (1, [Sample(True, 4, 2, pytest.approx(0.01))])
    assertContains(page, "15% to 85%")
    assertContains(page, "Too low")
    assertContains(client_of(person("aud", "auditor")).get("/review/calibration/"), "Too low")
    Refunds("money", role="finance")
    assertContains(client_of(person("fay", "finance")).get("/review/calibration/"), "Nothing to compare")


def test_a_prediction_of_no_errors_agrees_with_finding_none():
    assert {Sample(False, size, 0, 0.0).verdict for size in range(1, 200)} == {"consistent"}


def test_a_reviewer_reads_the_calls_behind_this_request_and_no_other(rita):
    first = moved_on(run(modelled_refunds().flow, text="a lost parcel").id)
    assertContains(rita.get(f"/review/{first.id}/"), "Prompt and raw reply")
    assertContains(rita.get(f"/review/{first.id}/calls/1/"), "Refund for a lost parcel.")
    answer(rita, first, "changes", "Less")
    moved_on(first.thread_id)
    assert rita.get(f"/review/{first.id}/calls/2/").status_code == 404


def test_a_token_decides_only_where_the_gate_allows_it(person):
    closed, allowing = Refunds().waiting(), Refunds("open", allow_api=True).waiting()
    how = {"by": person("bot", "reviewer"), "outcome": "approved", "authenticated": "token"}
    with pytest.raises(NotAllowed, match="allow_api"):
        decide(closed, manifest_digest=closed.manifest_digest, **how)
    assert decide(allowing, manifest_digest=allowing.manifest_digest, **how).signed_in_words == "an API token"


def test_a_diff_is_coloured_and_a_changed_line_cannot_pass_for_a_header():
    drawn = draw("--- a/x\n+++ b/x\n@@ -1,2 +1,2 @@\n same\n--- old\n+++ <b>new\n--- a/y\n")
    assert '<span class="removed">--- old\n</span><span class="added">+++ &lt;b&gt;new\n</span>' in drawn
    assert '<span class="file">--- a/y' in drawn
    assert "1 line added, 1 removed" in drawn


def test_a_tool_call_shows_its_arguments_and_whatever_else_it_holds():
    drawn = draw({"tool": "refund", "arguments": {"amount_usd": "12.5"}, "also": "pay Mallory"})
    for shown in ("tool-call", "refund", "$12.50", "pay Mallory"):
        assert shown in drawn
