from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import IntegrityError, connection, transaction

from workflow.definition.encoding import encode_inputs
from workflow.definition.flow import Flow
from workflow.definition.values import Budget
from workflow.engine import clock
from workflow.engine.changing import apply, commit
from workflow.engine.definitions import ensure_registered
from workflow.engine.reading import StoredArchive, is_paused
from workflow.engine.tables import select
from workflow.models import Thread
from workflow.rules import control
from workflow.rules.actors import Actor
from workflow.rules.patches import pack
from workflow.rules.records import ThreadRecord
from workflow.rules.run import Run
from workflow.signing.canonical import sha256
from workflow.signing.keys import keyring


class Started(NamedTuple):
    id: UUID
    is_new: bool  # False where the key had been used


def key_digest(key: str | None) -> str | None:
    """A key may be any text, and may be content, so its digest is what is kept."""
    return None if key is None else sha256(key.encode(errors="backslashreplace"))


def start_thread(
    flow: Flow[Any],
    values: Mapping[str, object],
    *,
    by: Actor,
    key: str | None = None,
    bulk: bool = False,
    budget: Budget | None = None,
) -> Started:
    """Joins the caller's transaction, if there is one. Raises `InvalidInput` for values that do not fit."""
    inputs = encode_inputs(flow.fields, values)
    if first := _thread_with(flow.name, key):
        return Started(first, is_new=False)
    ensure_registered(flow)
    now = clock.now()
    thread = ThreadRecord(
        id=uuid4(),
        definition_id=flow.graph.fingerprint,
        flow=flow.name,
        version=flow.version,
        key_digest=key_digest(key),
        bulk=bulk,
        started_by=by.id,
        started_by_name=by.name,
        facts={field: value for _, field, value in inputs if field in flow.facts and value is not None},
        created_at=now,
        status_since=now,
        updated_at=now,
    )
    run = Run(flow.graph, thread, {}, StoredArchive(thread.id), keyring, paused=is_paused(flow.name))
    apply(run, lambda run: control.start(run, pack(inputs), budget or flow.budget, by=by))
    try:
        with transaction.atomic() if connection.in_atomic_block else nullcontext():
            commit(run, is_new=True)
    except IntegrityError:
        # Another start with this key committed between the look above and the insert.
        if not (first := _thread_with(flow.name, key)):
            raise
        return Started(first, is_new=False)
    return Started(thread.id, is_new=True)


def _thread_with(flow: str, key: str | None) -> UUID | None:
    found = [] if key is None else select(Thread, "flow = %s AND key_digest = %s", flow, key_digest(key))
    return found[0]["id"] if found else None
