"""Statements in DSSE envelopes. An envelope keeps the exact bytes that were signed."""

import json
from base64 import b64decode, b64encode
from typing import Any

from cryptography.exceptions import InvalidSignature

from workflow.errors import Unverified
from workflow.signing.canonical import canonical
from workflow.signing.keys import Keyring, Trusted

PAYLOAD_TYPE = "application/vnd.vidima.statement.v1+json"

Envelope = dict[str, Any]
Statement = dict[str, Any]


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def sign(statement: Statement, keys: Keyring) -> Envelope:
    payload = canonical(statement)
    signature = keys.private.sign(_signed_bytes(payload))
    return {
        "payloadType": PAYLOAD_TYPE,
        "payload": b64encode(payload).decode(),
        "signatures": [{"keyid": keys.key_id, "sig": b64encode(signature).decode()}],
    }


def payload_of(envelope: Envelope) -> bytes:
    return b64decode(envelope["payload"], validate=True)


def signer_of(envelope: Envelope) -> str:
    """The id of the key that the envelope names."""
    return str(envelope["signatures"][0]["keyid"])


def unverified_statement(envelope: Envelope) -> Statement:
    statement: Statement = json.loads(payload_of(envelope))
    return statement


def verified_statement(envelope: Envelope, trusted: Trusted) -> Statement:
    try:
        (signature,) = envelope["signatures"]
        if envelope["payloadType"] != PAYLOAD_TYPE:
            raise Unverified("the envelope does not hold a Vidima statement")
        if signature["keyid"] not in trusted:
            raise Unverified("the statement is signed with a key that is not trusted")
        key, payload = trusted[signature["keyid"]], payload_of(envelope)
        key.public.verify(b64decode(signature["sig"], validate=True), _signed_bytes(payload))
        if not key.is_trusted_for(payload):
            raise Unverified("the statement is signed with a retired key, and was not on record when that was retired")
    except InvalidSignature:
        raise Unverified("the signature does not match its statement") from None
    except (KeyError, TypeError, ValueError):
        raise Unverified("the signed envelope is malformed") from None
    return unverified_statement(envelope)
