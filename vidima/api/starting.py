"""Starting a thread at most once for an `Idempotency-Key`."""

import json
from typing import Any
from uuid import UUID

from django.db import IntegrityError, transaction

from vidima.api.problems import invalid
from vidima.models import StartKey
from workflow.definition.loading import flow_named
from workflow.engine.starting import Started, key_digest, start_thread
from workflow.errors import Refused
from workflow.models import Blob, Thread
from workflow.rules.actors import Actor
from workflow.signing.canonical import sha256


def start_once(flow: str, values: dict[str, Any], *, by: Actor, key: str | None) -> Started:
    if key is None:
        return _start(flow, values, by)
    used = StartKey.objects.filter(actor=by.id, key_digest=key_digest(key)).select_related("thread")
    if (first := used.first()) is None:
        try:
            with transaction.atomic():
                started = _start(flow, values, by)
                digest = _body_digest(started.id, values)
                StartKey.objects.create(
                    thread_id=started.id, actor=by.id, key_digest=str(key_digest(key)), body_digest=str(digest)
                )
            return started
        except IntegrityError:
            # Another call with this key committed first, and this one's thread is rolled back.
            if (first := used.first()) is None:
                raise
    if first.thread.flow != flow or _body_digest(first.thread_id, values) not in (first.body_digest, None):
        raise Refused(f"This Idempotency-Key started thread {first.thread_id}, from a different body.")
    return Started(first.thread_id, is_new=False)


def _start(name: str, values: dict[str, Any], by: Actor) -> Started:
    try:
        flow = flow_named(name)
    except Refused as refusal:
        raise invalid({"flow": str(refusal)}) from None
    return start_thread(flow, values, by=by)


def _body_digest(thread_id: UUID, values: dict[str, Any]) -> str | None:
    """Salted like the thread's inputs, so that once those are erased nobody can guess them from it. None by then."""
    inputs = Blob.objects.filter(chain=thread_id, digest__in=Thread.objects.filter(id=thread_id).values("input_ref"))
    salt = inputs.values_list("salt", flat=True).first()
    return sha256(bytes(salt) + json.dumps(values, sort_keys=True).encode()) if salt else None
