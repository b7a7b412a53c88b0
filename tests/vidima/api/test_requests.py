import pytest

from tests.vidima.api.callers import problem
from tests.workflow.web.refunds import Refunds, moved_on
from workflow.models import Event
from workflow.signing.envelopes import unverified_statement


@pytest.fixture
def reviewer(caller):
    return caller("rita", "reviewer")


def decide(caller, request, outcome="approved", **more):
    body = {"outcome": outcome, "manifest_digest": request.manifest_digest, **more}
    return caller.post(f"requests/{request.id}/decisions", body)


def test_an_approval_pays_what_was_read_and_is_signed_as_made_by_token(reviewer, refunds):
    request = refunds.waiting()
    (listed,) = reviewer.get("requests").json()["items"]
    read = reviewer.get(f"requests/{listed['id']}").json()
    assert (read["inputs"]["text"], read["evidence"]["policy"]["allowed"]) == ("a double charge", True)
    answer = decide(reviewer, request, manifest_digest=read["manifest_digest"]).json()
    assert [(each["by"], each["authenticated"]) for each in answer["decisions"]] == [("rita", "token")]
    assert unverified_statement(Event.objects.get(kind="gate.decided").data["envelope"])["authenticated"] == "token"
    moved_on(request.thread_id)
    assert [offer.model_dump(mode="json") for offer in refunds.paid] == [read["subject"]]
    assert reviewer.get("requests").json()["items"] == []
    assert [each["status"] for each in reviewer.get("requests?status=closed").json()["items"]] == ["approved"]


@pytest.mark.parametrize("outcome", ["approved", "rejected", "changes"])
def test_a_gate_takes_no_token_unless_it_says_so(reviewer, outcome):
    request = Refunds().waiting()
    assert "allow_api" in problem(decide(reviewer, request, outcome, comment="why not"), 403)
    assert not request.decisions.exists()


def test_a_token_is_no_passkey(reviewer):
    assert "passkey" in problem(decide(reviewer, Refunds(allow_api=True, passkey=True).waiting()), 409)


def test_the_digest_of_an_earlier_draft_is_refused(reviewer, refunds):
    first = refunds.waiting()
    assert decide(reviewer, first, "changes", comment="shorter").status_code == 200
    second = moved_on(first.thread_id)
    assert "already requested changes" in problem(decide(reviewer, first), 409)
    assert "Read it again" in problem(decide(reviewer, second, manifest_digest=first.manifest_digest), 409)
    assert "manifest_digest" in problem(reviewer.post(f"requests/{second.id}/decisions", {"outcome": "approved"}), 422)
    assert not second.decisions.exists()


def test_a_request_is_for_its_gates_role_alone(reviewer, caller):
    request, lawyer = Refunds(role="legal", allow_api=True).waiting(), caller("lena", "legal")
    assert reviewer.get("requests").json()["items"] == []
    assert "legal" in problem(reviewer.get(f"requests/{request.id}"), 403)
    assert "legal" in problem(decide(reviewer, request), 403)
    assert decide(lawyer, request).json()["status"] == "approved"


def test_deciding_while_paging_skips_no_request(reviewer, refunds):
    requests = {str(each.id): each for each in [refunds.waiting() for _ in range(3)]}
    for page in reviewer.pages("requests?limit=1"):
        assert decide(reviewer, requests.pop(page[0]["id"])).status_code == 200
    assert requests == {}
