"""Decisions on items through the API, and what the record then proves."""

import json
from decimal import Decimal

import pytest

from audit.bundles import export_bundle
from audit.integrity.database import verify_database
from audit.models import EvalCase
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from review.models import ReviewRequest
from review.ranking import gate_records
from tests.audit.bundles.zips import files_of
from tests.audit.histories import ADMIN
from tests.harness import Handle
from tests.review.invoices import THIRTY_EIGHT, Invoices
from tests.vidima.api.callers import Caller, problem
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.workflow.web.refunds import moved_on
from vidima import NotPerformed, Risk
from workflow.errors import Unverified
from workflow.machine import decisions
from workflow.machine.items import ItemChanges
from workflow.models import Blob, Event
from workflow.signing.keys import keyring

CHANGES = {"reject_items": [17, 3], "edit_items": {"5": {"amount_usd": "5.50"}}}


@pytest.fixture
def rita(transactional_db, person):
    return Caller(person("rita", "reviewer"))


def decide(caller, request, **more):
    body = {"outcome": "approved", "manifest_digest": request.manifest_digest, "comment": "not ordered", **more}
    return caller.post(f"requests/{request.id}/decisions", body)


def fates(caller, request):
    return [each["status"] for each in caller.get(f"requests/{request.id}").json()["effects"]]


def test_of_forty_items_thirty_eight_are_paid_once_and_the_bundle_proves_which(rita, tmp_path):
    invoices = Invoices(
        allow_api=True,
        role=lambda invoice: invoice.cost_centre,
        title=lambda invoice: f"Pay {invoice.vendor}",
        risk=lambda invoice: Risk(p_error=0.1, harm_usd="1", review_usd="1"),
    )
    request = invoices.waiting(vendor="Zebra Ltd")
    assert "takes edits only to" in decide(rita, request, edit_items={"5": {"what": "Gold"}}).json()["detail"]
    assert "whole request" in decide(rita, request, outcome="rejected", **CHANGES).json()["detail"]
    read = decide(rita, request, **CHANGES).json()
    assert (read["title"], read["status"], read["changed_items"]["rejected"]) == ("Pay Zebra Ltd", "approved", [3, 17])
    assert read["effects"] == [
        {"node": "pay", "description": "Transfers each line to the vendor.", "status": "pending"}
    ]
    problem(decide(rita, request, **CHANGES), 409)
    moved_on(request.thread_id)
    assert (invoices.paid, fates(rita, request)) == ([THIRTY_EIGHT], ["happened"])

    export_bundle(request.thread_id, tmp_path / "bundle.zip", ADMIN)
    (opening,) = verify_bundle(tmp_path / "bundle.zip", keyring().trusted).history.gates.openings.values()
    files = files_of(tmp_path / "bundle.zip")
    shown = json.loads(files[f"content/{opening.manifest.subject.ref}"])
    proven = ItemChanges.of(opening.items, lambda digest: files[f"content/{digest}"]).apply(shown)
    assert [Decimal(line["value"]["amount_usd"]) for line in proven] == THIRTY_EIGHT
    assert all(words in files["report.html"].decode() for words in ("38 of 40 approved", "No. 4, 18", "Pay Zebra"))

    transcript = transcript_of(request.thread_id)
    assert replay(transcript, invoices.flow).difference is None
    assert "now refused" in replay(transcript, Invoices(editable=False).flow).difference.how[0]
    assert [sample.wrong for sample in gate_records(ReviewRequest.objects.all())[0].samples] == [1]
    verify_database()

    erase_thread(request.thread_id, ADMIN, reason="asked")
    verify_database()
    left = [*Event.objects.values(), *ReviewRequest.objects.values(), *Blob.objects.values()]
    assert "Zebra" not in repr([*left, rita.get(f"requests/{request.id}").json()])


def test_changes_that_are_checked_again_verify_and_replay(rita, tmp_path):
    invoices = Invoices(allow_api=True, rechecks=True, editable=False)
    request = invoices.waiting()
    assert decide(rita, request, reject_items=[0]).json()["status"] == "edited"
    decide(rita, moved_on(request.thread_id))
    moved_on(request.thread_id)
    assert invoices.paid == [list(range(2, 41))]
    verify_database()
    assert replay(transcript_of(request.thread_id), invoices.flow).difference is None


@pytest.mark.sqlite
def test_an_eval_repeats_the_decision_on_each_item(rita, vidima):  # noqa: F811
    invoices = Invoices(allow_api=True)
    invoices.flow.facts = ("lines",)
    request = invoices.waiting(amounts=[1, 2, 3])
    decide(rita, request, reject_items=[0], edit_items={"1": {"amount_usd": "9"}})
    moved_on(request.thread_id)
    vidima("case", "add", request.thread_id, "--name", "paid")
    assert EvalCase.objects.count() == 1
    result = vidima("eval", "invoices")
    assert result.exit_code == 0, result.stdout


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("options", "skipped", "edited", "why"),
    [
        ({}, "check_changes", {"what": "Gold"}, "takes edits only to"),
        ({"rechecks": True}, "always_asks_again", {"amount_usd": "4000"}, "must submit for approval again"),
    ],
)
def test_verify_finds_what_a_faulty_engine_let_through(rita, monkeypatch, options, skipped, edited, why):
    monkeypatch.setattr(decisions, skipped, lambda *_, **__: None)
    decide(rita, Invoices(allow_api=True, **options).waiting(), edit_items={"0": edited})
    with pytest.raises(Unverified, match=why):
        verify_database()


@pytest.mark.sqlite
def test_other_items_than_were_signed_are_not_paid_and_do_not_verify(rita, monkeypatch):
    patch = decisions._patch
    monkeypatch.setattr(decisions, "_patch", lambda *given: (made := patch(*given))._replace(value=made.value * 2))
    invoices = Invoices(allow_api=True)
    request = invoices.waiting()
    decide(rita, request, **CHANGES)
    moved_on(request.thread_id)
    assert (invoices.paid, fates(rita, request)) == ([], ["failed"])
    with pytest.raises(Unverified, match="other items"):
        verify_database()


@pytest.mark.sqlite
def test_a_request_goes_to_its_cost_centre(rita, person):
    sam = Caller(person("sam", "cc-100"))
    invoices = Invoices(allow_api=True, role=lambda invoice: invoice.cost_centre)
    other = invoices.waiting(cost_centre="cc-200")
    assert sam.get("requests").json()["items"] == []
    own = invoices.waiting(cost_centre="cc-100")
    problem(decide(sam, other), 403)
    problem(decide(rita, own), 403)
    assert decide(sam, own).json()["title"] == "Pay: 40 items, $820.00"
    verify_database()


@pytest.mark.sqlite
def test_a_request_says_what_became_of_its_effect(rita):
    invoices = Invoices(allow_api=True)

    def approved(error):
        invoices.error, request = error, invoices.waiting(amounts=[1])
        assert fates(rita, request) == []
        decide(rita, request)
        moved_on(request.thread_id)
        return request

    assert fates(rita, approved(NotPerformed("declined"))) == ["failed"]
    for answer, fate in (("happened", "happened"), ("give_up", "given_up"), ("run_again", "happened")):
        request = approved(TimeoutError())
        assert fates(rita, request) == ["unknown"]
        invoices.error = None
        Handle(request.thread_id).settle(answer, acknowledged=True)
        assert fates(rita, request) == [fate]
