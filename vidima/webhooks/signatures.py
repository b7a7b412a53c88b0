"""Symmetric signatures, as Standard Webhooks lays them down."""

import hmac
import secrets
import time
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import Sequence

from cryptography.fernet import Fernet, InvalidToken

from workflow.errors import Refused
from workflow.signing.keys import hashing_secret

PREFIX = "whsec_"


def new_secret() -> str:
    return PREFIX + b64encode(secrets.token_bytes(32)).decode()


def encrypted(secret: str) -> str:
    """As it is stored, so that reading the database is not enough to forge a message."""
    return _cipher().encrypt(secret.encode()).decode()


def decrypted(stored: str) -> str:
    try:
        return _cipher().decrypt(stored).decode()
    except InvalidToken:
        raise Refused("This machine's keys cannot read the signing secret. Restore them, or replace it.") from None


def _cipher() -> Fernet:
    # The label is not UTF-8, so it equals no start or send key, whose keyed hashes are in the database.
    return Fernet(urlsafe_b64encode(hmac.digest(hashing_secret(), b"\xffvidima-webhook-secrets-1", "sha256")))


def signed_headers(message_id: str, body: str, keys: Sequence[str]) -> dict[str, str]:
    now = str(int(time.time()))
    signed = f"{message_id}.{now}.{body}".encode()
    digests = (hmac.digest(b64decode(key.removeprefix(PREFIX)), signed, "sha256") for key in keys)
    signature = " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests)
    return {"webhook-id": message_id, "webhook-timestamp": now, "webhook-signature": signature}
