"""An authenticator in software, for the cases that a browser's would refuse to make."""

import os

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from fido2 import cbor
from fido2.cose import ES256
from fido2.utils import sha256, websafe_encode
from fido2.webauthn import AuthenticatorData, CollectedClientData

from workflow.signing.canonical import timestamp
from workflow.signing.passkeys import challenge_for

PRESENT, VERIFIED = AuthenticatorData.FLAG.UP, AuthenticatorData.FLAG.UV


class SoftwarePasskey:
    def __init__(self):
        self._private = ec.generate_private_key(ec.SECP256R1())
        self.public_key = cbor.encode(ES256.from_cryptography_key(self._private.public_key()))
        self.id = os.urandom(16)

    def sign(self, challenge, *, origin="http://localhost", kind="webauthn.get", flags=PRESENT | VERIFIED):
        client = CollectedClientData.create(kind, challenge, origin)
        device = AuthenticatorData.create(sha256(b"localhost"), flags, 0)
        signature = self._private.sign(device + client.hash, ec.ECDSA(hashes.SHA256()))
        parts = {"credential_id": self.id, "authenticator_data": device, "client_data": client, "signature": signature}
        return {name: websafe_encode(part) for name, part in parts.items()}

    def claims(self, opened, by, *, outcome="approved", comment_ref=None, **how):
        """What to pass as `claims` with an answer to the `gate.opened` event `opened`."""
        intent = {"chain": str(opened.chain), "manifest": opened.data["digest"], "outcome": outcome, "actor": by.id}
        at = timestamp(opened.at)
        signed = self.sign(challenge_for(intent | {"comment_ref": comment_ref}, at), **how)
        key = {"rp_id": "localhost", "public_key": websafe_encode(self.public_key), "enrolled": 1}
        return {"passkey": {"format": 1, "prepared_at": at, **key, **signed}}
