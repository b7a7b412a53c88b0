"""Child threads, as their parent sees them: starting one, recording how it ended, and asking it to stop.

A branch waits at a call node while its child runs. `messages.py` has what passes between the two threads.
"""

from collections.abc import Mapping
from typing import Any
from uuid import UUID, uuid5

from workflow.machine import patches
from workflow.machine.enums import WORKER, Actor, Cause, JobKind, Kind, Phase, Status, StepStatus, one_line
from workflow.machine.reasons import Code, Explanation, read, with_text
from workflow.machine.state import BranchRecord, Child, NewChild, ThreadRecord, ThreadState
from workflow.machine.steps import ChildInput, close_step
from workflow.machine.transitions import FALLBACK_FOR, cancel, fail, fall_back, queue

MAX_DEPTH = 8  # of threads below the one that a person or a program started


def child_id(parent: UUID, place: str) -> UUID:
    """A visit has one child. After a restore it gets the same id, so its effects get the same keys."""
    return uuid5(parent, f"child/{place}")


def start(state: ThreadState, branch: BranchRecord, given: ChildInput) -> None:
    """The child's first commit is written in the same transaction as this one."""
    thread, step, graph = state.thread, state.current_step(branch), given.graph
    if thread.ending:
        close_step(state, step, StepStatus.WITHDRAWN, Code.THREAD_ENDING(), by=WORKER)
        state.set_phase(branch, Phase.HALTED)
        return
    if thread.depth >= MAX_DEPTH:
        close_step(state, step, StepStatus.FAILED, Code.TOO_DEEP(MAX_DEPTH), by=WORKER)
        fall_back(state, branch, Cause.ERROR, Explanation(Code.NODE_FAILED(step.node, read(step.reason))), by=WORKER)
        return

    record = ThreadRecord.new(
        child_id(thread.id, branch.place),
        graph,
        Actor(thread.started_by, thread.started_by_name),  # who then cannot approve at the child's independent gates
        state.now,
        parent_id=thread.id,
        depth=thread.depth + 1,
        bulk=thread.bulk,
        priority=thread.priority,
        facts=dict(given.facts),
    )
    branch.state.visit.child = Child(id=record.id, flow=graph.name)
    data = {"step": step.number, "fingerprint": graph.fingerprint, "input_ref": state.changeset.put_blob(given.inputs)}
    event = state.changeset.append(Kind.CHILD_STARTED, WORKER, _about(branch) | data)
    link = {"thread": str(thread.id), "node": branch.node, "place": branch.place, "seq": event.seq, "head": event.hash}
    link["depth"] = record.depth
    # Whoever edited or patched the parent's state may have chosen the child's inputs, as a starter does.
    counters = branch.state.counters
    starters = tuple(sorted({*counters.starters, *counters.patchers}.union(*counters.editors.values())))
    new = NewChild(record, graph, given.inputs, given.budget, link, thread.restored, starters)
    state.changeset.children.append(new)
    state.changeset.lacks_limiter = state.limiter is None  # a limiter comes with the transaction that this needs
    step.status = StepStatus.WAITING
    state.save_step(step)
    state.set_phase(branch, Phase.WAITING)


def has_open_step(state: ThreadState, branch: BranchRecord) -> bool:
    """Whether the step that started the branch's child still waits. The job that runs `into` completes that step."""
    return bool(branch.state.visit.child and branch.step) and state.current_step(branch).status == StepStatus.WAITING


def branch_of(state: ThreadState, child: UUID, place: str) -> BranchRecord | None:
    """None once the thread has gone on. While a completed child is undone, the root branch waits for it."""
    for path in (patches.path_of(place), patches.ROOT):
        if (branch := state.branch(path)) and (known := branch.state.visit.child) and known.id == child:
            return branch
    return None


def record_ending(state: ThreadState, report: Mapping[str, Any], reason: str, *, by: Actor) -> None:
    """`report` has the figures of the child's last event, and `reason` is why it ended, in words."""
    branch = branch_of(state, UUID(report["child"]), report["place"])
    if branch is None or state.thread.erased_at or report["seq"] <= (child := _child(branch)).seq:
        return
    child.seq, child.status, child.cause = report["seq"], report["status"], report["cause"]
    child.undoable = report["undoable"]
    reason_ref = None if child.is_closing or child.status == Status.COMPLETED else state.changeset.put_blob(reason)
    child.reason_ref = reason_ref or child.reason_ref
    data = {**report, **_about(branch), "closing": child.is_closing, "reason_ref": reason_ref}
    state.changeset.append(Kind.CHILD_ENDED, by, data)
    state.save_branch(branch)
    if branch.phase == Phase.FAILED and _cancels_parent(state, branch):  # it had failed with this child
        cancel(state, branch, Explanation(text=reason))
    if branch.phase != Phase.WAITING:
        return
    if child.is_closing:
        _closed(state, branch, by=by)
    elif child.status == Status.COMPLETED:
        queue(state, branch, JobKind.ATTEMPT)
    else:
        _child_failed(state, branch, reason, by=by)


def retry(state: ThreadState, branch: BranchRecord, *, by: Actor) -> bool:
    """Retry the child of a branch that failed with it. False if the branch has no such child."""
    child = branch.state.visit.child
    if child is None or child.status == Status.COMPLETED:
        return False
    if child.can_be_retried:
        wait_again(state, branch, Kind.CHILD_RETRIED, by=by)
    else:
        _child_failed(state, branch, _reason_of(state, child), by=by)
    return True


def wait_again(state: ThreadState, branch: BranchRecord, kind: Kind, *, by: Actor) -> None:
    child = _child(branch)
    child.status = child.cause = ""
    branch.state.visit.stopped_by = None
    branch.state.visit.renew_attempts()
    state.changeset.append(kind, by, _about(branch))
    state.set_phase(branch, Phase.WAITING)


def close(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    """Have the child cancelled and its effects undone, and wait for that."""
    _child(branch).is_closing = True
    state.changeset.append(Kind.CHILD_CANCELLED, by, {**_about(branch), "restored": state.thread.restored})
    state.set_phase(branch, Phase.WAITING)


def close_all(state: ThreadState, *, by: Actor) -> None:
    """Stop every child that could go on, once the thread itself cannot. `undo.py` deals with the completed ones."""
    root = state.branches.get(patches.ROOT)
    if root is None or root.state.visit.children_closed or root.state.visit.undoes:
        return
    for branch in sorted(state.all_branches(), key=lambda branch: patches.order(branch.path), reverse=True):
        child = branch.state.visit.child
        if child is None or child.is_closing:
            continue
        if not child.status or child.can_be_retried:
            close(state, branch, by=by)
        elif branch.phase != Phase.RUNNING:
            _withdraw(state, branch, by=by)
    if root.phase == Phase.SPLIT:  # so that a map's waiting items are not all loaded again at each change
        root.state.visit.children_closed = True
        state.save_branch(root)


def _child_failed(state: ThreadState, branch: BranchRecord, text: str, *, by: Actor) -> None:
    child = _child(branch)
    reason = (Code.CHILD_CANCELLED if child.status == Status.CANCELLED else Code.CHILD_FAILED)(child.flow)
    if has_open_step(state, branch):
        step = state.current_step(branch)
        step.error_ref = child.reason_ref
        close_step(state, step, StepStatus.FAILED, reason, by=by)
    cause = Cause.BUDGET if child.cause == Cause.BUDGET else Cause.ERROR
    because = Explanation(Code.NODE_FAILED(branch.node, read(reason)), text)
    if _cancels_parent(state, branch):
        cancel(state, branch, Explanation(text=text))
    elif FALLBACK_FOR[cause] not in state.node(branch).fallbacks:
        # A child that cannot be retried leaves its parent nothing to retry: a second child could repeat an effect.
        fail(state, branch, cause if child.can_be_retried else Cause.FAIL, with_text(because.reason, one_line(text)))
    elif child.can_be_retried:
        branch.state.visit.stopped_by = cause
        close(state, branch, by=by)
    else:
        fall_back(state, branch, cause, because, by=by)


def _cancels_parent(state: ThreadState, branch: BranchRecord) -> bool:
    return _child(branch).cause == Cause.LED_TO_CANCEL and "error" not in state.node(branch).fallbacks


def _closed(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    child, cause = _child(branch), branch.state.visit.stopped_by
    if child.can_be_retried or child.undoable:
        return  # it ended in this way before the request to stop reached it
    if cause and not state.thread.is_abandoned:
        reason = Code.NODE_FAILED(branch.node, read(Code.CHILD_FAILED(child.flow)))
        fall_back(state, branch, cause, Explanation(reason, _reason_of(state, child)), by=by)
    else:
        state.set_phase(branch, Phase.HALTED)
        _withdraw(state, branch, by=by)


def _withdraw(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    if has_open_step(state, branch):
        close_step(state, state.current_step(branch), StepStatus.WITHDRAWN, Code.THREAD_ENDING(), by=by)


def _reason_of(state: ThreadState, child: Child) -> str:
    return state.loader.blob(child.reason_ref).decode() if child.reason_ref else ""


def _child(branch: BranchRecord) -> Child:
    assert branch.state.visit.child
    return branch.state.visit.child


def _about(branch: BranchRecord) -> dict[str, Any]:
    child, undoes = _child(branch), branch.state.visit.undoes
    place = undoes.place if undoes else branch.place
    return {"child": str(child.id), "flow": child.flow, "node": branch.node, "place": place}
