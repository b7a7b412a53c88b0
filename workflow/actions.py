"""What people and programs do to threads: start, send a value, decide, settle, cancel, retry and pause.

Pages, commands and the API all call these, after checking who the caller is and that they have the role.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import IntegrityError, connection, transaction
from django.db.models import F

from workflow.definition.graph import Change, Verb
from workflow.definition.state import Append, Local, Sum, encode_inputs, encode_outside_value
from workflow.definition.stored_json import Json, drawable
from workflow.definition.values import Budget
from workflow.errors import InvalidInput, Refused, Unverified
from workflow.machine import decisions, effects, gates, lifecycle
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Cause, Kind, Outcome, Priority, Status, checked_comment
from workflow.machine.manifest import Manifest
from workflow.machine.patches import facts_in, fold_before, moves_of, pack, unpack
from workflow.machine.reasons import Code
from workflow.machine.state import BranchRecord, ThreadRecord, ThreadState
from workflow.machine.waits import value_in
from workflow.machine.wording import sentence
from workflow.models import Definition, Event, Pause, Thread
from workflow.runtime.discrepancies import check_output
from workflow.runtime.edits import edited_subject
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import Given, Key, KeyReused, deliver_once
from workflow.runtime.items import for_decision
from workflow.store import blobs, clock
from workflow.store.keys import key_from
from workflow.store.queries import (
    code_for,
    code_in,
    graph_with,
    load_state,
    state_to_start,
    stored_patches,
)
from workflow.store.sql import select
from workflow.store.transaction import apply, change, commit, installation_chain


class Started(NamedTuple):
    id: UUID
    is_new: bool  # False where the key had been used


def start_thread(
    flow: Flow[Any],
    values: Mapping[str, object],
    *,
    by: Actor,
    key: str | None = None,
    priority: Priority = Priority.NORMAL,
    budget: Budget | None = None,
    validated: bool = False,
) -> Started:
    """Joins the caller's transaction, if there is one. `validated` says that a form has already typed the values.

    A key is unique within a flow, whoever starts the thread.
    Raises `InvalidInput` for values that do not fit, and `KeyReused` if the key started a thread from other values.
    """
    if not isinstance(budget, Budget | None):
        raise Refused(f"A budget must be a Budget, such as Budget(tokens=9000), not {type(budget).__name__}.")
    given = _given_to(flow, values, validated)
    if (used := key_from(key)) is None:
        return Started(_insert(flow, given.stored(), by=by, priority=priority, budget=budget), is_new=True)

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
        return _insert(
            flow, stored, by=by, priority=priority, budget=budget, key_digest=used.digest, input_digests=digests
        )

    return _find_or_insert(find, insert)


def start_row(flow: Flow[Any], stored: Mapping[str, Json], key_digests: Sequence[str], *, by: Actor) -> Started:
    """A batch's row, which is already validated. Its keys come from its values; the first is the one to store."""
    insert = partial(
        _insert, flow, stored, by=by, priority=Priority.LOW, bulk=True, key_digest=next(iter(key_digests), None)
    )
    return _find_or_insert(lambda: next((thread.id for thread in _threads_with(flow.name, key_digests)), None), insert)


def _find_or_insert(find: Callable[[], UUID | None], insert: Callable[[], UUID]) -> Started:
    if first := find():
        return Started(first, is_new=False)
    try:
        return Started(insert(), is_new=True)
    except IntegrityError:
        # Another start with this key committed between the lookup above and the insert.
        if not (first := find()):
            raise
        return Started(first, is_new=False)


def _insert(
    flow: Flow[Any],
    stored: Mapping[str, Json],
    *,
    by: Actor,
    priority: Priority,
    bulk: bool = False,
    budget: Budget | None = None,
    key_digest: str | None = None,
    input_digests: list[str] | None = None,
) -> UUID:
    defaults = encode_inputs({name: field for name, field in flow.fields.items() if name not in stored}, {})
    changes = {change.field: change for change in [*defaults, *(Change(Verb.SET, *each) for each in stored.items())]}
    inputs = [changes[name] for name in flow.fields if name in changes]
    thread = ThreadRecord.new(
        uuid4(),
        flow.graph,
        by,
        clock.now(),
        key_digest=key_digest,
        input_digests=input_digests,
        bulk=bulk,
        priority=priority,
        facts=facts_in(inputs, flow.facts),
    )
    state = state_to_start(flow, thread)
    apply(state, lambda state: lifecycle.start(state, pack(inputs), budget or flow.budget, by=by))
    with transaction.atomic() if connection.in_atomic_block else nullcontext():
        commit(state, is_new=True)
    return thread.id


def _threads_with(flow: str, key_digests: Sequence[str]) -> list[ThreadRecord]:
    where = "flow = %s AND key_digest = %s ORDER BY key_rank"
    return [ThreadRecord(**row) for digest in key_digests for row in select(Thread, where, flow, digest)]


def _given_to(flow: Flow[Any], values: Mapping[str, object], validated: bool) -> Given:
    return Given({name: flow.fields[name] for name in flow.graph.inputs}, values, validated=validated)


def _repeats(given: Given, key: Key, thread: ThreadRecord) -> bool:
    def read_first() -> dict[str, Json] | None:
        patch = blobs.read_many(thread.id, [thread.input_ref]).get(thread.input_ref)
        return None if patch is None else {change.field: change.value for change in unpack(patch)}

    try:
        return given.repeats(key, thread.input_digests, read_first)
    except InvalidInput:  # the thread's own inputs were valid, so these are others
        return False


def cancel_thread(thread_id: UUID | str, *, by: Actor, reason: str) -> None:
    change(thread_id, lambda state: lifecycle.cancel(state, reason, by=by))


def retry_thread(thread_id: UUID | str, *, by: Actor, reason: str) -> None:
    change(thread_id, lambda state: lifecycle.retry(state, reason, by=by))


def raise_budget(thread_id: UUID | str, budget: Budget, *, by: Actor, authenticated: str, reason: str) -> None:
    change(thread_id, lambda state: lifecycle.raise_budget(state, budget, reason, by=by, authenticated=authenticated))


def pause_flow(flow: str, *, by: Actor, reason: str) -> None:
    """Steps that are running finish; no other starts. Threads can still be started, and requests decided."""
    reason = checked_comment(reason, needed_for="Pausing")
    if not Definition.objects.filter(flow=flow).exists():
        raise Refused(f"There is no flow called {flow!r}.")
    with installation_chain() as chain:
        if Pause.objects.filter(flow=flow).exists():
            raise Refused(f"{flow} is already paused.")
        reason_ref = chain.put_blob(reason)
        chain.append(Kind.FLOW_PAUSED, by, {"flow": flow, "reason_ref": reason_ref})
        Pause.objects.create(flow=flow, by_name=str(by), reason_ref=reason_ref, since=chain.now)
    transaction.on_commit(lambda: _update_running_threads(flow, Cause.PAUSED, Code.PAUSED()))


def resume_flow(flow: str, *, by: Actor, reason: str) -> None:
    reason = checked_comment(reason, needed_for="Resuming")
    with installation_chain() as chain:
        if not Pause.objects.filter(flow=flow).delete()[0]:
            raise Refused(f"{flow} is not paused.")
        chain.append(Kind.FLOW_RESUMED, by, {"flow": flow, "reason_ref": chain.put_blob(reason)})
    transaction.on_commit(lambda: _update_running_threads(flow, Cause.WORKING, Code.RESUMED()))


def _update_running_threads(flow: str, cause: Cause, reason: str) -> None:
    """A new revision makes each worker reload its thread, and so see the pause."""
    running = Thread.objects.filter(flow=flow, status=Status.RUNNING, ending="")
    running.update(revision=F("revision") + 1, cause=cause, reason=reason)


def decide_gate(thread_id: UUID, opened: int, decision_input: decisions.DecisionInput) -> EventRecord:
    """Sign the answer and move the thread, in one transaction. `opened` is the seq of the `gate.opened` event.

    Returns the `gate.voted` or `gate.decided` event. Raises `NotOpen` for the loser of a race, and `Refused` otherwise.
    """

    def decide(state: ThreadState) -> EventRecord:
        if decision_input.items:
            return decisions.decide(state, opened, _with_checked_items(state, opened, decision_input))
        if decision_input.outcome != Outcome.EDITED:
            return decisions.decide(state, opened, decision_input)
        gate = decisions.open_branch(state, opened).node
        stored = edited_subject(code_in(state), gate, gates.subject_of(state, opened), decision_input.edit)
        return decisions.decide(state, opened, replace(decision_input, edit=stored))

    return change(thread_id, decide)


def _with_checked_items(
    state: ThreadState, opened: int, decision_input: decisions.DecisionInput
) -> decisions.DecisionInput:
    place, flow, thread = decisions.open_branch(state, opened).place, code_in(state), state.thread

    def values() -> dict[str, Json]:
        return fold_before(
            place, stored_patches(thread.id, thread.input_ref, seen_from=place, moves=moves_of(thread))
        ).values

    manifest, subject = gates.manifest_of(state, opened), gates.subject_of(state, opened)
    return replace(decision_input, items=for_decision(flow, manifest, subject, decision_input.items, values))


def bars_at(thread: Thread, gate: str, opened: int) -> Callable[[Actor], str | None]:
    """Why someone who has not yet voted may not approve, as words that follow "You". Pages show it in advance."""
    graph = graph_with(thread.definition_id)
    # A request may keep the rule of an independent gate at which its subject was edited.
    has_independent = any(node.gate and node.gate.independent for node in graph.nodes.values())
    # It is no gate if the thread has been moved, and the request withdrawn.
    if not (graph.is_gate(gate) and (has_independent or gates.partners(graph, gate))):
        return lambda actor: None
    state = load_state(thread.id, lock=False)
    state.begin(state.thread.updated_at)
    branch = decisions.branch_with_request(state, opened)

    def why_barred(actor: Actor) -> str | None:
        why = decisions.why_barred(state, branch, actor) if branch else None
        return why and sentence(why)

    return why_barred


def settle_effect(
    thread_id: UUID,
    held: int,
    *,
    by: Actor,
    authenticated: str,
    answer: Answer,
    reason: str,
    output: Mapping[str, Any] | None = None,
    acknowledged: bool = False,
    differs: bool | str = False,
) -> EventRecord:
    """Record an admin's answer about an unknown outcome. `held` is the seq of its `effect.unknown` event.

    `output` holds, by field, the value to set, the items to append or the amount to add.
    If it is not what was approved, `differs` must be True, or the digest of the `DiffersFromApproval` raised before.
    """

    def settle(state: ThreadState) -> EventRecord:
        branch = effects.held_branch(state, held)
        changes = _changes(state, state.node(branch).writes, output) if output and answer == Answer.HAPPENED else []
        settlement = effects.Settlement(
            by=by,
            authenticated=authenticated,
            answer=answer,
            reason=reason,
            patch=pack(changes) if changes else None,
            acknowledged=acknowledged,
            discrepancies=_discrepancies(state, branch, changes, differs) if changes else None,
        )
        return effects.settle(state, held, settlement)

    return change(thread_id, settle)


def ask_probe(thread_id: UUID, held: int, *, by: Actor) -> EventRecord | None:
    """Returns None if the probe is already queued or running."""
    return change(thread_id, lambda state: effects.ask_probe(state, held, by=by))


def _discrepancies(
    state: ThreadState, branch: BranchRecord, changes: list[Change], confirmed: bool | str
) -> bytes | None:
    def manifest(seq: int) -> Manifest:
        return Manifest.model_validate(Event.objects.get(chain=state.thread.id, seq=seq).data["manifest"])

    blob = partial(blobs.read, state.thread.id)
    try:
        return check_output(code_in(state), branch, changes, manifest=manifest, blob=blob, confirmed=confirmed)
    except Unverified as fault:
        raise Refused(f"The output cannot be checked against what was approved: {fault}.") from fault


def _changes(state: ThreadState, writes: tuple[str, ...], output: Mapping[str, Any]) -> list[Change]:
    if unknown := [name for name in output if name not in writes]:
        raise InvalidInput(dict.fromkeys(unknown, "the node does not write this field"))
    fields, changes = code_in(state).fields, []
    for name, value in output.items():
        field = fields[name]
        if not isinstance(field, Append):
            verb = Verb.ADD if isinstance(field, Sum) else Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET
            changes.append(Change(verb, name, encode_outside_value(field, value)))
        elif isinstance(value, list | tuple):
            changes.append(Change(Verb.APPEND, name, [encode_outside_value(field, item) for item in value]))
        else:
            raise InvalidInput({name: "give a list of the items to append"})
    return changes


def send_value(
    thread_id: UUID | str, wait: str, value: object, *, by: Actor, key: str | None = None, validated: bool = False
) -> bool:
    """Returns False if this value was already sent with this key. Raises `KeyReused` if another value was."""
    used = key_from(key)

    def send(state: ThreadState) -> bool:
        receiving = [node.name for node in state.graph.nodes.values() if node.takes_values]
        if wait not in receiving:
            known = f"Those that do: {', '.join(receiving)}." if receiving else "It has none that does."
            raise Refused(f"{state.thread.flow} has no wait called {wait!r} that takes a value. {known}")
        (into,) = state.graph.nodes[wait].writes
        given = Given({into: code_in(state).fields[into]}, {into: value}, validated=validated)
        return deliver_once(state, wait, given, used, partial(blobs.read, state.thread.id), by=by)

    return change(thread_id, send)


class Unread(NamedTuple):
    wait: str
    value: Any  # None where content is left out or erased
    sent_by: str
    sent_at: datetime


def unread_values(thread: Thread, *, with_content: bool = True) -> list[Unread]:
    """What was sent to the thread and no wait has taken, oldest first."""
    kept = thread.deliveries.filter(step=None).values("seq")
    sends = list(Event.objects.filter(chain=thread.id, kind=Kind.VALUE_SENT, seq__in=kept).order_by("seq"))
    refs = [event.data["patch_ref"] for event in sends] if with_content and not thread.erased_at else []
    values = {ref: drawable(value_in(patch)) for ref, patch in blobs.read_all(thread.id, refs).items()}
    return [
        Unread(event.data["wait"], values.get(event.data["patch_ref"]), event.actor_name or event.actor, event.at)
        for event in sends
    ]
