"""A thread's lifecycle: starting, cancelling, retrying, raising its budget, and deriving its status after a change."""

from functools import reduce
from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from workflow.definition.graph import END, START
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.machine import budgets, children, effects, gates, patches, transitions, undo
from workflow.machine.chain import EventRecord
from workflow.machine.enums import (
    ENDED,
    WORKER,
    Actor,
    Cause,
    JobKind,
    Kind,
    Outcome,
    Phase,
    Status,
    StepStatus,
    checked_comment,
    one_line,
)
from workflow.machine.reasons import Code, code_of, read, with_text
from workflow.machine.state import BranchRecord, BranchState, ThreadRecord, ThreadState
from workflow.machine.steps import close_step
from workflow.machine.transitions import count_visit, end, finish_branch, go_on
from workflow.machine.wording import sentence
from workflow.money import to_nanos
from workflow.signing.envelopes import sign

SUMMARY_FORMAT = 2
THREAD_OUTCOMES = (Outcome.APPROVED, Outcome.REJECTED, Outcome.EXPIRED)
AT_A_NODE = tuple(phase for phase in Phase if phase not in (Phase.SPLIT, Phase.HALTED))
WAITS = (
    (Phase.RECONCILE, Status.RECONCILIATION, Cause.UNKNOWN_OUTCOME),
    (Phase.REVIEW, Status.REVIEW, Cause.GATE),
    (Phase.WAITING, Status.EVENT, Cause.WAIT),
)
_NODE = attrgetter("node")


def start(state: ThreadState, inputs: bytes, budget: Budget, *, by: Actor) -> None:
    go_on(state, begin(state, inputs, budget, by=by), "", by=by)


def begin(
    state: ThreadState, inputs: bytes, budget: Budget, *, by: Actor, parent: dict[str, Any] | None = None
) -> BranchRecord:
    """Write the first event, and return the root branch, which stands at START."""
    thread = state.thread
    thread.created_at = thread.status_since = state.now
    thread.input_ref = state.changeset.put_input(inputs)
    identity = {"flow": thread.flow, "version": thread.version, "fingerprint": thread.definition_id}
    data = {**identity, "input_ref": thread.input_ref, "budget": _set_budget(thread, budget)}
    if parent:
        data["parent"] = parent
    state.changeset.append(Kind.THREAD_STARTED, by, data)
    root = BranchRecord(
        thread_id=thread.id,
        path=patches.ROOT,
        place=patches.INPUTS,
        node=START,
        priority=thread.priority,
        state=BranchState(format=2),
    )
    state.save_branch(root)
    return root


def cancel(state: ThreadState, reason: str, *, by: Actor) -> None:
    thread, reason = state.thread, checked_comment(reason, needed_for="Cancelling")
    # A failed thread can be cancelled, which rules out a retry.
    could_continue = thread.status not in ENDED or (thread.status == Status.FAILED and not thread.erased_at)
    if not could_continue or thread.ending == Status.CANCELLED:
        raise Refused(f"This thread is already {thread.ending}. {sentence(thread.ending_reason)}".strip())
    data = {"reason_ref": state.changeset.put_blob(reason)}
    abandon(state, data, with_text(Code.CANCELLED(str(by)), one_line(reason)), by=by)


def abandon(state: ThreadState, data: dict[str, Any], reason: str, *, by: Actor) -> None:
    """Cancel the thread, with `data` in the event."""
    thread = state.thread
    state.changeset.append(Kind.THREAD_CANCELLED, by, data)
    thread.ending, thread.ending_cause, thread.ending_reason = Status.CANCELLED, Cause.CANCEL, reason
    # A running effect is left to finish, so that its outcome is known. Other jobs are withdrawn at once.
    for branch in state.in_phase(Phase.RUNNING):
        if branch.state.visit.undoes:
            continue
        if branch.task in (JobKind.ROUTE, JobKind.LIMIT_KEYS):
            state.set_phase(branch, Phase.HALTED)
        elif not state.node(branch).is_effect:
            step = state.current_step(branch)
            step.taken_away = True
            budgets.lose_open_calls(state, step, by=by)
            close_step(state, step, StepStatus.WITHDRAWN, Code.THREAD_CANCELLED(), by=by)
            state.set_phase(branch, Phase.HALTED)


def why_no_retry(thread: ThreadRecord) -> str | None:
    if thread.status != Status.FAILED:
        return "This thread has not failed, so there is nothing to retry."
    if thread.erased_at:
        return "This thread's content was erased, so it cannot go on."
    if thread.ending_cause == Cause.FAIL:
        return "The flow itself chose to fail this thread. Start a new one."
    return None


def retry(state: ThreadState, reason: str, *, by: Actor) -> None:
    thread, reason = state.thread, checked_comment(reason, needed_for="Retrying")
    if refusal := why_no_retry(thread):
        raise Refused(refusal)
    resume(state, {"reason_ref": state.changeset.put_blob(reason)}, by=by)


def resume(state: ThreadState, data: dict[str, Any], *, by: Actor) -> None:
    """Retry the thread, with `data` in the event."""
    thread = state.thread
    state.changeset.append(Kind.THREAD_RETRIED, by, data)
    thread.ending = thread.ending_cause = thread.ending_reason = ""
    for branch in state.in_phase(Phase.FAILED, Phase.HALTED):
        _retry_branch(state, branch, by=by)


def raise_budget(state: ThreadState, budget: Budget, reason: str, *, by: Actor, authenticated: str) -> None:
    """Raise the limits that `budget` names. A thread that failed on its budget is retried."""
    thread, reason = state.thread, checked_comment(reason, needed_for="Raising a budget")
    is_undoing = state.graph.may_undo and thread.status not in ENDED
    if (thread.ending in (Status.COMPLETED, Status.CANCELLED) and not is_undoing) or thread.erased_at:
        raise Refused("This thread has ended.")
    old = _limits(thread)
    new = _set_budget(thread, budget)
    raised = [(old[name], new[name]) for name in new if new[name] != old[name]]
    if any(before is None for before, _ in raised):
        raise Refused("This thread has no such limit, so there is none to raise.")
    if not raised or any(before is None or after is None or after < before for before, after in raised):
        raise Refused("The new budget must be above the present one.")
    claims = {"was": old, "budget": new, "reason_ref": state.changeset.put_blob(reason)}
    statement = state.changeset.statement("budget", by, role="admin", authenticated=authenticated, **claims)
    state.changeset.append(Kind.BUDGET_RAISED, by, {**claims, "envelope": sign(statement, state.keys())})
    if thread.status == Status.FAILED and thread.cause == Cause.BUDGET:
        retry(state, reason, by=by)


def mark_restored(state: ThreadState, *, by: Actor) -> None:
    """From here on, each effect of this thread waits for an admin before it runs."""
    state.thread.restored = True
    state.changeset.append(Kind.THREAD_RESTORED, by, {})
    for branch in state.all_branches():
        if branch.state.visit.cleared:  # writing any other could undo its worker's heartbeat
            branch.state.visit.cleared = False
            state.save_branch(branch)


def _retry_branch(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    visit, stopped_by = branch.state.visit, branch.state.visit.stopped_by
    if branch.node == END:
        finish_branch(state, branch, END)  # as version 0.1 stored one that reached END while a sibling failed
        return
    if children.retry(state, branch, by=by):
        return
    if stopped_by == Cause.FAIL:
        end(state, Status.FAILED, Cause.FAIL, Code.LED_TO_FAIL(branch.node))
        return
    visit.renew_attempts()
    visit.stopped_by, visit.lost_routes = None, 0
    branch.state.counters.person_decided()
    if stopped_by == Cause.VISITS:
        count_visit(state, branch)
    if stopped_by == Cause.GAVE_UP:
        # Giving up did not make the outcome known, and an operator's retry must not repeat the effect.
        effects.hold(state, branch, Code.HELD_AFTER_GIVING_UP(), by=by)
    else:
        state.set_phase(branch, Phase.QUEUED)


def _set_budget(thread: ThreadRecord, budget: Budget) -> dict[str, int | None]:
    if budget.usd is not None:
        thread.budget_nanos = to_nanos(budget.usd)
    if budget.tokens is not None:
        thread.budget_tokens = budget.tokens
    if budget.tool_calls is not None:
        thread.budget_tool_calls = budget.tool_calls
    return _limits(thread)


def _limits(thread: ThreadRecord) -> dict[str, int | None]:
    return {"nanos": thread.budget_nanos, "tokens": thread.budget_tokens, "tool_calls": thread.budget_tool_calls}


def advance(state: ThreadState) -> None:
    _withdraw_needless_requests(state)
    transitions.advance(state)
    thread = state.thread
    if thread.ending:
        _halt_branches(state)
        if state.graph.may_undo and thread.is_abandoned and thread.status != Status.CANCELLED and not thread.erased_at:
            children.close_all(state, by=_last_actor(state))
            undo.advance(state, by=_last_actor(state))


def conclude(state: ThreadState) -> None:
    """Runs after every rule: makes branches ready, and updates the thread's status and summary."""
    if state.changeset.is_empty:
        return
    advance(state)
    thread = state.thread
    thread.outcome = reduce(outcome_after, state.changeset.events, thread.outcome)
    status, thread.cause, reason = _status_of(state)
    thread.reason = "" if thread.erased_at else reason
    if status != thread.status or (status in ENDED and _was_just_retried(state)):
        thread.status, thread.status_since = status, state.now
        thread.finished_at = state.now if status in ENDED else None
        data: dict[str, Any] = {"status": status, "cause": thread.cause}
        if status in ENDED:
            # Hash the reason and the facts, so that a change to the row can be detected.
            summary = {"format": SUMMARY_FORMAT, "reason": thread.reason, "facts": thread.facts}
            data["summary_ref"] = state.changeset.put_blob(to_json(summary))
        if status == Status.COMPLETED and thread.parent_id and undo.is_owed(state):
            data["undoable"] = True
        state.changeset.append(Kind.THREAD_STATUS, _last_actor(state), data)
    if status in (Status.COMPLETED, Status.CANCELLED):
        for branch in state.all_branches():
            state.drop(branch)
    current = state.one_or_more_at_each_node(*AT_A_NODE)
    thread.current_nodes = [name for name in _names(current) if name not in (START, END)]
    thread.updated_at = state.now


def _was_just_retried(state: ThreadState) -> bool:
    """A retry may fail again in its own commit. That is a new ending, which a parent waits to hear of."""
    kinds = [event.kind for event in state.changeset.events if event.kind in (Kind.THREAD_RETRIED, Kind.THREAD_STATUS)]
    return kinds[-1:] == [Kind.THREAD_RETRIED]


def outcome_after(before: str | None, event: EventRecord) -> str | None:
    """How the thread's last gate ended. A new request clears it, so that no earlier approval seems to cover it."""
    if event.kind == Kind.GATE_DECIDED and event.data["outcome"] in THREAD_OUTCOMES:
        return str(event.data["outcome"])
    return None if event.kind in (Kind.GATE_OPENED, Kind.GATE_DECIDED) else before


def _last_actor(state: ThreadState) -> Actor:
    events = state.changeset.events
    return Actor(events[-1].actor, events[-1].actor_name) if events else WORKER


def _withdraw_needless_requests(state: ThreadState) -> None:
    """Once a branch of a fork has reached END, its join will not run. Ask nobody to approve going there."""
    if state.unloaded and not state.is_mapping:
        state.load(Phase.REVIEW)
    for branch in state.loaded(Phase.REVIEW):
        parent = state.parent(branch)
        if parent is None or state.thread.ending:
            continue
        progress, split = parent.state.visit.split, state.node(parent).split
        assert progress and split
        if progress.ended and not split.over and state.node(branch).edges[Outcome.APPROVED] == split.join:
            by = _last_actor(state)
            gates.withdraw(state, branch, by=by)
            close_step(state, state.current_step(branch), StepStatus.WITHDRAWN, Code.SIBLING_ENDED(), by=by)
            finish_branch(state, branch, split.join)


def _halt_branches(state: ThreadState) -> None:
    by = _last_actor(state)
    # A child is not withdrawn. It goes on while a retry is possible, and is cancelled once none is.
    for phase, node in [group for group in state.unloaded if not state.graph.nodes[group[1]].calls]:
        state.load(phase, node=node)
    for branch in state.loaded(Phase.REVIEW, Phase.WAITING):
        if branch.state.visit.child:
            continue
        if branch.phase == Phase.REVIEW:
            gates.withdraw(state, branch, by=by)
        close_step(state, state.current_step(branch), StepStatus.WITHDRAWN, Code.THREAD_ENDING(), by=by)
        state.set_phase(branch, Phase.HALTED)
    for branch in state.in_phase(Phase.READY, Phase.QUEUED):
        if branch.task == JobKind.PROBE or branch.state.visit.undoes:
            continue
        if branch.state.visit.in_doubt:
            effects.hold(state, branch, Code.HELD_THREAD_ENDING(read(state.current_step(branch).reason)), by=by)
        else:
            state.set_phase(branch, Phase.HALTED)


def _status_of(state: ThreadState) -> tuple[str, str, str]:
    thread = state.thread
    if active := state.one_or_more_at_each_node(Phase.RUNNING, Phase.READY, Phase.QUEUED):
        return Status.RUNNING, *_activity(state, active)
    for phase, status, cause in WAITS:
        if waiting := state.one_or_more_at_each_node(phase):
            if phase == Phase.WAITING and waiting[0].state.visit.child:
                if thread.ending and not thread.is_abandoned:
                    break  # it fails at once, so that it can be retried while its other children go on
                cause = Cause.CHILD
            reason = _why_waiting(state, waiting)
            if thread.ending:
                reason = Code.THEN_ENDS(read(reason), thread.ending, read(thread.ending_reason))
            return status, cause, reason
    return thread.ending, thread.ending_cause, thread.ending_reason


def _activity(state: ThreadState, active: list[BranchRecord]) -> tuple[Cause, str]:
    thread = state.thread
    if state.lacks_definition and not (state.loaded(Phase.RUNNING) or state.paused):
        return Cause.NO_DEFINITION, Code.NO_DEFINITION(thread.flow, thread.version, thread.definition_id[:12])
    if undoes := active[0].state.visit.undoes:
        return Cause.UNDOING, Code.UNDOING(undoes.node, thread.ending, read(thread.ending_reason))
    if thread.ending:
        return Cause.ENDING, Code.ENDING(thread.ending, _names(active), read(thread.ending_reason))
    if running := state.loaded(Phase.RUNNING):
        return Cause.WORKING, Code.RUNNING(*_names(running))
    names = _names(active)
    if state.paused:
        return Cause.PAUSED, Code.PAUSED_BEFORE(*names)
    if deferred := next((branch for branch in active if branch.state.visit.deferred), None):
        return Cause.DEFERRED, Code.DEFERRED(deferred.node, read(deferred.state.visit.deferred))
    first = active[0]
    if first.task == JobKind.ATTEMPT and first.step and not any(map(state.is_due, active)):
        step = state.current_step(first)
        return Cause.BACKING_OFF, Code.BACKING_OFF(step.node, read(step.reason), step.attempt)
    return Cause.WORKING, Code.QUEUED(*names)


def _why_waiting(state: ThreadState, waiting: list[BranchRecord]) -> str:
    first, names = waiting[0], _names(waiting)
    if first.phase == Phase.REVIEW:
        return Code.AT_GATE(*names)
    if first.phase == Phase.WAITING and first.state.visit.child:
        return Code.AWAITS_CHILD(*names)
    if undoes := first.state.visit.undoes:
        return Code.UNDO_WAITS(first.node, undoes.node)
    if first.phase == Phase.WAITING:
        return Code.AWAITS_VALUE(*names) if state.node(first).writes else Code.AWAITS_TIME(*names)
    if code_of(reason := state.current_step(first).reason) == Code.DECLINED:
        return Code.EARLIER_ATTEMPT_UNKNOWN(first.node)
    return Code.UNKNOWN_OUTCOME(first.node, read(reason))


def _names(branches: list[BranchRecord]) -> list[str]:
    return list(dict.fromkeys(map(_NODE, branches)))
