"""What an admin does to repair a thread: patch its state, or fork it. Each can be previewed first.

Pages and commands call these, after checking that the caller has the role.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from workflow.definition.graph import START
from workflow.definition.stored_json import Json
from workflow.errors import Refused, Unverified
from workflow.machine import forks, lifecycle, repairs
from workflow.machine.enums import Actor, Kind, Phase, Priority, checked_comment
from workflow.machine.patches import Fold, facts_in, fold_before, moves_of, path_of
from workflow.machine.state import BranchRecord, StepRecord, ThreadRecord, ThreadState
from workflow.models import Event, Step, Thread
from workflow.runtime.flow import Flow
from workflow.runtime.fork_source import KINDS, Source
from workflow.runtime.forks import Start, find_start, plan_fork
from workflow.runtime.registry import flow_named
from workflow.runtime.repairs import changed_values, plan_patch, state_at
from workflow.signing.keys import keyring
from workflow.store import clock, families, queries
from workflow.store.queries import DatabaseLoader, code_in, code_of, load_state, records, thread_uuid
from workflow.store.transaction import apply, change, commit, snapshot
from workflow.workspaces import copy_workspace, remove_workspace


@dataclass(frozen=True)
class Preview:
    before: Mapping[str, Json]  # the whole state, in stored form
    changed: Mapping[str, Json]
    consequences: list[str]
    token: int  # given back as `seen`, it makes the action refuse if the preview no longer holds


class Editable(NamedTuple):
    """What a form for new values starts from."""

    flow: Flow[Any]
    values: Mapping[str, Json]


def state_to_patch(thread_id: UUID | str, *, step: int | None = None) -> Editable:
    with snapshot():
        state = _read(thread_id)
        return Editable(code_of(state.thread), _patchable(state, step)[1])


def preview_patch(thread_id: UUID | str, given: Mapping[str, object], *, step: int | None = None) -> Preview:
    """`step` is any step of the branch to patch, and is needed only inside a fork or a map."""
    with snapshot():
        state = _read(thread_id)
        branch, before = _patchable(state, step)
        plan = plan_patch(code_of(state.thread), state, branch, before, given)
    changed = {change.field: change.value for change in plan.changes}
    return Preview(before, changed, _patch_consequences(state, plan), state.thread.seq)


def patch_thread(
    thread_id: UUID | str,
    given: Mapping[str, object],
    *,
    by: Actor,
    authenticated: str,
    reason: str,
    step: int | None = None,
    seen: int | None = None,
) -> list[str]:
    """Returns its consequences, in words. Raises `InvalidInput` for values that do not fit."""

    def patch(state: ThreadState) -> list[str]:
        if seen not in (None, state.thread.seq):
            raise Refused("This thread has changed since the preview, so nothing was patched. Look at it again.")
        repairs.branch_to_patch(state, _path_of_step(state, step))  # an ended thread cannot be upgraded
        flow = code_in(state)
        plan = plan_patch(flow, state, *_patchable(state, step), given)
        consequences = _patch_consequences(state, plan)
        repairs.patch(state, plan, reason, facts=flow.facts, by=by, authenticated=authenticated)
        return consequences

    return change(thread_id, patch)


def _read(thread_id: UUID | str) -> ThreadState:
    state = load_state(thread_uuid(thread_id), lock=False)
    state.begin(clock.now())
    return state


def _patchable(state: ThreadState, step: int | None) -> tuple[BranchRecord, dict[str, Json]]:
    branch, thread = repairs.branch_to_patch(state, _path_of_step(state, step)), state.thread
    # The patch of an upgrade in this changeset is not stored yet. It adds only defaults.
    stored = [move for move in moves_of(thread) if all(move.seq != each.seq for each in state.changeset.events)]
    try:
        return branch, state_at(branch, queries.stored_patches(thread.id, thread.input_ref, moves=stored))
    except Unverified as fault:
        raise Refused(f"This thread's state cannot be read: {fault}.") from fault


def _path_of_step(state: ThreadState, step: int | None) -> str | None:
    if step is not None and not 1 <= step <= state.thread.step_count:
        raise Refused(f"This thread has no step {step}.")
    return None if step is None else path_of(state.step(step).place)


def _patch_consequences(state: ThreadState, plan: repairs.Plan) -> list[str]:
    lines = [f"The approval at {gate} no longer counts." for gate in plan.voided]
    if plan.branch.phase == Phase.REVIEW:
        lines.append(f"The open request at {plan.node} is withdrawn, with any approvals that it has.")
    if state.graph.is_gate(plan.target):
        lines.append(f"Reviewers get a new request at {plan.target}.")
    if plan.is_local:
        lines.append("Only this branch sees the new value, until its join.")
    if state.thread.ending:
        lines.append(f"The thread stays failed. Once it is retried, it goes on at {plan.target}.")
    elif not state.graph.is_gate(plan.target):
        lines.append(f"The thread goes on at {plan.target}.")
    return lines


def state_to_fork(thread_id: UUID | str, step: int) -> Editable:
    with snapshot():
        _, flow, start = _forkable(_read(thread_id), step)
    return Editable(flow, start.values)


def preview_fork(thread_id: UUID | str, step: int, given: Mapping[str, object], *, by: Actor) -> Preview:
    with snapshot():
        source, flow, start = _forkable(_read(thread_id), step)
        plan = plan_fork(source, start, flow, given, by=by)
        changed = changed_values(flow, start.values, given, with_inputs=True)
        consequences = _fork_consequences(source.thread, plan, step, flow)
        return Preview(start.values, changed, consequences, _count_forks(source.thread.id))


class Forked(NamedTuple):
    id: UUID
    consequences: list[str]


def fork_thread(
    thread_id: UUID | str,
    step: int,
    given: Mapping[str, object],
    *,
    by: Actor,
    authenticated: str,
    reason: str,
    seen: int | None = None,
) -> Forked:
    """Start a thread of the newest version, from the state before that step. The source goes on as it would."""
    checked_comment(reason, needed_for="A fork")
    queries.ensure_registered(flow_named(_read(thread_id).thread.flow))  # before the source is locked
    fork_id = uuid4()

    def fork(state: ThreadState) -> Forked:
        if seen not in (None, _count_forks(state.thread.id)):
            raise Refused("This thread has been forked since the preview, so no second fork was started.")
        # An earlier source that sets out to undo an effect is then either seen here, or sees the new fork.
        for earlier in families.taken_over(state.thread.id):
            list(Thread.objects.select_for_update(no_key=True).filter(id=earlier).values_list("id"))
        source, flow, start = _forkable(state, step)
        plan = plan_fork(source, start, flow, given, by=by)
        consequences = _fork_consequences(state.thread, plan, step, flow)
        new = _new_thread(fork_id, flow, plan, by, max(state.thread.priority, Priority.NORMAL))

        def begin(new: ThreadState) -> None:
            forks.start(new, plan, flow.budget, reason, by=by, authenticated=authenticated)
            if state.thread.restored:  # its source may have run effects that the database has lost
                lifecycle.mark_restored(new, by=by)

        apply(new, begin)
        forks.note_fork(state, plan, fork_id, by=by)
        copy_workspace(state.thread.id, fork_id)
        commit(new, is_new=True)
        return Forked(fork_id, consequences)

    try:
        return change(thread_id, fork)
    except Exception:
        if not Thread.objects.filter(id=fork_id).exists():
            remove_workspace(fork_id)  # no erasure would ever reach it
        raise


def _new_thread(id: UUID, flow: Flow[Any], plan: forks.Plan, by: Actor, priority: int) -> ThreadState:
    thread = ThreadRecord.new(
        id, flow.graph, by, clock.now(), priority=priority, facts=facts_in(plan.inputs, flow.facts)
    )
    return ThreadState(flow.graph, thread, {}, DatabaseLoader(id), keyring, paused=queries.is_paused(flow.name))


def _forkable(state: ThreadState, step: int) -> tuple[Source, Flow[Any], Start]:
    thread, flow = state.thread, flow_named(state.thread.flow)
    row = Thread.objects.get(id=thread.id)

    def state_before(step: StepRecord) -> Fold:
        earlier = [move for move in moves_of(thread) if move.steps < step.number]
        return fold_before(step.place, queries.stored_patches(thread.id, thread.input_ref, moves=earlier))

    source = Source(
        thread=thread,
        steps=records(StepRecord, Step.objects.filter(thread_id=thread.id).order_by("number")),
        events=state.loader.events(KINDS),
        taken_over=families.taken_over(thread.id),
        events_of=lambda id: DatabaseLoader(id).events(KINDS),
        flow_at=lambda number: queries.stored_flow(row.definition_at(step=number)),
        state_before=state_before,
        blob=state.loader.blob,
    )
    try:
        return source, flow, find_start(source, step, flow)
    except Unverified as fault:
        raise Refused(f"This thread's state cannot be read: {fault}.") from fault


def _count_forks(thread_id: UUID) -> int:
    return Event.objects.filter(chain=thread_id, kind=Kind.FORK_STARTED).count()


def _fork_consequences(source: ThreadRecord, plan: forks.Plan, asked: int, flow: Flow[Any]) -> list[str]:
    where = "the beginning" if plan.node == START else plan.node
    lines = [f"A new thread starts at {where} on version {flow.version}, from the state before step {plan.step}."]
    if plan.step != asked:
        lines.append(
            f"It cannot start from step {asked}: a fork takes over no approval, branch, failure or undone effect."
        )
    relatives = {source.id, *Thread.objects.filter(family=plan.family).values_list("id", flat=True)}
    taken_over = families.taken_over(source.id) | {source.id: plan.step}
    performed = (step for step in families.performed_by(relatives) if step.number >= taken_over.get(step.thread_id, 0))
    if names := ", ".join(dict.fromkeys(step.node for step in performed)):
        lines.append(f"Already run from that step on: {names}. An effect that could repeat one waits for an admin.")
    if not source.ending:
        lines.append("This thread goes on as well. If both come to one effect, the second waits for an admin.")
    return lines
