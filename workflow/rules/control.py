"""Starting a thread, and what operators and admins do to one from outside."""

from workflow.definition.graph import END, START
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.money import to_nanos
from workflow.rules import effects, places, spending
from workflow.rules.actors import Actor
from workflow.rules.memory import Memory
from workflow.rules.movement import count_visit, end, finish_branch, go_on
from workflow.rules.records import BranchRecord, ThreadRecord
from workflow.rules.remarks import checked_remark, one_line
from workflow.rules.run import Run
from workflow.rules.steps import close_step
from workflow.rules.words import ENDED, Cause, Kind, Phase, Status, StepStatus, Task
from workflow.signing.envelopes import sign


def start(run: Run, inputs: bytes, budget: Budget, *, by: Actor) -> None:
    thread = run.thread
    thread.created_at = thread.status_since = run.now
    thread.input_ref = run.journal.keep(inputs)
    identity = {"flow": thread.flow, "version": thread.version, "fingerprint": thread.definition_id}
    data = {**identity, "input_ref": thread.input_ref, "budget": _set_budget(thread, budget)}
    run.journal.append(Kind.THREAD_STARTED, by, data)
    root = BranchRecord(
        thread_id=thread.id,
        path=places.ROOT,
        place=places.INPUTS,
        node=START,
        bulk=thread.bulk,
        memory=Memory(format=1),
    )
    run.save_branch(root)
    go_on(run, root, "", by=by)


def cancel(run: Run, reason: str, *, by: Actor) -> None:
    thread, reason = run.thread, checked_remark(reason, needed_for="Cancelling")
    # A failed thread could yet be retried. Cancelling it says that it will not be.
    could_go_on = thread.status not in ENDED or (thread.status == Status.FAILED and not thread.erased_at)
    if not could_go_on or thread.ending == Status.CANCELLED:
        raise Refused(f"This thread is already {thread.ending}. {thread.ending_reason}".strip())
    run.journal.append(Kind.THREAD_CANCELLED, by, {"reason_ref": run.journal.keep(reason)})
    thread.ending, thread.ending_cause = Status.CANCELLED, Cause.CANCEL
    thread.ending_reason = one_line(f"Cancelled by {by}: {reason}")
    # An effect is waited for, so that its outcome is known. Nothing else is worth the wait.
    for branch in run.in_phase(Phase.RUNNING):
        if branch.task == Task.ROUTE:
            run.set_phase(branch, Phase.HALTED)
        elif not run.node(branch).is_effect:
            step = run.current_step(branch)
            step.taken_away = True
            spending.lose_open_calls(run, step, by=by)
            close_step(run, step, StepStatus.WITHDRAWN, "its thread was cancelled", by=by)
            run.set_phase(branch, Phase.HALTED)


def why_no_retry(thread: ThreadRecord) -> str | None:
    if thread.status != Status.FAILED:
        return "This thread has not failed, so there is nothing to retry."
    if thread.erased_at:
        return "This thread's content was erased, so it cannot go on."
    if thread.ending_cause == Cause.FAIL:
        return "The flow itself chose to fail this thread. Start a new one."
    return None


def retry(run: Run, reason: str, *, by: Actor) -> None:
    thread, reason = run.thread, checked_remark(reason, needed_for="Retrying")
    if refusal := why_no_retry(thread):
        raise Refused(refusal)
    run.journal.append(Kind.THREAD_RETRIED, by, {"reason_ref": run.journal.keep(reason)})
    thread.ending = thread.ending_cause = thread.ending_reason = ""
    for branch in run.in_phase(Phase.FAILED, Phase.HALTED):
        _revive(run, branch, by=by)


def raise_budget(run: Run, budget: Budget, reason: str, *, by: Actor, authenticated: str) -> None:
    """Lift the ceilings that `budget` names. A thread that its budget stopped goes on."""
    thread, reason = run.thread, checked_remark(reason, needed_for="Raising a budget")
    if thread.ending in (Status.COMPLETED, Status.CANCELLED) or thread.erased_at:
        raise Refused("This thread has ended.")
    old = _ceilings(thread)
    new = _set_budget(thread, budget)
    raised = [(old[name], new[name]) for name in new if new[name] != old[name]]
    if not raised or any(before is None or after is None or after < before for before, after in raised):
        raise Refused("The new budget must be above the present one.")
    claims = {"was": old, "budget": new, "reason_ref": run.journal.keep(reason)}
    statement = run.journal.statement("budget", by, role="admin", authenticated=authenticated, **claims)
    run.journal.append(Kind.BUDGET_RAISED, by, {**claims, "envelope": sign(statement, run.keys())})
    if thread.status == Status.FAILED and thread.cause == Cause.BUDGET:
        retry(run, reason, by=by)


def mark_restored(run: Run, *, by: Actor) -> None:
    """From here on, each effect of this thread waits for an admin before it runs."""
    run.thread.restored = True
    run.journal.append(Kind.THREAD_RESTORED, by, {})
    for branch in run.branches.values():
        if branch.memory.visit.cleared:  # writing any other could undo its worker's heartbeat
            branch.memory.visit.cleared = False
            run.save_branch(branch)


def _revive(run: Run, branch: BranchRecord, *, by: Actor) -> None:
    visit, stopped_by = branch.memory.visit, branch.memory.visit.stopped_by
    if branch.node == END:
        finish_branch(run, branch, END)  # as version 0.1 stored one that reached END while a sibling failed
        return
    if stopped_by == Cause.FAIL:
        end(run, Status.FAILED, Cause.FAIL, f"The flow leads from {branch.node} to FAIL.")
        return
    visit.stopped_by, visit.forgiven, visit.lost_routes = None, visit.attempts, 0
    branch.memory.counters.person_decided()
    if stopped_by == Cause.VISITS:
        count_visit(run, branch)
    if stopped_by == Cause.GAVE_UP:
        # Giving up did not make the outcome known, and an operator's retry must not repeat the effect.
        effects.hold(run, branch, "was given up before its thread was retried", by=by)
    else:
        run.set_phase(branch, Phase.QUEUED)


def _set_budget(thread: ThreadRecord, budget: Budget) -> dict[str, int | None]:
    if budget.usd is not None:
        thread.budget_nanos = to_nanos(budget.usd)
    if budget.tokens is not None:
        thread.budget_tokens = budget.tokens
    if budget.tool_calls is not None:
        thread.budget_tool_calls = budget.tool_calls
    return _ceilings(thread)


def _ceilings(thread: ThreadRecord) -> dict[str, int | None]:
    return {"nanos": thread.budget_nanos, "tokens": thread.budget_tokens, "tool_calls": thread.budget_tool_calls}
