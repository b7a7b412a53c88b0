"""Committing what a worker hands back, or its silence."""

import random
from datetime import timedelta

from workflow.config import config
from workflow.definition.graph import NodeKind
from workflow.rules import effects, gates, spending, splits, waits
from workflow.rules.actors import SWEEPER, WORKER, Actor
from workflow.rules.claiming import owner
from workflow.rules.jobs import Done, Exit, Failed, Fault, Job, Result, Terms, Until
from workflow.rules.movement import fail, fall_back, leave, queue
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.steps import close_step
from workflow.rules.words import Cause, Phase, StepStatus, Task

RETRIED = (Fault.ERROR, Fault.NOT_PERFORMED, Fault.TIMEOUT, Fault.CRASH)
WITHOUT_EFFECT = (Fault.NOT_PERFORMED, Fault.UNVERIFIED)
STATUS_FOR = {Fault.CRASH: StepStatus.CRASHED, Fault.TIMEOUT: StepStatus.TIMED_OUT}
CAUSE_FOR = {Fault.BUDGET: Cause.BUDGET, Fault.UNVERIFIED: Cause.UNVERIFIED}
LOST_A_CHANGE = "changed the state in place"
MAX_LOST_ROUTES = 3
MAX_RETRY_AFTER_SECONDS = 86_400


def finish(run: Run, job: Job, result: Result) -> None:
    branch = owner(run, job)
    if branch is None:
        effects.record_late(run, job, result)
    elif job.task == Task.PROBE:
        effects.record_probe(run, branch, result)
    elif job.task == Task.ROUTE:
        _routed(run, branch, result)
    elif isinstance(result, Failed):
        _attempt_failed(run, branch, result, by=WORKER)
    elif isinstance(result, Terms):
        gates.open_gate(run, branch, result)
    elif isinstance(result, Until):
        waits.begin_wait(run, branch, result.deadline)
    elif isinstance(result, Done):
        _attempt_succeeded(run, branch, result)


def take_away(run: Run, branch: BranchRecord) -> None:
    """End a job whose lease has run out. A live worker renews its lease and reports a time-out, so this one is lost."""
    if branch.task != Task.ROUTE:
        _end_unfinished(run, branch, Failed(Fault.CRASH, "lost its worker"), by=SWEEPER)
        return
    branch.memory.visit.lost_routes += 1
    if branch.memory.visit.lost_routes < MAX_LOST_ROUTES:
        queue(run, branch, Task.ROUTE)
    else:
        leave(run, branch, Exit(error=f"it lost its worker {MAX_LOST_ROUTES} times"), by=SWEEPER)


def time_out(run: Run, job: Job) -> None:
    """End a job whose worker is alive, and whose code is past its timeout and could not be stopped."""
    if branch := owner(run, job):
        _end_unfinished(run, branch, timed_out(job.node.limits.timeout_seconds), by=WORKER)


def timed_out(seconds: float) -> Failed:
    return Failed(Fault.TIMEOUT, f"timed out after {seconds:g} s")


def _end_unfinished(run: Run, branch: BranchRecord, failed: Failed, *, by: Actor) -> None:
    """The job's code may still be running, and may report a late result."""
    if branch.task == Task.PROBE:
        effects.record_probe(run, branch, failed)
    elif branch.task == Task.ROUTE:
        _routed(run, branch, failed)
    else:
        step = run.current_step(branch)
        step.taken_away = True
        branch.memory.visit.silent.append(step.number)
        _attempt_failed(run, branch, failed, by=by)


def _routed(run: Run, branch: BranchRecord, result: Result) -> None:
    if isinstance(result, Done):
        run.thread.facts |= result.facts
    if isinstance(result, Done) and branch.memory.visit.split:
        splits.join(run, branch)
    else:
        leave(run, branch, result.exit if isinstance(result, Done) else Exit(error=str(result)), by=WORKER)


def _attempt_succeeded(run: Run, branch: BranchRecord, done: Done) -> None:
    step, memory = run.current_step(branch), branch.memory
    spending.lose_open_calls(run, step, by=WORKER)
    step.output_ref = run.journal.keep(done.patch) if done.patch else None
    step.error_ref = run.journal.keep(done.lost_change) if done.lost_change else None
    close_step(run, step, StepStatus.COMPLETED, LOST_A_CHANGE if done.lost_change else "", by=WORKER)
    run.thread.facts |= done.facts
    memory.visit.in_doubt = False
    if not memory.visit.rechecking_for:
        for field in done.written:
            memory.counters.forget_edits(field)
    if done.lost_change:
        branch.task = Task.ROUTE  # so a retry goes on after the effect
        fail(run, branch, Cause.ERROR, f"{step.node} had its effect and its patch stands, but {done.lost_change}.")
    else:
        leave(run, branch, done.exit, by=WORKER)


def _attempt_failed(run: Run, branch: BranchRecord, failed: Failed, *, by: Actor) -> None:
    node, visit, step = run.node(branch), branch.memory.visit, run.current_step(branch)
    spending.lose_open_calls(run, step, by=by)
    if failed.bad_call is not None:
        spending.reject_call(run, failed.bad_call)
    step.error_ref = run.journal.keep(failed.text) if failed.text else None
    visit.in_doubt |= node.is_effect and failed.fault not in WITHOUT_EFFECT and not failed.before_effect

    tries = visit.attempts - visit.forgiven
    again = failed.fault in RETRIED and node.kind != NodeKind.NON_IDEMPOTENT and tries < node.limits.attempts
    if visit.in_doubt and not again:
        effects.hold(run, branch, failed.reason, by=by)
        return
    close_step(run, step, STATUS_FOR.get(failed.fault, StepStatus.FAILED), failed.reason, by=by)
    if again:
        run.set_phase(branch, Phase.READY, run.now + _backoff(failed, tries))
    else:
        counted = f" (attempt {tries} of {node.limits.attempts})" if tries > 1 else ""
        fall_back(run, branch, CAUSE_FOR.get(failed.fault, Cause.ERROR), f"{node.name}{counted} {failed}", by=by)


def _backoff(failed: Failed, tries: int) -> timedelta:
    if failed.fault == Fault.CRASH:
        return timedelta(0)  # it has already waited out a lease
    ceiling = min(config().backoff_seconds * 2 ** min(tries - 1, 32), config().max_backoff_seconds)
    asked_for = min(failed.retry_after, MAX_RETRY_AFTER_SECONDS)
    return timedelta(seconds=max(random.uniform(ceiling / 2, ceiling), asked_for))
