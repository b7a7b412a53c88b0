"""What passes between a parent and its child. A message is an event of the sender, which a rule of the other receives.

No change locks two threads. The store commits a message with its event, and delivers each once, in the sender's order.
"""

from typing import NamedTuple
from uuid import UUID

from workflow.machine import children, lifecycle, undo
from workflow.machine.chain import EventRecord
from workflow.machine.enums import ENDED, WORKER, Actor, Kind, Phase, Status
from workflow.machine.reasons import Code
from workflow.machine.state import NewChild, ThreadRecord, ThreadState, Use
from workflow.machine.transitions import go_on
from workflow.machine.wording import sentence

KINDS = (Kind.CHILD_CANCELLED, Kind.CHILD_RETRIED, Kind.THREAD_STATUS, Kind.THREAD_RETRIED)


class Sender(NamedTuple):
    thread: ThreadRecord
    started: EventRecord  # its first event, which says where its parent called it
    spent: Use  # by it and the threads below it


def start_child(state: ThreadState, child: NewChild) -> None:
    by = Actor(state.thread.started_by, state.thread.started_by_name)
    root = lifecycle.begin(state, child.inputs, child.budget, by=by, parent=child.link)
    root.state.counters.starters = child.starters
    go_on(state, root, "", by=by)
    if child.restored:
        lifecycle.mark_restored(state, by=WORKER)


def recipient(event: EventRecord, thread: ThreadRecord) -> UUID | None:
    if event.kind in (Kind.CHILD_CANCELLED, Kind.CHILD_RETRIED):
        return UUID(event.data["child"])
    has_ended = event.kind == Kind.THREAD_STATUS and event.data["status"] in ENDED
    was_retried = event.kind == Kind.THREAD_RETRIED and event.data.get("because") != Code.PARENT_RETRIED()
    return thread.parent_id if has_ended or was_retried else None


def is_for_parent(event: EventRecord) -> bool:
    return event.kind in (Kind.THREAD_STATUS, Kind.THREAD_RETRIED)


def receive_from_parent(state: ThreadState, event: EventRecord) -> None:
    by = Actor(event.actor, event.actor_name)
    if event.kind == Kind.CHILD_CANCELLED:
        # A restore marks no completed thread, though its undos may have run after the backup.
        if event.data["restored"] and state.thread.status == Status.COMPLETED:
            lifecycle.mark_restored(state, by=by)
        cancel_for_parent(state, by=by)
    elif lifecycle.why_no_retry(state.thread) is None:
        lifecycle.resume(state, {"because": Code.PARENT_RETRIED(), "reason_ref": None}, by=by)


def receive_from_child(state: ThreadState, event: EventRecord, sender: Sender) -> None:
    by, place = Actor(event.actor, event.actor_name), sender.started.data["parent"]["place"]
    if event.kind == Kind.THREAD_RETRIED:
        follow_retry(state, event.chain, place, by=by)
        return
    report = {
        "child": str(event.chain),
        "place": place,
        "seq": event.seq,
        "head": event.hash,
        "status": event.data["status"],
        "cause": event.data["cause"],
        "undoable": event.data.get("undoable", False),
        "steps": sender.thread.step_count,
        "spent": sender.spent._asdict(),
    }
    children.record_ending(state, report, sentence(sender.thread.ending_reason), by=by)


def cancel_for_parent(state: ThreadState, *, by: Actor) -> None:
    """A completed child is cancelled too, if it has something to undo."""
    thread = state.thread
    if thread.is_abandoned or (thread.status == Status.COMPLETED and not undo.is_owed(state)):
        return
    lifecycle.abandon(state, {"because": Code.PARENT_GAVE_UP(), "reason_ref": None}, Code.PARENT_GAVE_UP(), by=by)


def follow_retry(state: ThreadState, child: UUID, place: str, *, by: Actor) -> None:
    """Someone retried the child itself. Its parent goes on too, unless something else in it has failed."""
    branch = children.branch_of(state, child, place)
    if branch is None or branch.phase != Phase.FAILED or state.thread.is_abandoned or state.thread.erased_at:
        return
    children.wait_again(state, branch, Kind.CHILD_RESUMED, by=by)
    if not state.in_phase(Phase.FAILED):
        lifecycle.resume(state, {"because": Code.CHILD_WAS_RETRIED(), "reason_ref": None}, by=by)
