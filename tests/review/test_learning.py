"""Gates that learn their risk, on a database: from people's decisions to fits, approvals, evidence and erasure."""

import json
from decimal import Decimal
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from django.db import connection
from django.urls import reverse

from audit.bundles import export_bundle
from audit.evals.cases import case_from
from audit.evals.trials import SpendingCap, try_case
from audit.events import Signer
from audit.integrity.database import verify_database, verify_thread
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from review import actions, learning, regression
from review.models import Prediction, ReviewRequest
from review.savings import savings_of
from tests.harness import run, work
from tests.tampering import tampering
from vidima import END, START, Flow, FlowError, Input, Patch, PolicyResult, Replace, Risk, State
from vidima.testing import run_flow
from workflow import sweeper
from workflow.errors import Unverified
from workflow.machine import gates
from workflow.machine.enums import Kind
from workflow.machine.estimates import Estimate
from workflow.machine.items import ItemChanges
from workflow.models import Blob, RiskFit
from workflow.signals import run_deferred
from workflow.signing.canonical import sha256
from workflow.signing.envelopes import unverified_statement

WAITING = "waiting_for_human_review"
ALLOWED = PolicyResult(allowed=True, reason="Within the limit.", version="1")


class Refund(State):
    intent: Input[str]
    usd: Input[Decimal] = Input(Decimal(4))
    policy: Input[PolicyResult] = Input(ALLOWED)


def refunds(signals=lambda refund: {"intent": refund.intent}, **options):
    flow = Flow("learning", Refund)
    review = flow.gate(
        "review",
        subject=Refund.intent,
        evidence=[Refund.policy],
        risk=lambda refund: Risk(p_error=0, harm_usd=refund.usd, review_usd="1.50", signals=signals(refund)),
        **{"learn_risk": True, "auto_approve_low_risk": True, "allow_api": True} | options,
    )

    @flow.non_idempotent(approval=review)
    def pay(refund, ctx, intent):
        return Patch()

    flow.chain(START, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


def risk_of(thread):
    return thread.events(Kind.GATE_OPENED)[-1].data["manifest"]["risk"]


@pytest.fixture
def taught(db, monkeypatch, configure):
    """Teaches a gate that "fees" is right and "secret-intent" is wrong."""
    monkeypatch.setattr(learning, "MIN_DECISIONS", 8)
    monkeypatch.setattr(regression, "MIN_SUPPORT", 3)
    configure(spot_check_share=0)

    def teach(**options):
        flow, threads = refunds(**options), []
        for intent, outcome in [("fees", "approved"), ("secret-intent", "rejected")] * 4:
            learning.refit()
            threads.append(run(flow, intent=intent))
            assert "fit" not in risk_of(threads[-1])
            threads[-1].decide(outcome, comment="Checked.")  # it waits, though the flow's own guess is zero
        learning.refit()
        return SimpleNamespace(flow=flow, threads=threads, fit=RiskFit.objects.get())

    return teach


def test_an_approval_by_policy_cites_its_fit_in_pages_bundles_replay_and_cases(taught, tmp_path, person, client_of):
    gate = taught()
    passed, risky = run(gate.flow, intent="fees"), run(gate.flow, intent="secret-intent")

    assert (passed.status, risky.status) == ("completed", WAITING)
    signed = unverified_statement(passed.events(Kind.GATE_DECIDED)[0].data["envelope"])["risk"]
    assert signed == risk_of(passed)
    assert signed["fit"] == sha256(gate.fit.body.encode())
    assert 0 < float(signed["p_error"]) < 0.375 < float(risk_of(risky)["p_error"])
    assert "fees" not in json.dumps([event.data for event in passed.events()])
    page = client_of(person("rita", "reviewer")).get(
        reverse("vidima_review:request", args=[passed.row.requests.get().id])
    )
    assert signed["fit"] in page.text

    risky.decide("rejected", comment="No.")
    learning.refit()
    learning.refit()
    assert RiskFit.objects.count() == 2
    verify_database()
    export_bundle(passed.id, tmp_path / "bundle.zip", Signer.command())
    with ZipFile(tmp_path / "bundle.zip") as bundle:
        assert signed["fit"] in bundle.read("report.html").decode()
        assert not any(b"secret-intent" in bundle.read(name) for name in bundle.namelist())

    transcript = transcript_of(passed.id)
    assert replay(transcript, refunds()).difference is None
    assert replay(transcript_of(risky.id), refunds()).difference is None
    assert replay(transcript, refunds(lambda refund: {"intent": "other"})).difference
    case = case_from(transcript, gate.flow.graph, name="case", usual_budget=None, correction=False)
    assert case.learned == {"review": float(signed["p_error"])}
    assert try_case(refunds(), case, SpendingCap(0), live=False, prompts={}).status == "completed"


def test_a_person_decides_what_is_new_or_costly_or_against_policy(taught):
    flow = taught().flow
    refused = PolicyResult(allowed=False, reason="Over the limit.", version="1")
    for values in [{"intent": "unseen"}, {"intent": "fees", "usd": 500}, {"intent": "fees", "policy": refused}]:
        assert run(flow, **values).status == WAITING
    assert run(flow, intent="fees", usd="0.10").status == "completed"


@pytest.mark.sqlite
def test_learning_alone_approves_nothing(taught):
    thread = run(taught(auto_approve_low_risk=False).flow, intent="fees")
    assert thread.status == WAITING
    assert thread.row.requests.get().p_error == float(risk_of(thread)["p_error"]) > 0


def test_spot_checks_count_for_the_requests_that_they_stand_for(taught, configure, monkeypatch, person, client_of):
    flow, rita = taught().flow, person("rita", "reviewer")
    passed = [run(flow, intent="fees") for _ in range(3)]
    configure(spot_check_share=0.25)
    monkeypatch.setattr(gates, "_drawn_for_spot_check", lambda *_: True)
    request = run(flow, intent="fees").row.requests.get()
    answer = {"outcome": "rejected", "comment": "No.", "manifest_digest": request.manifest_digest}
    actions.decide(request, by=rita, authenticated=actions.TOKEN, **answer)
    work()

    (gate,) = savings_of(ReviewRequest.objects.all())
    expected = pytest.approx(3 * 4 * float(risk_of(passed[0])["p_error"]))
    assert gate.totals._asdict() == {
        "reviewed": 9,
        "passed": 3,
        "checked": 1,
        "checked_wrong": 1,
        "saved_usd": 4.5,
        "caught_usd": 20,
        "expected_usd": expected,
        "missed_usd": 12,
    }
    assert [(band.size, band.found) for band in gate.bands] == [(1, 1)]
    page = client_of(person("mia", "metadata_auditor")).get(reverse("vidima_review:calibration")).text
    assert "1 of 1 spot check found an error" in page
    assert page.count("<polyline") == 3
    assert "secret-intent" not in page

    learning.refit()
    assert float(risk_of(run(flow, intent="fees"))["p_error"]) > float(risk_of(passed[0])["p_error"])


@pytest.mark.sqlite
def test_an_approval_that_rejects_a_line_counts_as_an_error(db):
    class Invoice(State):
        lines: Replace[list[int]]

    flow = Flow("lines", Invoice)

    @flow.pure(writes=[Invoice.lines])
    def read(invoice, ctx):
        return Invoice.lines.set([1, 2])

    risk = Risk(p_error=0.1, harm_usd="3", review_usd="1")
    review = flow.gate("review", subject=Invoice.lines, per_item=True, learn_risk=True, risk=lambda invoice: risk)
    flow.chain(START, read, review)
    flow.outcomes(review, approved=END, rejected=END)
    run(flow).decide()
    run(flow).decide(items=ItemChanges(rejected=frozenset({1})), comment="Not ordered.")

    assert [(each.request.status, each.wrong) for each in learning.examples_of("lines", "review")] == [
        ("approved", True),
        ("approved", False),
    ]


def test_erasure_removes_the_signals_and_every_fit_that_learned_from_them(taught):
    gate = taught()
    passed, secret = run(gate.flow, intent="fees"), gate.threads[1::2]
    assert "secret-intent" in gate.fit.body

    erase_thread(passed.id, Signer.command(), reason="Asked")
    assert RiskFit.objects.get().body
    for thread in secret:
        erase_thread(thread.id, Signer.command(), reason="Asked")
    assert RiskFit.objects.get().body is None
    assert not any(b"secret-intent" in bytes(body) for body in Blob.objects.values_list("body", flat=True))

    for _ in range(4):
        learning.refit()
        run(gate.flow, intent="fees").decide()
    learning.refit()
    assert "secret-intent" not in RiskFit.objects.exclude(body=None).get().body
    assert run(gate.flow, intent="fees").status == "completed"
    verify_database()


def test_a_fit_is_dropped_if_a_thread_is_erased_while_it_is_made(taught, monkeypatch):
    gate, fit = taught(), regression.fit
    run(gate.flow, intent="secret-intent").decide("rejected", comment="No.")

    def fit_during_an_erasure(examples):
        erase_thread(gate.threads[1].id, Signer.command(), reason="Asked")
        return fit(examples)

    with monkeypatch.context() as patch:
        patch.setattr(regression, "fit", fit_during_an_erasure)
        learning.refit()
    assert not RiskFit.objects.exclude(body=None).exists()
    learning.refit()
    assert RiskFit.objects.exclude(body=None).get().decisions == 8


@pytest.mark.sqlite
def test_changed_rows_approve_nothing_and_do_not_verify(taught):
    gate = taught()
    passed = run(gate.flow, intent="fees")
    body = json.dumps(json.loads(gate.fit.body) | {"base": -20})
    with tampering(connection):
        RiskFit.objects.update(body=body, digest=sha256(body.encode()))
        Prediction.objects.filter(wrong=True).update(wrong=False)

    assert run(gate.flow, intent="secret-intent").status == WAITING
    with pytest.raises(Unverified, match="that it cites is missing or was changed"):
        verify_thread(passed.id)
    with pytest.raises(Unverified, match="`wrong` of its prediction"):
        verify_thread(gate.threads[1].id)


@pytest.mark.sqlite
def test_an_approval_that_no_fit_allows_does_not_verify(taught, monkeypatch):
    flow = taught().flow
    with monkeypatch.context() as patch:
        patch.setattr(Estimate, "p_error", "0.001")
        understated = run(flow, intent="secret-intent")
    monkeypatch.setattr(gates, "_policy_may_approve", lambda *_: True)
    for thread, fault in [
        (understated, "does not follow from its signals"),
        (run(flow, intent="unseen"), "no fit gave its estimate"),
        (run(flow, intent="secret-intent"), "by its own manifest"),
    ]:
        with pytest.raises(Unverified, match=fault):
            verify_thread(thread.id)


def test_the_kit_reviews_everything_unless_told_what_was_learned():
    def status(flow, **options):
        return run_flow(flow, {"intent": "fees"}, **options).status

    assert status(refunds()) == WAITING
    assert status(refunds(), learned={"review": 0.375}) == "completed"
    assert status(refunds(), learned={"review": 0.376}) == WAITING
    assert status(refunds(), learned={"review": 0}, spot_check=True) == WAITING
    assert status(refunds(lambda refund: {"all": [refund.intent]}), learned={"review": 0}) == WAITING


def test_the_sweeper_refits():
    run_deferred()
    assert sweeper.PeriodicTask(learning.refit, learning.REFIT_SECONDS) in sweeper._periodic_tasks


def test_learning_needs_a_risk_function():
    with pytest.raises(FlowError, match="needs a `risk` function"):
        Flow("learning", Refund).gate("review", subject=Refund.intent, learn_risk=True)


@pytest.mark.parametrize(
    "signals",
    [{"a": float("nan")}, {"a": 10**400}, {"a": "x" * 201}, {"a": {}}, {1: 2}, dict.fromkeys(map(str, range(33)))],
)
def test_bad_signals_are_refused(signals):
    with pytest.raises(ValueError, match="signal"):
        Risk(p_error=0.1, harm_usd="1", review_usd="1", signals=signals)
