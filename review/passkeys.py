"""Passkey signatures on decisions: the challenge for the browser, and its response. See `workflow.signing.passkeys`."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser
from django.core import signing
from fido2.utils import websafe_encode

from review.accounts.actions import enrolment_of, passkeys_of, relying_party
from review.models import ReviewRequest
from workflow.errors import Refused
from workflow.machine.blobs import SALT_BYTES
from workflow.machine.enums import Actor, checked_comment
from workflow.machine.items import ItemChanges
from workflow.runtime.items import checked_changes
from workflow.signing.canonical import sha256, timestamp
from workflow.signing.passkeys import Assertion, challenge_for
from workflow.store import blobs, clock
from workflow.store.queries import code_of

TIME_TO_SIGN = timedelta(minutes=5)
_PURPOSE = "vidima.review.passkey"


@dataclass(frozen=True)
class Signature:
    """Not yet verified. The engine verifies it against the statement that it is about to sign."""

    assertion: Assertion
    comment_salt: bytes


def prepare(
    request: ReviewRequest,
    *,
    by: AbstractBaseUser,
    outcome: str,
    manifest_digest: str,
    comment: str,
    items: ItemChanges | None = None,
) -> dict[str, Any]:
    """The options that the browser passes to the authenticator. It posts `prepared` back with the response."""
    comment = checked_comment(comment, noun="comment")
    salt = os.urandom(SALT_BYTES)
    at = timestamp(clock.now())
    intent: dict[str, Any] = {
        "chain": str(request.thread_id),
        "manifest": manifest_digest,
        "outcome": outcome,
        "actor": Actor.of(by).id,
        "comment_ref": sha256(salt + comment.encode()) if comment else None,
    }
    if items and (ref := request.manifest.subject.ref):
        subject = blobs.read_json(request.thread_id, ref)
        if changes := checked_changes(code_of(request.thread), request.gate, subject, items):
            intent["items"], _ = changes.claim(request.thread_id, subject, salt)
    credentials = [passkey.credential_id for passkey in passkeys_of(by)]
    if not credentials:
        raise Refused("Your account has no passkey.")
    return {
        "challenge": websafe_encode(challenge_for(intent, at)),
        "rp_id": relying_party(),
        "credentials": credentials,
        "prepared": signing.dumps([at, salt.hex()], salt=_PURPOSE),
    }


def read_signature(posted: str, *, by: AbstractBaseUser) -> Signature:
    """The public key comes from `by`'s account and never from the browser."""
    try:
        answer = json.loads(posted)
        at, salt = signing.loads(answer["prepared"], salt=_PURPOSE, max_age=TIME_TO_SIGN)
        passkey = next((each for each in passkeys_of(by) if each.credential_id == answer["credential_id"]), None)
        if passkey is None:
            raise Refused("Nothing was recorded: that passkey is not one of your account's.")
        assertion = Assertion(
            prepared_at=at,
            enrolled=enrolment_of(passkey, by),
            rp_id=relying_party(),
            credential_id=passkey.credential_id,
            public_key=websafe_encode(passkey.public_key),
            **{part: answer[part] for part in ("authenticator_data", "client_data", "signature")},
        )
    except signing.SignatureExpired:
        raise Refused("Nothing was recorded: the passkey took too long to sign. Try again.") from None
    except (signing.BadSignature, KeyError, TypeError, ValueError, RecursionError):
        raise Refused("Nothing was recorded: the passkey's answer is malformed.") from None
    return Signature(assertion, bytes.fromhex(salt))
