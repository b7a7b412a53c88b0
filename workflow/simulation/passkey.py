"""A passkey in software, so that a gate which asks for one is passed by its own rules rather than around them."""

import os
from dataclasses import replace
from uuid import UUID

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fido2 import cbor
from fido2.cose import EdDSA
from fido2.utils import sha256, websafe_encode
from fido2.webauthn import AuthenticatorData, CollectedClientData

from workflow.rules.chain import SALT_BYTES
from workflow.rules.decisions import Ballot
from workflow.signing.passkeys import PASSKEY, Assertion, challenge_for

SITE = "simulation.invalid"


def with_passkey(ballot: Ballot, thread_id: UUID) -> Ballot:
    salt = os.urandom(SALT_BYTES)
    key = Ed25519PrivateKey.generate()
    intent = {
        "chain": str(thread_id),
        "manifest": ballot.manifest_digest,
        "outcome": ballot.outcome,
        "actor": ballot.by.id,
        "comment_ref": sha256(salt + ballot.comment.encode()).hex() if ballot.comment.strip() else None,
    }
    client = CollectedClientData.create(CollectedClientData.TYPE.GET, challenge_for(intent, ""), f"https://{SITE}")
    device = AuthenticatorData.create(sha256(SITE.encode()), AuthenticatorData.FLAG.UP | AuthenticatorData.FLAG.UV, 0)
    public_key = EdDSA.from_cryptography_key(key.public_key())  # type: ignore[no-untyped-call]
    assertion = Assertion(
        prepared_at="",
        enrolled=0,
        rp_id=SITE,
        credential_id="",
        public_key=websafe_encode(cbor.encode(public_key)),
        authenticator_data=websafe_encode(device),
        client_data=websafe_encode(client),
        signature=websafe_encode(key.sign(device + client.hash)),
    )
    return replace(ballot, authenticated=PASSKEY, comment_salt=salt, claims={PASSKEY: assertion.model_dump()})
