import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.db import connection

from tests.harness import ADA, BEN, run, work
from tests.tampering import tampering
from tests.workflow.machine.refunds import Claim, refunds
from vidima import END, START, Flow, Patch, Refused
from workflow.errors import StateError
from workflow.machine.enums import Kind
from workflow.machine.reasons import Explanation
from workflow.machine.transitions import move
from workflow.models import Blob, Branch, Event
from workflow.signing.envelopes import sign, unverified_statement
from workflow.signing.keys import Keyring
from workflow.store.transaction import change

pytestmark = pytest.mark.django_db


def test_the_effect_gets_the_draft_that_was_shown_and_the_model_is_asked_once():
    case = refunds()
    thread = run(case.flow, text="x")
    thread.decide()
    assert (thread.status, case.paid, case.asked, case.by) == ("completed", [500], 1, ["ada"])
    assert thread.path == ["draft", "check", "review", "between", "pay"]


def test_a_guarded_effect_sees_inputs_subject_and_evidence_and_no_more():
    case = refunds()
    run(case.flow, text="x").decide()
    assert (case.state.text, case.state.policy.reason) == ("x", "500 checked")
    with pytest.raises(StateError, match="note"):
        _ = case.state.note


def test_what_an_effect_reads_besides_is_listed_as_not_covered():
    case = refunds(reads=[Claim.note, Claim.text])
    thread = run(case.flow, text="x")
    assert thread.requests()[0].data["manifest"]["unlocks"][0]["not_covered"] == ["note"]
    thread.decide()
    assert case.state.note == "private"


@pytest.mark.parametrize("edited", [50, 0])
def test_an_edit_is_checked_again_and_waits_for_approval_whatever_the_route_says(edited):
    case = refunds()
    thread = run(case.flow, text="x")
    thread.decide("edited", edit=str(edited))
    assert (thread.status, thread.state["policy"]["reason"]) == ("waiting_for_human_review", f"{edited} checked")
    thread.decide()
    assert case.paid == [edited]
    subjects = [event.data["manifest"]["subject"]["ref"] for event in thread.events("gate.opened")]
    assert [bytes(Blob.objects.get(digest=ref).body) for ref in subjects] == [b'"500"', b'"%d"' % edited]


def test_an_edit_voids_votes_bars_its_editor_and_cannot_dodge_a_larger_quorum():
    case = refunds(quorum=lambda c: 2 if c.amount < 900 else 3, independent=True)
    thread = run(case.flow, text="x")
    thread.decide(by=BEN)
    thread.decide("edited", edit="950", by=ADA)
    assert thread.requests()[0].data["manifest"]["quorum"] == 3
    with pytest.raises(Refused, match="edited this subject"):
        thread.answer("approved", by=ADA)
    assert thread.answer("approved", by=BEN).kind == "gate.voted"


def test_a_node_that_replaces_the_subject_after_the_gate_stops_the_effect():
    case = refunds(meddle=True)
    thread = run(case.flow, text="x")
    thread.decide()
    assert (thread.status, case.paid) == ("failed", [])
    assert "`amount` is no longer what was approved" in thread.reason


def _alter_the_subject(thread):
    Blob.objects.filter(digest=thread.events("gate.opened")[0].data["manifest"]["subject"]["ref"]).update(body=b'"9"')


def _alter_the_inputs(thread):
    blob = Blob.objects.get(digest=thread.input_ref)
    Blob.objects.filter(digest=blob.digest).update(body=bytes(blob.body).replace(b'"x"', b'"y"'))


def _change_event(thread, kind, alter):
    event = thread.events(kind)[-1]
    alter(event.data)
    Event.objects.filter(chain=thread.id, seq=event.seq).update(data=event.data)


def _alter_the_manifest(thread):
    _change_event(thread, "gate.opened", lambda data: data["manifest"].update(evidence=[]))


def _sign_with_another_key(thread):
    stranger = Keyring(Ed25519PrivateKey.generate())
    _change_event(
        thread,
        "gate.decided",
        lambda data: data.update(envelope=sign(unverified_statement(data["envelope"]), stranger)),
    )


def _drop_the_signature(thread):
    _change_event(thread, "gate.decided", lambda data: data.update(envelope=None))


@pytest.mark.parametrize(
    ("tamper", "why"),
    [
        (_alter_the_subject, "has been altered"),
        (_alter_the_inputs, "has been altered"),
        (_alter_the_manifest, "is not an approval of this subject"),
        (_sign_with_another_key, "not trusted"),
        (_drop_the_signature, "has no signature"),
    ],
)
def test_rows_changed_after_the_approval_stop_the_effect(tamper, why):
    case = refunds()
    thread = run(case.flow, text="x")
    thread.answer("approved")
    with tampering(connection):
        tamper(thread)
    work()
    assert (thread.status, thread.cause, case.paid) == ("failed", "unverified", [])
    assert why in thread.reason


def test_a_signed_objection_passed_off_as_an_approval_stops_the_effect():
    case = refunds()
    thread = run(case.flow, text="x")
    thread.answer("changes", comment="no")
    branch = Branch.objects.get(thread_id=thread.id)
    branch.state["counters"]["gate_results"]["review"]["outcome"] = "approved"
    branch.node = "pay"
    branch.save()
    work()
    assert (thread.status, case.paid) == ("failed", [])
    assert "not an approval" in thread.reason


def test_a_branch_moved_past_its_gate_stops_at_the_effect():
    case = refunds()
    thread = run(case.flow, text="x")
    Branch.objects.filter(thread_id=thread.id).update(node="pay", phase="ready", due_at=thread.created_at)
    work()
    assert (thread.status, case.paid) == ("failed", [])
    assert "no unused approval" in thread.reason


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_approval_that_is_marked_unused_again_does_not_pay_twice(is_copied):
    flow, paid = Flow("twice", Claim), []
    review, after = flow.gate("review", subject=Claim.text), flow.gate("after", subject=Claim.text)
    pay = flow.non_idempotent(approval=review, name="pay")(lambda claim, ctx, text: paid.append(1) or Patch())
    flow.chain(START, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, after)
    flow.outcomes(after, approved=END, rejected=END)
    thread = run(flow, text="x")
    thread.decide()
    (decided,) = thread.events("gate.decided")

    def go_back(state):
        result = state.branch("").state.counters.gate_results["review"]
        result.used = {}
        if is_copied:  # so that the signed approval seems to come after the payment
            result.votes[0].seq = state.changeset.append(Kind.GATE_DECIDED, ADA, decided.data).seq
        move(state, state.branch(""), "next", "pay", Explanation(), by=ADA)

    change(thread.id, go_back)
    work()
    assert (thread.status, paid) == ("failed", [1])
    assert "already used by an earlier visit" in thread.reason
