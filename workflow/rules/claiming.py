"""Giving a ready branch to a worker, under a lease."""

from datetime import timedelta

from workflow.config import config
from workflow.definition.graph import NodeKind
from workflow.rules import approvals, effects, repeats
from workflow.rules.actors import WORKER
from workflow.rules.jobs import Job, Worker
from workflow.rules.movement import fail
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.spending import remaining
from workflow.rules.status import advance
from workflow.rules.steps import audited, open_step
from workflow.rules.words import Cause, Kind, Phase, Task


def claim(run: Run, worker: Worker, *, prefer: str | None = None) -> Job | None:
    # A claim whose commit went through, though the worker never heard so.
    for running in run.in_phase(Phase.RUNNING):
        if running.worker == worker.name:
            return _job(run, running)

    while branch := _next_due(run, prefer):
        if branch.task != Task.ATTEMPT or _begin_attempt(run, branch, worker):
            run.set_phase(branch, Phase.RUNNING, run.now + timedelta(seconds=config().lease_seconds))
            branch.worker = worker.name
            return _job(run, branch)
    return None


def claimable(run: Run, branch: BranchRecord) -> bool:
    return branch.phase == Phase.READY and run.is_due(branch) and not run.paused


def owner(run: Run, job: Job) -> BranchRecord | None:
    """The job's branch, if the job still holds it. An expired lease holds until someone takes it away."""
    branch = run.branches.get(job.path)
    if branch is None or branch.phase != Phase.RUNNING:
        return None
    held = (branch.worker, branch.place, branch.task, branch.step) == (job.worker, job.place, job.task, job.step)
    return branch if held else None


def postpone(run: Run) -> None:
    """Leave a thread for a worker that has its definition, and say so."""
    for branch in run.in_phase(Phase.READY):
        if run.is_due(branch):
            run.set_phase(branch, Phase.READY, run.now + timedelta(seconds=config().lease_seconds))
            run.lacks_definition = True


def _next_due(run: Run, prefer: str | None) -> BranchRecord | None:
    advance(run)
    due = [branch for branch in run.in_phase(Phase.READY) if claimable(run, branch)]
    return next((branch for branch in due if branch.path == prefer), due[0] if due else None)


def _begin_attempt(run: Run, branch: BranchRecord, worker: Worker) -> bool:
    if repeats.divert(run, branch):
        return False
    node, visit, limit = repeats.as_guarded(run, branch), branch.memory.visit, config().max_steps
    out_of_steps = run.thread.step_count >= limit
    if visit.in_doubt and (out_of_steps or _key_is_forgotten(run, branch)):
        why = "the thread is out of steps" if out_of_steps else "its service no longer remembers the key"
        effects.hold(run, branch, f"{run.current_step(branch).reason}, and {why}", by=WORKER)
        return False
    if out_of_steps:
        fail(run, branch, Cause.STEPS, f"The thread reached the limit of {limit:,} steps, at {node.name}.")
        return False
    if node.approval and not approvals.spend(branch, node):
        fail(run, branch, Cause.UNVERIFIED, f"{node.name} did not run: it has no unused approval.")
        return False

    step = open_step(run, branch, worker)
    if node.is_effect:
        opened = [verdict.opened for verdict in approvals.held(branch.memory, node, branch.place).values()]
        run.journal.append(Kind.STEP_STARTED, WORKER, {**audited(step), "approvals": opened})
        if run.thread.restored and not visit.cleared:
            effects.hold(run, branch, "may have run after the backup that this database was restored from", by=WORKER)
            return False
    return True


def _key_is_forgotten(run: Run, branch: BranchRecord) -> bool:
    node, first_tried = run.node(branch), branch.memory.visit.first_tried
    ttl = timedelta(seconds=node.limits.key_ttl_seconds)
    return node.kind == NodeKind.IDEMPOTENT and first_tried is not None and run.now >= first_tried + ttl


def _job(run: Run, branch: BranchRecord) -> Job:
    return Job(
        thread_id=run.thread.id,
        input_ref=run.thread.input_ref,
        task=branch.task,
        node=repeats.as_guarded(run, branch),
        path=branch.path,
        place=branch.place,
        step=branch.step,
        worker=branch.worker,
        memory=branch.memory,
        remaining=remaining(run),
    )
