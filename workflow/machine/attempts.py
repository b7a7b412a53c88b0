"""The life of a job: a worker claims it under a lease and reports its result, or the lease expires."""

import random
from datetime import timedelta

from workflow.config import config
from workflow.definition.graph import NodeKind
from workflow.machine import budgets, children, effects, gates, limits, transitions, waits
from workflow.machine.budgets import remaining
from workflow.machine.enums import SWEEPER, WORKER, Actor, Cause, JobKind, Kind, Phase, Placement, StepStatus, one_line
from workflow.machine.lifecycle import advance
from workflow.machine.patches import moves_of
from workflow.machine.reasons import Code, Explanation, read, with_numbers
from workflow.machine.state import BranchRecord, Handover, ThreadState
from workflow.machine.steps import (
    SHARED_SUFFIX,
    ChildInput,
    Done,
    Exit,
    Failed,
    Fault,
    GateInput,
    Job,
    LimitKeys,
    Result,
    Until,
    Worker,
    audited,
    close_step,
    open_step,
)
from workflow.machine.transitions import defer, fail, fall_back, leave, queue

RETRIED = (Fault.ERROR, Fault.NOT_PERFORMED, Fault.POSTPONED, Fault.TIMEOUT, Fault.CRASH)
WITHOUT_EFFECT = (Fault.NOT_PERFORMED, Fault.POSTPONED, Fault.UNVERIFIED)
STATUS_FOR = {Fault.CRASH: StepStatus.CRASHED, Fault.TIMEOUT: StepStatus.TIMED_OUT}
CAUSE_FOR = {Fault.BUDGET: Cause.BUDGET, Fault.UNVERIFIED: Cause.UNVERIFIED}
MAX_LOST_ROUTES = 3
MAX_POSTPONEMENTS = 50
MAX_RETRY_AFTER_SECONDS = 86_400


def claim(state: ThreadState, worker: Worker, *, prefer: str | None = None) -> Job | None:
    # The claim may already be committed, if the worker lost its connection before the reply.
    for running in state.in_phase(Phase.RUNNING):
        if running.worker == worker.name:
            return _job(state, running)
    if worker.fingerprint not in ("", state.thread.definition_id):
        return None  # the thread was moved or upgraded while this worker ran its last job

    while branch := _next_due(state, worker, prefer):
        if _begin(state, branch, worker):
            state.set_phase(branch, Phase.RUNNING, state.now + timedelta(seconds=config().lease_seconds))
            branch.worker = worker.name
            return _job(state, branch)
    return None


def claimable(state: ThreadState, branch: BranchRecord) -> bool:
    return branch.phase == Phase.READY and state.is_due(branch) and not state.paused


def owner(state: ThreadState, job: Job) -> BranchRecord | None:
    """The job's branch, if the job still holds it. An expired lease is valid until it is revoked."""
    branch = state.branches.get(job.path)
    if branch is None or branch.phase != Phase.RUNNING:
        return None
    held = (branch.worker, branch.place, branch.task, branch.step) == (job.worker, job.place, job.task, job.step)
    return branch if held else None


def postpone(state: ThreadState) -> None:
    """Leave the thread for a worker that has its flow's code."""
    for branch in state.in_phase(Phase.READY):
        if state.is_due(branch):
            state.set_phase(branch, Phase.READY, state.now + timedelta(seconds=config().lease_seconds))
            state.lacks_definition = True


def placement_of(state: ThreadState, branch: BranchRecord) -> Placement:
    """A job is isolated if it has already crashed or hung, or if a neighbour's crash would leave it to a person."""
    node = state.node(branch)
    cannot_repeat = node.kind == NodeKind.NON_IDEMPOTENT or branch.task == JobKind.PROBE
    is_isolated = cannot_repeat or node.limits.isolated or branch.state.visit.isolated
    return Placement.ISOLATED if is_isolated else Placement.SHARED


def _next_due(state: ThreadState, worker: Worker, prefer: str | None) -> BranchRecord | None:
    advance(state)
    due: list[BranchRecord] = []
    for branch in state.in_phase(Phase.READY):
        if not claimable(state, branch):
            continue
        if branch.queue != (queue := state.node(branch).limits.queue):  # the flow's code has changed since
            branch.queue = queue
            state.save_branch(branch)
        if worker.takes(queue):
            due.insert(0 if branch.path == prefer else len(due), branch)
    for branch in due:
        if worker.placement in (Placement.ANY, placement_of(state, branch)):
            return branch
    if due:
        first = due[0]
        state.handover = Handover(state.thread.id, placement_of(state, first), first.priority, first.path, len(due))
    return None


def _begin(state: ThreadState, branch: BranchRecord, worker: Worker) -> bool:
    if branch.task == JobKind.ATTEMPT:
        limits.ask_for_keys(state, branch)
    if branch.task == JobKind.ATTEMPT:
        return _begin_attempt(state, branch, worker)
    # A probe asks the same service as its effect.
    return branch.task != JobKind.PROBE or limits.take_for_job(state, branch, worker, step=branch.step)


def _begin_attempt(state: ThreadState, branch: BranchRecord, worker: Worker) -> bool:
    if children.has_open_step(state, branch):
        return True
    if gates.divert(state, branch):
        return False
    node, visit, limit = gates.as_guarded(state, branch), branch.state.visit, config().max_steps
    out_of_steps = state.thread.step_count >= limit and not visit.undoes and _steps_spent(state) >= limit
    if visit.in_doubt and (out_of_steps or _key_has_expired(state, branch)):
        code = Code.HELD_OUT_OF_STEPS if out_of_steps else Code.HELD_KEY_EXPIRED
        effects.hold(state, branch, code(read(state.current_step(branch).reason)), by=WORKER)
        return False
    if out_of_steps:
        fail(state, branch, Cause.STEPS, Code.STEP_LIMIT(limit, node.name))
        return False
    if visit.waits_for and worker.outages and (turn := worker.outages.next_turn(visit.waits_for)):
        defer(state, branch, Code.AWAITS_MODEL(turn.endpoint), turn.at)
        return False
    visit.waits_for = ()
    if node.approval and not gates.spend(branch, node):
        fail(state, branch, Cause.UNVERIFIED, Code.NO_APPROVAL(node.name))
        return False
    is_held = node.is_effect and state.thread.restored and not visit.cleared
    if not (is_held or limits.take_for_job(state, branch, worker, step=state.thread.step_count + 1)):
        return False

    step = open_step(state, branch, worker)
    if node.is_effect:
        opened = [result.opened for result in gates.held(branch.state, node, branch.place).values()]
        state.changeset.append(Kind.STEP_STARTED, WORKER, {**audited(step), "approvals": opened})
        if is_held:
            effects.hold(state, branch, Code.HELD_RESTORED(), by=WORKER)
            return False
    return True


def _steps_spent(state: ThreadState) -> int:
    unwritten = sum(step.status == StepStatus.DEFERRED for step in state.changeset.steps.values())
    return state.thread.step_count - state.loader.count_deferred() - unwritten


def _key_has_expired(state: ThreadState, branch: BranchRecord) -> bool:
    node, first_tried = state.node(branch), branch.state.visit.first_tried
    ttl = timedelta(seconds=node.limits.key_ttl_seconds)
    return node.kind == NodeKind.IDEMPOTENT and first_tried is not None and state.now >= first_tried + ttl


def _job(state: ThreadState, branch: BranchRecord) -> Job:
    node = gates.as_guarded(state, branch)
    is_limited = bool(node.limits.shared or branch.state.visit.needs_of_call)
    return Job(
        thread_id=state.thread.id,
        input_ref=state.thread.input_ref,
        task=branch.task,
        node=node,
        path=branch.path,
        place=branch.place,
        step=branch.step,
        worker=branch.worker,
        state=branch.state,
        remaining=remaining(state),
        moves=moves_of(state.thread),
        has_permits=is_limited and branch.task in (JobKind.ATTEMPT, JobKind.PROBE),
    )


def finish(state: ThreadState, job: Job, result: Result) -> None:
    if (job.has_permits or (isinstance(result, Failed) and result.needs)) and not _may_still_act(job, result):
        limits.release(state, job.holder)
    branch = owner(state, job)
    if branch is None:
        effects.record_late(state, job, result)
    elif job.task == JobKind.LIMIT_KEYS:
        _keys_computed(state, branch, result)
    elif job.task == JobKind.PROBE:
        effects.record_probe(state, branch, result)
    elif job.task == JobKind.ROUTE:
        _route_finished(state, branch, result)
    else:
        _attempt_finished(state, branch, result)


def _attempt_finished(state: ThreadState, branch: BranchRecord, result: Result) -> None:
    if isinstance(result, Failed):
        _attempt_failed(state, branch, result, by=WORKER)
    elif isinstance(result, GateInput):
        gates.open_gate(state, branch, result)
    elif isinstance(result, Until):
        waits.begin_wait(state, branch, result.deadline)
    elif isinstance(result, ChildInput):
        children.start(state, branch, result)
    elif isinstance(result, Done):
        _attempt_succeeded(state, branch, result)


def _may_still_act(job: Job, result: Result) -> bool:
    """Whether a service may still be working on the job's request. Its permits then last until its lease would end."""
    is_effect = job.node.is_effect and job.task == JobKind.ATTEMPT
    return is_effect and isinstance(result, Failed) and _may_have_acted(result)


def _may_have_acted(failed: Failed) -> bool:
    return failed.fault not in WITHOUT_EFFECT and not failed.before_effect


def _keys_computed(state: ThreadState, branch: BranchRecord, result: Result, *, by: Actor = WORKER) -> None:
    visit, branch.task = branch.state.visit, JobKind.ATTEMPT
    if isinstance(result, LimitKeys):
        visit.limit_keys = result.keys
        queue(state, branch, JobKind.ATTEMPT)
        return
    assert isinstance(result, Failed)
    visit.isolated |= result.fault == Fault.CRASH
    visit.lost_routes += result.fault == Fault.CRASH and not result.is_spared
    if result.fault == Fault.CRASH and visit.lost_routes < MAX_LOST_ROUTES:
        queue(state, branch, JobKind.LIMIT_KEYS)
    elif visit.in_doubt:
        effects.hold(state, branch, state.current_step(branch).reason, by=by)
    else:
        because = Explanation(Code.LIMIT_KEY_FAILED(branch.node, read(result.reason)), result.message)
        fall_back(state, branch, CAUSE_FOR.get(result.fault, Cause.ERROR), because, by=by)


def revoke_lease(state: ThreadState, branch: BranchRecord, *, by: Actor = SWEEPER) -> None:
    """End a job whose worker is lost: a live one renews the lease or reports a time-out."""
    visit, was_shared = branch.state.visit, branch.worker.endswith(SHARED_SUFFIX)
    if branch.task != JobKind.ROUTE:
        reason = Code.LOST_SHARED_PROCESS() if was_shared else Code.LOST_WORKER()
        _end_unfinished(state, branch, Failed(Fault.CRASH, reason, is_spared=was_shared), by=by)
        return
    visit.isolated = True
    visit.lost_routes += not was_shared
    if visit.lost_routes < MAX_LOST_ROUTES:
        queue(state, branch, JobKind.ROUTE)
    else:
        leave(state, branch, Exit(error=Explanation(Code.ROUTE_LOST_WORKERS(MAX_LOST_ROUTES))), by=by)


def lose_process(state: ThreadState, process: str, *, ran_one_job: bool) -> None:
    """End the jobs of a process that is known to be dead. `process` begins the names of its workers.

    A job that was past its timeout has timed out, unless a neighbour may have kept it from running.
    """
    for branch in state.in_phase(Phase.RUNNING):
        if not branch.worker.startswith(process):
            continue
        seconds = state.node(branch).limits.timeout_seconds
        is_attempt = ran_one_job and branch.task == JobKind.ATTEMPT
        if is_attempt and state.now >= state.current_step(branch).started_at + timedelta(seconds=seconds):
            _end_unfinished(state, branch, timed_out(seconds), by=WORKER)
        else:
            revoke_lease(state, branch, by=WORKER)


def time_out(state: ThreadState, job: Job) -> None:
    """End a job whose worker is alive, and whose code is past its timeout and could not be stopped."""
    if branch := owner(state, job):
        _end_unfinished(state, branch, timed_out(job.node.limits.timeout_seconds), by=WORKER)


def timed_out(seconds: float) -> Failed:
    return Failed(Fault.TIMEOUT, with_numbers(Code.TIMED_OUT, seconds))


def _end_unfinished(state: ThreadState, branch: BranchRecord, failed: Failed, *, by: Actor) -> None:
    """The job's code may still be running, and may report a late result."""
    if branch.task == JobKind.PROBE:
        effects.record_probe(state, branch, failed)
    elif branch.task == JobKind.ROUTE:
        _route_finished(state, branch, failed)
    elif branch.task == JobKind.LIMIT_KEYS:
        _keys_computed(state, branch, failed, by=by)
    else:
        step = state.current_step(branch)
        step.taken_away = True
        branch.state.visit.orphaned_steps.append(step.number)
        _attempt_failed(state, branch, failed, by=by)


def _route_finished(state: ThreadState, branch: BranchRecord, result: Result) -> None:
    if isinstance(result, Done):
        result.report_facts(state.thread)
    if isinstance(result, Done) and branch.state.visit.split:
        transitions.join(state, branch)
    else:
        assert isinstance(result, Done | Failed)
        leave(state, branch, result.exit if isinstance(result, Done) else Exit(error=result.explanation), by=WORKER)


def _attempt_succeeded(state: ThreadState, branch: BranchRecord, done: Done) -> None:
    step, branch_state = state.current_step(branch), branch.state
    budgets.lose_open_calls(state, step, by=WORKER)
    step.output_ref = state.changeset.put_blob(done.patch) if done.patch else None
    step.error_ref = state.changeset.put_blob(done.lost_change) if done.lost_change else None
    close_step(state, step, StepStatus.COMPLETED, Code.CHANGED_IN_PLACE() if done.lost_change else "", by=WORKER)
    done.report_facts(state.thread)
    branch_state.visit.in_doubt = False
    if state.node(branch).is_effect:
        state.end_urgency(branch)
    if not branch_state.visit.rechecking_for:
        for field in done.written:
            branch_state.counters.forget_edits(field)
    if done.lost_change:
        branch.task = JobKind.ROUTE  # so that a retry continues after the effect
        fail(state, branch, Cause.ERROR, Code.EFFECT_CHANGED_STATE(step.node, one_line(done.lost_change)))
    else:
        leave(state, branch, done.exit, by=WORKER)


def _attempt_failed(state: ThreadState, branch: BranchRecord, failed: Failed, *, by: Actor) -> None:
    node, visit, step = state.node(branch), branch.state.visit, state.current_step(branch)
    budgets.lose_open_calls(state, step, by=by)
    if failed.bad_call is not None:
        budgets.reject_call(state, failed.bad_call)
    step.error_ref = state.changeset.put_blob(failed.text) if failed.text else None
    visit.needs_of_call = failed.needs
    if failed.fault == Fault.DEFERRED:
        close_step(state, step, StepStatus.DEFERRED, failed.reason, by=by)
        visit.attempts, visit.deferrals = visit.attempts - 1, visit.deferrals + 1
        visit.in_doubt |= node.is_effect and not failed.before_effect
        if failed.waits_for:
            visit.waits_for, visit.refused_seconds = failed.waits_for, visit.refused_seconds + failed.retry_after
        defer(state, branch, failed.reason, state.now + _asked_for(failed))
        return
    if failed.fault == Fault.POSTPONED and not visit.in_doubt:
        _postpone_attempt(state, branch, failed, by=by)
        return
    visit.in_doubt |= node.is_effect and _may_have_acted(failed)
    visit.isolated |= failed.fault in (Fault.CRASH, Fault.TIMEOUT)
    visit.shared_crashes += failed.is_spared

    tries = visit.attempts - visit.attempts_before_retry - visit.postponements - visit.shared_crashes
    may_retry = failed.fault in RETRIED and not failed.is_declined and node.kind != NodeKind.NON_IDEMPOTENT
    again = may_retry and tries < node.limits.attempts
    if visit.in_doubt and not again:
        effects.hold(state, branch, failed.reason, by=by)
        return
    close_step(state, step, STATUS_FOR.get(failed.fault, StepStatus.FAILED), failed.reason, by=by)
    if again:
        state.set_phase(branch, Phase.READY, state.now + _backoff(failed, tries))
    else:
        what = node.name, read(failed.reason)
        reason = Code.NODE_FAILED_AGAIN(*what, tries, node.limits.attempts) if tries > 1 else Code.NODE_FAILED(*what)
        fall_back(state, branch, CAUSE_FOR.get(failed.fault, Cause.ERROR), Explanation(reason, failed.message), by=by)


def _postpone_attempt(state: ThreadState, branch: BranchRecord, failed: Failed, *, by: Actor) -> None:
    """No attempt of the visit has had an effect, so a node of any class may run again."""
    visit = branch.state.visit
    close_step(state, state.current_step(branch), StepStatus.FAILED, failed.reason, by=by)
    visit.postponements += 1
    visit.first_tried = None  # the service has no key to forget yet
    if visit.postponements < MAX_POSTPONEMENTS:
        defer(state, branch, failed.reason, state.now + _asked_for(failed))
    else:
        reason = Code.NODE_FAILED(branch.node, read(Code.POSTPONED_TOO_OFTEN(MAX_POSTPONEMENTS)))
        fall_back(state, branch, Cause.ERROR, Explanation(reason, failed.message), by=by)


def _asked_for(failed: Failed) -> timedelta:
    return timedelta(seconds=min(failed.retry_after, MAX_RETRY_AFTER_SECONDS))


def _backoff(failed: Failed, tries: int) -> timedelta:
    if failed.fault == Fault.CRASH:
        return timedelta(0)  # a crash says nothing about the services that the node calls
    ceiling = min(config().backoff_seconds * 2 ** min(tries - 1, 32), config().max_backoff_seconds)
    return max(timedelta(seconds=random.uniform(ceiling / 2, ceiling)), _asked_for(failed))


def expire_due(state: ThreadState, *, leases: bool = True) -> None:
    """Expire the requests, waits and leases whose time has passed."""
    handlers = {Phase.REVIEW: gates.expire, Phase.WAITING: waits.reach_deadline}
    if leases:
        handlers[Phase.RUNNING] = revoke_lease
    for phase, handle in handlers.items():
        state.load(phase, only_due=True)
        for branch in state.loaded(phase):
            if state.is_due(branch):
                handle(state, branch)
