"""A passkey's assertion holds for one decision, and can be checked from the signed statement alone."""

import pytest
from django.db import connection
from fido2.utils import websafe_encode

from tests.harness import ADA, BEN, run, work
from tests.review.software_passkey import PRESENT, SoftwarePasskey
from tests.tampering import tampering
from tests.workflow.machine.refunds import refunds
from workflow.errors import Refused, Unverified
from workflow.models import Event
from workflow.signing.envelopes import sign, verified_statement
from workflow.signing.keys import keyring
from workflow.signing.passkeys import check_statement, key_digest

pytestmark = pytest.mark.django_db


@pytest.fixture
def case():
    case = refunds(passkey=True)
    case.thread, case.key = run(case.flow, text="x"), SoftwarePasskey()
    (case.opened,) = case.thread.requests()
    case.approve = lambda claims: case.thread.answer("approved", authenticated="passkey", claims=claims)
    return case


def test_an_assertion_approves_and_checks_offline(case):
    statement = verified_statement(case.approve(case.key.claims(case.opened, ADA)).data["envelope"], keyring().trusted)
    assert check_statement(statement).key == key_digest(case.key.public_key)
    work()
    assert case.paid == [500]


@pytest.mark.parametrize(
    ("made", "why"),
    [
        ({"by": BEN}, "another request, outcome, person or comment"),
        ({"outcome": "rejected"}, "another request, outcome, person or comment"),
        ({"comment_ref": "0" * 64}, "another request, outcome, person or comment"),
        ({"kind": "webauthn.create"}, "another request, outcome, person or comment"),
        ({"origin": "http://notlocalhost"}, "another site"),
        ({"flags": PRESENT}, "did not verify its user"),
    ],
)
def test_an_assertion_made_for_anything_else_is_refused(case, made, why):
    with pytest.raises(Refused, match=why):
        case.approve(case.key.claims(case.opened, **{"by": ADA, **made}))
    assert len(case.thread.requests()) == 1


@pytest.mark.parametrize("field", ["public_key", "authenticator_data", "client_data", "signature"])
@pytest.mark.parametrize("value", ["", "AAAA", "é", websafe_encode(SoftwarePasskey().public_key)], ids=range(4))
def test_a_damaged_assertion_is_refused(case, field, value):
    with pytest.raises(Refused, match="passkey"):
        case.approve({"passkey": case.key.claims(case.opened, ADA)["passkey"] | {field: value}})


def test_saying_passkey_is_not_enough(case):
    with pytest.raises(Refused, match="missing or malformed"):
        case.approve({})
    with pytest.raises(Refused, match="takes a passkey"):
        case.thread.answer("approved")


def test_the_servers_key_alone_does_not_unlock_the_effect(case):
    event = case.approve(case.key.claims(case.opened, ADA))
    statement = verified_statement(event.data["envelope"], keyring().trusted)
    with pytest.raises(Unverified):
        check_statement(statement | {"actor": BEN.id})
    del statement["passkey"]
    unsigned = sign(statement | {"authenticated": "password"}, keyring())
    with tampering(connection):
        Event.objects.filter(chain=event.chain, seq=event.seq).update(data=event.data | {"envelope": unsigned})
    work()
    assert case.paid == []
    assert "not signed with a passkey" in case.thread.reason
