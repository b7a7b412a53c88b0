"""Waiting for a time, or for a value from outside."""

from datetime import datetime
from typing import Any

from workflow.errors import Refused
from workflow.rules.actors import SWEEPER, WORKER, Actor
from workflow.rules.movement import go_on
from workflow.rules.patches import unpack
from workflow.rules.records import BranchRecord, DeliveryRecord
from workflow.rules.run import Run
from workflow.rules.steps import close_step
from workflow.rules.words import Kind, Phase, Status, StepStatus

MAX_KEPT_VALUES = 1_000


def begin_wait(run: Run, branch: BranchRecord, deadline: datetime | None) -> None:
    step = run.current_step(branch)
    step.status = StepStatus.WAITING
    run.save_step(step)
    run.set_phase(branch, Phase.WAITING, deadline)
    deliveries = run.archive.deliveries(branch.node) if run.node(branch).writes else []
    if kept := next((delivery for delivery in deliveries if delivery.step is None), None):
        _hand_over(run, branch, kept, by=WORKER)
    elif run.is_due(branch):
        reach_deadline(run, branch)


def reach_deadline(run: Run, branch: BranchRecord) -> None:
    _end_wait(run, branch, "its time came", by=SWEEPER)


def deliver(
    run: Run, wait: str, patch: bytes, key_digest: str | None, *, by: Actor, value_digests: list[str] | None = None
) -> None:
    """Hand a value to the first branch that waits for one, or keep it."""
    if run.thread.ending in (Status.COMPLETED, Status.CANCELLED) or run.thread.erased_at:
        raise Refused("This thread has ended, so it takes no more values.")
    if sum(delivery.step is None for delivery in run.archive.deliveries(wait)) >= MAX_KEPT_VALUES:
        raise Refused(f"{wait} already holds {MAX_KEPT_VALUES:,} values that the thread has not taken.")

    patch_ref = run.journal.keep(patch)
    event = run.journal.append(Kind.VALUE_SENT, by, {"wait": wait, "patch_ref": patch_ref})
    delivery = run.journal.deliveries[event.seq] = DeliveryRecord(
        thread_id=run.thread.id,
        seq=event.seq,
        wait=wait,
        key_digest=key_digest,
        value_digests=value_digests,
        patch_ref=patch_ref,
    )
    # Past its deadline a wait has lost the race, whether or not the sweeper has come by.
    waiting = (branch for branch in run.in_phase(Phase.WAITING) if branch.node == wait and not run.is_due(branch))
    if branch := next(waiting, None):
        _hand_over(run, branch, delivery, by=by)


def value_in(patch: bytes) -> Any:
    """The stored value that a delivery's patch appends."""
    return unpack(patch)[0].value[0]


def _hand_over(run: Run, branch: BranchRecord, delivery: DeliveryRecord, *, by: Actor) -> None:
    delivery.step = branch.step
    run.journal.deliveries[delivery.seq] = delivery
    run.current_step(branch).output_ref = delivery.patch_ref
    _end_wait(run, branch, "a value arrived", by=by)


def _end_wait(run: Run, branch: BranchRecord, reason: str, *, by: Actor) -> None:
    close_step(run, run.current_step(branch), StepStatus.COMPLETED, reason, by=by)
    go_on(run, branch, reason, by=by)
