from collections.abc import Mapping
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import IntegrityError, transaction

from workflow.definition.encoding import encode_inputs
from workflow.definition.flow import Flow
from workflow.engine import clock
from workflow.engine.changing import apply, commit
from workflow.engine.definitions import register
from workflow.engine.reading import StoredArchive
from workflow.models import Pause, Thread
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
    flow: Flow[Any], values: Mapping[str, object], *, by: Actor, key: str | None = None, bulk: bool = False
) -> Started:
    """Joins the caller's transaction, if there is one. Raises `InvalidInput` for values that do not fit."""
    inputs = encode_inputs(flow.fields, values)
    with_key = Thread.objects.filter(flow=flow.name, key_digest=key_digest(key)).values_list("id", flat=True)
    if key is not None and (first := with_key.first()):
        return Started(first, is_new=False)
    register(flow)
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
    paused = Pause.objects.filter(flow=flow.name).exists()
    run = Run(flow.graph, thread, {}, StoredArchive(thread.id), keyring, paused=paused)
    apply(run, lambda run: control.start(run, pack(inputs), flow.budget, by=by))
    try:
        with transaction.atomic():
            commit(run, is_new=True)
    except IntegrityError:
        # Another start with this key committed between the look above and the insert.
        if key is None or not (first := with_key.first()):
            raise
        return Started(first, is_new=False)
    return Started(thread.id, is_new=True)
