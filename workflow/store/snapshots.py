"""Snapshots: a field's folded value, kept so that a process which has not seen a thread need not read every patch.

They are a cache. One that is missing, or whose keyed hash is wrong, is ignored.
"""

import hmac
from uuid import UUID

from workflow.models import Snapshot, Thread
from workflow.signing.canonical import sha256
from workflow.signing.keys import hashing_secret, keyed_hash
from workflow.store.sql import select
from workflow.store.transaction import bounded_transaction


def read(thread_id: UUID, field: str) -> bytes | None:
    for row in select(Snapshot, "thread_id = %s AND field = %s", thread_id, field):
        body = row["body"].encode()
        if hmac.compare_digest(row["mac"].encode(), _mac(thread_id, field, body).encode()):
            return bytes(body)
    return None


def write(thread_id: UUID, field: str, body: bytes) -> None:
    row = Snapshot(thread_id=thread_id, field=field, body=body.decode(), mac=_mac(thread_id, field, body))
    with bounded_transaction():
        # Under the thread's lock, so that a slow worker cannot put content back after an erasure.
        if Thread.objects.select_for_update(no_key=True).filter(id=thread_id, erased_at=None).values_list("id"):
            Snapshot.objects.filter(thread_id=thread_id, field=field).delete()
            row.save(force_insert=True)


def _mac(thread_id: UUID, field: str, body: bytes) -> str:
    return keyed_hash(hashing_secret(), f"vidima-snapshot-1:{thread_id}:{field}:{sha256(body)}")
