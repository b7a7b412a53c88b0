"""Starting a thread. A flow has one space of keys, whoever starts it and from wherever."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import IntegrityError, connection, transaction

from workflow.definition.encoding import encode_inputs
from workflow.definition.flow import Flow
from workflow.definition.stored_json import Json, plain
from workflow.definition.values import Budget
from workflow.engine import clock, content
from workflow.engine.changing import apply, commit
from workflow.engine.definitions import code_for, ensure_registered
from workflow.engine.keys import key_from
from workflow.engine.reading import StoredArchive, is_paused
from workflow.engine.tables import select
from workflow.errors import InvalidInput
from workflow.models import Thread
from workflow.rules import control
from workflow.rules.actors import Actor
from workflow.rules.patches import Change, Verb, pack, unpack
from workflow.rules.records import ThreadRecord
from workflow.rules.run import Run
from workflow.running.idempotency import Given, Key, KeyReused
from workflow.signing.keys import keyring


class Started(NamedTuple):
    id: UUID
    is_new: bool  # False where the key had been used


def start_thread(
    flow: Flow[Any],
    values: Mapping[str, object],
    *,
    by: Actor,
    key: str | None = None,
    bulk: bool = False,
    budget: Budget | None = None,
    validated: bool = False,
) -> Started:
    """Joins the caller's transaction, if there is one. `validated` says that a form has already typed the values.

    Raises `InvalidInput` for values that do not fit, and `KeyReused` if the key started a thread from other values.
    """
    given = _given_to(flow, values, validated)
    if (used := key_from(key)) is None:
        return Started(_insert(flow, given.stored(), by=by, bulk=bulk, budget=budget), is_new=True)

    def find() -> UUID | None:
        threads = _threads_with(flow.name, [used.digest])
        # Release 0.1 gave each account of the API its own keys, so there may be several. The caller's comes first.
        for thread in sorted(threads, key=lambda thread: (thread.started_by != by.id, bool(thread.erased_at))):
            own = flow if thread.definition_id == flow.graph.fingerprint else code_for(thread.definition_id) or flow
            if _repeats(given if own is flow else _given_to(own, values, validated), used, thread):
                return thread.id
        if threads:
            raise KeyReused(f"This key has already started thread {threads[0].id}, from other inputs.")
        return None

    def insert() -> UUID:
        stored, digests = given.stored(), given.digests(used)
        return _insert(flow, stored, by=by, bulk=bulk, budget=budget, key_digest=used.digest, input_digests=digests)

    return _once(find, insert)


def start_row(flow: Flow[Any], stored: Mapping[str, Json], key_digests: Sequence[str], *, by: Actor) -> Started:
    """A batch's row, which is already validated. Its keys come from its values; the first is the one to store."""
    insert = partial(_insert, flow, stored, by=by, bulk=True, key_digest=next(iter(key_digests), None))
    return _once(lambda: next((thread.id for thread in _threads_with(flow.name, key_digests)), None), insert)


def _once(find: Callable[[], UUID | None], insert: Callable[[], UUID]) -> Started:
    if first := find():
        return Started(first, is_new=False)
    try:
        return Started(insert(), is_new=True)
    except IntegrityError:
        # Another start with this key committed between the look above and the insert.
        if not (first := find()):
            raise
        return Started(first, is_new=False)


def _insert(
    flow: Flow[Any],
    stored: Mapping[str, Json],
    *,
    by: Actor,
    bulk: bool,
    budget: Budget | None = None,
    key_digest: str | None = None,
    input_digests: list[str] | None = None,
) -> UUID:
    defaults = encode_inputs({name: field for name, field in flow.fields.items() if name not in stored}, {})
    changes = {change.field: change for change in [*defaults, *(Change(Verb.SET, *each) for each in stored.items())]}
    inputs = [changes[name] for name in flow.fields if name in changes]
    ensure_registered(flow)
    now = clock.now()
    thread = ThreadRecord(
        id=uuid4(),
        definition_id=flow.graph.fingerprint,
        flow=flow.name,
        version=flow.version,
        key_digest=key_digest,
        input_digests=input_digests,
        bulk=bulk,
        started_by=by.id,
        started_by_name=by.name,
        facts={field: plain(value) for _, field, value in inputs if field in flow.facts and value is not None},
        created_at=now,
        status_since=now,
        updated_at=now,
    )
    run = Run(flow.graph, thread, {}, StoredArchive(thread.id), keyring, paused=is_paused(flow.name))
    apply(run, lambda run: control.start(run, pack(inputs), budget or flow.budget, by=by))
    with transaction.atomic() if connection.in_atomic_block else nullcontext():
        commit(run, is_new=True)
    return thread.id


def _threads_with(flow: str, key_digests: Sequence[str]) -> list[ThreadRecord]:
    where = "flow = %s AND key_digest = %s ORDER BY key_rank"
    return [ThreadRecord(**row) for digest in key_digests for row in select(Thread, where, flow, digest)]


def _given_to(flow: Flow[Any], values: Mapping[str, object], validated: bool) -> Given:
    return Given({name: flow.fields[name] for name in flow.graph.inputs}, values, validated=validated)


def _repeats(given: Given, key: Key, thread: ThreadRecord) -> bool:
    def read_first() -> dict[str, Json] | None:
        patch = content.read_many(thread.id, [thread.input_ref]).get(thread.input_ref)
        return None if patch is None else {change.field: change.value for change in unpack(patch)}

    try:
        return given.repeats(key, thread.input_digests, read_first)
    except InvalidInput:  # the thread's own inputs were valid, so these are others
        return False
