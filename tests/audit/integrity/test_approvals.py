"""Histories with sound hashes, as a faulty engine or someone without the key could write them."""

import pytest
from django.db import connection

from audit.integrity.database import verify_database
from tests.audit.histories import finished, waiting
from tests.harness import ADA, BEN, run
from tests.review.software_passkey import SoftwarePasskey
from tests.tampering import rehash, tampering
from tests.workflow.machine.refunds import refunds
from workflow.errors import Unverified
from workflow.machine.enums import POLICY, WORKER, Kind
from workflow.models import Event
from workflow.signing import passkeys
from workflow.signing.envelopes import sign
from workflow.signing.keys import keyring
from workflow.store.transaction import change, installation_chain

pytestmark = pytest.mark.django_db


def record_effect(thread, approvals, place="99"):
    step = {"number": 99, "node": "send", "place": place, "attempt": 1}
    change(thread.id, lambda run: run.changeset.append(Kind.STEP_STARTED, WORKER, {**step, "approvals": approvals}))
    change(thread.id, lambda run: run.changeset.append(Kind.STEP_FINISHED, WORKER, {**step, "status": "completed"}))


def record_approval(thread, by, *, signed=True, **claims):
    opened = thread.requests()[0]

    def approve(run):
        signing = {"manifest": opened.data["digest"], "outcome": "approved", **claims}
        statement = run.changeset.statement("decision", by, role="reviewer", authenticated="password", **signing)
        data = {"opened": opened.seq, "gate": "review", "outcome": "approved", "comment_ref": None}
        run.changeset.append(
            Kind.GATE_DECIDED, by, {**data, "envelope": sign(statement, keyring()) if signed else None}
        )

    change(thread.id, approve)


def fails(words):
    with pytest.raises(Unverified, match=words):
        verify_database()


def test_an_effect_on_a_request_that_is_still_open():
    thread = waiting()
    record_effect(thread, [thread.requests()[0].seq])
    fails("send ran without its approvals: it needs review")


def test_an_effect_on_a_request_for_changes():
    thread = finished()
    record_effect(thread, [thread.events(Kind.GATE_OPENED)[0].seq])
    fails("send ran without its approvals: it needs review")


def test_a_second_effect_on_one_approval():
    thread = finished()
    record_effect(thread, [thread.events(Kind.GATE_OPENED)[1].seq])
    fails("was used by an earlier visit")


@pytest.mark.parametrize(
    ("by", "how", "words"),
    [
        (ADA, {}, "fewer than the 2 approvals"),
        (POLICY, {}, "needs a person's approval"),
        (ADA, {"signed": False}, "it has no signature"),
        (ADA, {"manifest": "0" * 64}, "signed for another request"),
        (ADA, {"outcome": "rejected"}, "signed for another `outcome`"),
        (ADA, {"passkey": {}}, "passkey's assertion is missing or malformed"),
    ],
)
def test_an_approval_that_is_none(by, how, words):
    record_approval(waiting(), by, **how)
    fails(words)


def test_an_approval_put_under_another_name():
    thread = waiting()
    event = thread.answer("approved", by=ADA)
    with tampering(connection):
        Event.objects.filter(chain=thread.id, seq=event.seq).update(actor=BEN.id)
        rehash(thread.id)
    fails("signed for another `actor`")


def test_an_effect_that_the_engine_stopped_is_no_fault():
    thread = run(refunds(meddle=True).flow, text="twice")
    thread.decide()
    assert thread.cause == "unverified"
    assert verify_database()["threads"] == 1


@pytest.mark.parametrize("owner", [ADA, BEN])
def test_a_passkey_must_be_enrolled_for_whoever_decided(owner):
    passkey = SoftwarePasskey()
    with installation_chain() as chain:
        chain.append(passkeys.ENROLLED, owner, {"account": owner.id, "key": passkeys.key_digest(passkey.public_key)})
    thread = run(refunds(passkey=True).flow, text="lost")
    thread.decide(authenticated="passkey", claims=passkey.claims(thread.requests()[0], ADA))
    if owner == ADA:
        assert verify_database()["signatures"] == 1
    else:
        fails("a passkey that was not enrolled for its actor")
