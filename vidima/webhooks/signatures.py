"""Symmetric signatures, as Standard Webhooks lays them down."""

import hmac
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence

PREFIX = "whsec_"


def new_secret() -> str:
    return PREFIX + b64encode(secrets.token_bytes(32)).decode()


def signed_headers(message_id: str, body: str, keys: Sequence[str]) -> dict[str, str]:
    now = str(int(time.time()))
    signed = f"{message_id}.{now}.{body}".encode()
    digests = (hmac.digest(b64decode(key.removeprefix(PREFIX)), signed, "sha256") for key in keys)
    signature = " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests)
    return {"webhook-id": message_id, "webhook-timestamp": now, "webhook-signature": signature}
