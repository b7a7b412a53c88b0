"""A person's own signature on a decision, made by a passkey. Verifying it needs no server or database.

The authenticator cannot sign the server's statement, which names the chain's head at the moment of deciding. It signs
the hash of an intent: the part of that statement which is known beforehand. The statement then carries the assertion.
"""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from cryptography.exceptions import InvalidSignature
from fido2 import cbor
from fido2.utils import sha256, websafe_decode
from pydantic import BaseModel

from workflow.errors import Unverified
from workflow.signing.canonical import canonical
from workflow.signing.envelopes import Statement

PASSKEY = "passkey"  # the name of the claim, and the value of `authenticated` beside it
ENROLLED, REMOVED = "passkey.enrolled", "passkey.removed"  # kinds of event on the installation's chain

_INTENT_FIELDS = ("chain", "manifest", "outcome", "actor", "comment_ref")


class Assertion(BaseModel):
    """The claim `passkey`. Bytes are in unpadded base64url, as WebAuthn gives them."""

    format: Literal[1] = 1
    prepared_at: str
    enrolled: int  # seq of the key's `passkey.enrolled` event
    rp_id: str
    credential_id: str
    public_key: str  # a COSE key
    authenticator_data: str
    client_data: str
    signature: str

    @property
    def key(self) -> str:
        return key_digest(websafe_decode(self.public_key))


def key_digest(cose_key: bytes) -> str:
    """The id of a key in enrolment and removal events."""
    return sha256(cose_key).hex()


def challenge_for(statement: Mapping[str, Any], prepared_at: str) -> bytes:
    intent: dict[str, Any] = {"type": "decision.intent", "format": 1, "at": prepared_at}
    if "items" in statement:
        intent["items"] = statement["items"]
    return sha256(canonical(intent | {field: statement[field] for field in _INTENT_FIELDS}))


def check_statement(statement: Statement) -> Assertion | None:
    """The statement's assertion, or None if it claims no passkey. Raises `Unverified` if it is invalid.

    This shows that the key in the claim signed. The key's `passkey.enrolled` event says whose it is.
    """
    if PASSKEY not in statement and statement.get("authenticated") != PASSKEY:
        return None
    try:
        assertion = Assertion.model_validate(statement[PASSKEY])
        _check(assertion, challenge_for(statement, assertion.prepared_at))
    except InvalidSignature:
        raise Unverified("the passkey's signature does not match its key") from None
    except Unverified:
        raise
    except Exception:  # fido2's parsers raise many types of error for malformed bytes
        raise Unverified("the passkey's assertion is missing or malformed") from None
    return assertion


def _check(assertion: Assertion, challenge: bytes) -> None:
    # Slow to import, and most processes check no passkey.
    from fido2.cose import CoseKey
    from fido2.webauthn import AuthenticatorData, CollectedClientData

    client = CollectedClientData(websafe_decode(assertion.client_data))
    device = AuthenticatorData(websafe_decode(assertion.authenticator_data))
    if client.type != CollectedClientData.TYPE.GET or client.challenge != challenge:
        raise Unverified("the passkey signed another request, outcome, person or comment, or other items")
    on_site = f".{urlsplit(client.origin).hostname}".endswith(f".{assertion.rp_id}")
    if device.rp_id_hash != sha256(assertion.rp_id.encode()) or not on_site or client.cross_origin:
        raise Unverified("the passkey signed for another site")
    if not (device.is_user_present() and device.is_user_verified()):
        raise Unverified("the passkey did not verify its user, as by a PIN or a fingerprint")
    key: Any = cbor.decode(websafe_decode(assertion.public_key))
    CoseKey.parse(key).verify(device + client.hash, websafe_decode(assertion.signature))
