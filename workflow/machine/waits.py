"""Waiting for a time, or for a value from outside."""

from datetime import datetime
from typing import Any

from workflow.errors import Refused
from workflow.machine.enums import SWEEPER, WORKER, Actor, Kind, Phase, Status, StepStatus
from workflow.machine.patches import unpack
from workflow.machine.reasons import Code
from workflow.machine.state import BranchRecord, DeliveryRecord, ThreadState
from workflow.machine.steps import close_step
from workflow.machine.transitions import go_on

MAX_KEPT_VALUES = 1_000


def begin_wait(state: ThreadState, branch: BranchRecord, deadline: datetime | None) -> None:
    step = state.current_step(branch)
    step.status = StepStatus.WAITING
    state.save_step(step)
    state.set_phase(branch, Phase.WAITING, deadline)
    kept = state.loader.first_kept(branch.node) if state.node(branch).writes else None
    if kept and not _is_too_late(state, kept, branch):
        _hand_over(state, branch, kept, by=WORKER)
    elif state.is_due(branch):
        reach_deadline(state, branch)


def _is_closed(state: ThreadState, branch: BranchRecord) -> bool:
    return state.is_due(branch) or branch.place in state.takes_no_value_at


def _is_too_late(state: ThreadState, kept: DeliveryRecord, branch: BranchRecord) -> bool:
    """Whether the value was sent after the wait's deadline, while the thread had yet to come to it."""
    if branch.place in state.takes_no_value_at:
        return True
    if branch.due_at is None or not state.is_due(branch):
        return False
    [sent] = state.loader.events_at([kept.seq])
    return sent.at > branch.due_at


def reach_deadline(state: ThreadState, branch: BranchRecord) -> None:
    _end_wait(state, branch, Code.DEADLINE(), by=SWEEPER)


def deliver(
    state: ThreadState,
    wait: str,
    patch: bytes,
    key_digest: str | None,
    *,
    by: Actor,
    value_digests: list[str] | None = None,
) -> None:
    """Hand a value to the first branch that waits for one, or keep it."""
    if state.thread.ending in (Status.COMPLETED, Status.CANCELLED) or state.thread.erased_at:
        raise Refused("This thread has ended, so it takes no more values.")
    if state.loader.count_kept(wait) >= MAX_KEPT_VALUES:
        raise Refused(f"{wait} already holds {MAX_KEPT_VALUES:,} values that the thread has not taken.")

    patch_ref = state.changeset.put_blob(patch)
    event = state.changeset.append(Kind.VALUE_SENT, by, {"wait": wait, "patch_ref": patch_ref})
    delivery = state.changeset.deliveries[event.seq] = DeliveryRecord(
        thread_id=state.thread.id,
        seq=event.seq,
        wait=wait,
        key_digest=key_digest,
        value_digests=value_digests,
        patch_ref=patch_ref,
    )
    if branch := _first_waiting(state, wait):
        _hand_over(state, branch, delivery, by=by)


def _first_waiting(state: ThreadState, wait: str) -> BranchRecord | None:
    """A wait that is past its deadline takes no value, even if the sweeper has not ended it yet."""
    state.load(Phase.WAITING, node=wait, limit=1)
    if any(_is_closed(state, each) for each in state.loaded(Phase.WAITING)):
        state.load(Phase.WAITING, node=wait)
    waiting = (each for each in state.loaded(Phase.WAITING) if each.node == wait)
    return next((each for each in waiting if not _is_closed(state, each)), None)


def value_in(patch: bytes) -> Any:
    """The stored value that a delivery's patch appends."""
    return unpack(patch)[0].value[0]


def _hand_over(state: ThreadState, branch: BranchRecord, delivery: DeliveryRecord, *, by: Actor) -> None:
    delivery.step = branch.step
    state.changeset.deliveries[delivery.seq] = delivery
    state.current_step(branch).output_ref = delivery.patch_ref
    if branch.place not in state.keeps_rounds_at:
        branch.state.counters.restart_rounds()
    _end_wait(state, branch, Code.VALUE_ARRIVED(), by=by)


def _end_wait(state: ThreadState, branch: BranchRecord, reason: str, *, by: Actor) -> None:
    close_step(state, state.current_step(branch), StepStatus.COMPLETED, reason, by=by)
    go_on(state, branch, reason, by=by)
