"""What follows from any change: winding an ending thread down, and the summary on the thread's row."""

from functools import reduce

from pydantic_core import to_json

from workflow.definition.graph import END, START
from workflow.rules import effects, gates, splits
from workflow.rules.actors import WORKER, Actor
from workflow.rules.movement import finish_branch
from workflow.rules.records import BranchRecord, EventRecord
from workflow.rules.run import Run
from workflow.rules.steps import close_step
from workflow.rules.words import ENDED, Cause, Kind, Outcome, Phase, Status, StepStatus, Task

SUMMARY_FORMAT = 1
THREAD_OUTCOMES = (Outcome.APPROVED, Outcome.REJECTED, Outcome.EXPIRED)
AT_A_NODE = tuple(phase for phase in Phase if phase not in (Phase.SPLIT, Phase.HALTED))
WAITS = (
    (Phase.RECONCILE, Status.RECONCILIATION, Cause.UNKNOWN_OUTCOME),
    (Phase.REVIEW, Status.REVIEW, Cause.GATE),
    (Phase.WAITING, Status.EVENT, Cause.WAIT),
)


def advance(run: Run) -> None:
    _withdraw_moot_requests(run)
    splits.advance(run)
    if run.thread.ending:
        _wind_down(run)


def conclude(run: Run) -> None:
    """The last thing that every transaction does to a run."""
    if run.journal.is_empty:
        return
    advance(run)
    thread = run.thread
    thread.outcome = reduce(outcome_after, run.journal.events, thread.outcome)
    status, thread.cause, reason = _standing(run)
    thread.reason = "" if thread.erased_at else reason
    if status != thread.status:
        thread.status, thread.status_since = status, run.now
        thread.finished_at = run.now if status in ENDED else None
        data = {"status": status, "cause": thread.cause}
        if status in ENDED:
            # Or why it ended, and its facts, would rest on the row alone.
            summary = {"format": SUMMARY_FORMAT, "reason": thread.reason, "facts": thread.facts}
            data["summary_ref"] = run.journal.keep(to_json(summary))
        run.journal.append(Kind.THREAD_STATUS, _last_actor(run), data)
    if status in (Status.COMPLETED, Status.CANCELLED):
        for branch in list(run.branches.values()):
            run.drop(branch)
    current = run.in_phase(*AT_A_NODE)
    thread.current_nodes = [name for name in _names(current) if name not in (START, END)]
    thread.updated_at = run.now


def outcome_after(before: str | None, event: EventRecord) -> str | None:
    """How the thread's last gate ended. A new request clears it, so that no earlier approval seems to cover it."""
    if event.kind == Kind.GATE_DECIDED and event.data["outcome"] in THREAD_OUTCOMES:
        return str(event.data["outcome"])
    return None if event.kind in (Kind.GATE_OPENED, Kind.GATE_DECIDED) else before


def _last_actor(run: Run) -> Actor:
    events = run.journal.events
    return Actor(events[-1].actor, events[-1].actor_name) if events else WORKER


def _withdraw_moot_requests(run: Run) -> None:
    """Once a branch of a fork has reached END, its join will not run. Ask nobody to approve going there."""
    for branch in run.in_phase(Phase.REVIEW):
        parent = run.parent(branch)
        if parent is None or run.thread.ending:
            continue
        progress, split = parent.memory.visit.split, run.node(parent).split
        assert progress and split
        if progress.ended and not split.over and run.node(branch).edges[Outcome.APPROVED] == split.join:
            by = _last_actor(run)
            gates.withdraw(run, branch, by=by)
            close_step(run, run.current_step(branch), StepStatus.WITHDRAWN, "another branch reached END", by=by)
            finish_branch(run, branch, split.join)


def _wind_down(run: Run) -> None:
    by = _last_actor(run)
    for branch in run.in_phase(Phase.REVIEW, Phase.WAITING):
        if branch.phase == Phase.REVIEW:
            gates.withdraw(run, branch, by=by)
        close_step(run, run.current_step(branch), StepStatus.WITHDRAWN, "its thread was ending", by=by)
        run.set_phase(branch, Phase.HALTED)
    for branch in run.in_phase(Phase.READY, Phase.QUEUED):
        if branch.task == Task.PROBE:
            continue
        if branch.memory.visit.in_doubt:
            effects.hold(run, branch, f"{run.current_step(branch).reason}, and its thread is ending", by=by)
        else:
            run.set_phase(branch, Phase.HALTED)


def _standing(run: Run) -> tuple[str, str, str]:
    thread = run.thread
    if active := run.in_phase(Phase.RUNNING, Phase.READY, Phase.QUEUED):
        return Status.RUNNING, *_activity(run, active)
    for phase, status, cause in WAITS:
        if waiting := run.in_phase(phase):
            then = f" The thread then ends as {thread.ending}. {thread.ending_reason}" if thread.ending else ""
            return status, cause, _why_waiting(run, waiting) + then
    return thread.ending, thread.ending_cause, thread.ending_reason


def _activity(run: Run, active: list[BranchRecord]) -> tuple[Cause, str]:
    thread, names = run.thread, ", ".join(_names(active))
    if thread.ending:
        return Cause.ENDING, f"Ending as {thread.ending}, once {names} has finished. {thread.ending_reason}"
    if running := [branch for branch in active if branch.phase == Phase.RUNNING]:
        return Cause.WORKING, f"Running {', '.join(_names(running))}."
    if run.paused:
        return Cause.PAUSED, f"The flow is paused; {names} will run once it is resumed."
    if run.lacks_definition:
        needed = f"{thread.flow} version {thread.version} (fingerprint {thread.definition_id[:12]})"
        return Cause.NO_DEFINITION, f"Needs a worker that has {needed}; add its code to VIDIMA_FLOWS."
    first = active[0]
    if first.task == Task.ATTEMPT and first.step and not any(map(run.is_due, active)):
        step = run.current_step(first)
        return Cause.BACKING_OFF, f"{step.node} {step.reason} on attempt {step.attempt}, and will be tried again."
    return Cause.WORKING, f"Queued for {names}."


def _why_waiting(run: Run, waiting: list[BranchRecord]) -> str:
    first, names = waiting[0], ", ".join(_names(waiting))
    if first.phase == Phase.REVIEW:
        return f"Waiting for a decision at {names}."
    if first.phase == Phase.WAITING:
        return f"Waiting at {names} for {'a value' if run.node(first).writes else 'its time'}."
    return f"{first.node} {run.current_step(first).reason}, so it is unknown whether its effect took place."


def _names(branches: list[BranchRecord]) -> list[str]:
    return list(dict.fromkeys(branch.node for branch in branches))
