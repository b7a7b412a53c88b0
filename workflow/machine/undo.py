"""Undoing a thread that was cancelled or reached FAIL: first its completed children, then its own effects.

It begins once nothing runs, no outcome is unknown and no child is live. The root branch then does one thing at a time,
newest first, and its `undoes` says how far it has come. An undo node is an effect like any other, with its own key.
"""

from uuid import UUID

from workflow.definition.graph import EFFECTS, START, UNDO
from workflow.machine import children, effects, patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import WORKER, Actor, Cause, JobKind, Kind, Phase, Status, StepStatus
from workflow.machine.moves import current_name, name_since
from workflow.machine.reasons import Code, read
from workflow.machine.state import BranchRecord, BranchState, Child, StepRecord, ThreadState, Undoing, Visit
from workflow.machine.steps import Worker, open_step

_BUSY = (Phase.RUNNING, Phase.READY, Phase.QUEUED, Phase.RECONCILE, Phase.WAITING)


def advance(state: ThreadState, *, by: Actor) -> None:
    """Runs after every change to a thread that cannot go on."""
    root = state.branches.get(patches.ROOT)
    last = root.state.visit.undoes if root else None
    if root and last:
        _keep_going(state, root)
    if state.one_or_more_at_each_node(*_BUSY):
        return
    if ended := _next_child(state, last):
        _undo_child(state, ended, by=by)
    elif step := _next_effect(state, last):
        _undo_effect(state, step, by=by)


def is_owed(state: ThreadState) -> bool:
    """Whether a thread that has undone nothing yet has anything to undo."""
    return bool(_next_effect(state, None) or _next_child(state, None))


def _keep_going(state: ThreadState, root: BranchRecord) -> None:
    if root.phase == Phase.QUEUED:
        state.set_phase(root, Phase.READY, state.now)
    elif root.phase == Phase.FAILED and root.state.visit.stopped_by == Cause.GAVE_UP:
        state.set_phase(root, Phase.HALTED)
    elif root.phase == Phase.FAILED:
        if root.step is None or state.current_step(root).settled_as:  # the key of a limit failed, before any attempt
            reason = Code.DID_NOT_RUN()
            open_step(state, root, Worker("", {}))
        else:
            reason = state.current_step(root).reason
        root.state.visit.stopped_by = None
        effects.hold(state, root, Code.UNDO_FAILED(read(reason)), by=WORKER)


def _next_child(state: ThreadState, last: Undoing | None) -> EventRecord | None:
    """The newest `child.ended` event, before that of `last`, of a child that completed with something to undo."""
    if not state.graph.has_calls or (last and not last.child_ended):
        return None
    before = last.child_ended if last and last.child_ended else state.thread.seq + 1
    while event := _ending_before(state, before):
        if event.data["undoable"] and not event.data["closing"]:  # one that was closing has been undone since
            return event
        before = event.seq
    return None


def _ending_before(state: ThreadState, seq: int) -> EventRecord | None:
    unwritten = [each for each in state.changeset.events if each.kind == Kind.CHILD_ENDED and each.seq < seq]
    return unwritten[-1] if unwritten else state.loader.last_event(Kind.CHILD_ENDED, before=seq)


def _next_effect(state: ThreadState, last: Undoing | None) -> StepRecord | None:
    if not (undo_nodes := state.graph.undo_nodes):
        return None
    names = {*undo_nodes, *(name for move in patches.moves_of(state.thread) for name in move.renamed)}
    before = last.step if last and last.step else state.thread.step_count + 1
    while step := _completed_before(state, names, before):
        if step.kind in EFFECTS and current_name(state.thread, step.node, step.number) in undo_nodes:
            return step
        before = step.number
    return None


def _completed_before(state: ThreadState, nodes: set[str], number: int) -> StepRecord | None:
    steps = [*state.changeset.steps.values(), state.loader.last_completed(nodes, before=number)]
    done = (step for step in steps if step and step.status == StepStatus.COMPLETED and step.node in nodes)
    return max((step for step in done if step.number < number), key=lambda step: step.number, default=None)


def _undo_child(state: ThreadState, ended: EventRecord, *, by: Actor) -> None:
    data = ended.data
    node = name_since(state.thread, data["node"], ended.seq)
    root = _only_root(state, node, Undoing(node=node, place=data["place"], child_ended=ended.seq))
    root.state.visit.child = Child(id=UUID(data["child"]), flow=data["flow"], seq=data["seq"])
    children.close(state, root, by=by)


def _undo_effect(state: ThreadState, step: StepRecord, *, by: Actor) -> None:
    effect = current_name(state.thread, step.node, step.number)
    node = state.graph.undo_nodes[effect]
    root = _only_root(state, node, Undoing(node=effect, place=step.place, step=step.number))
    root.place = str(patches.order(root.place)[0] + 1)
    visits = root.state.counters.visits
    root.state.visit.number = visits[node] = visits.get(node, 0) + 1
    root.state.items = _items_at(state, step.place)
    edge = {"from": effect, "to": node, "label": UNDO, "place": root.place, "step": step.number}
    because = {"because": Code.UNDOES(effect, step.number), "because_ref": None}
    state.changeset.append(Kind.MOVED, by, {**edge, **because, "undoes": step.place})
    state.set_phase(root, Phase.READY, state.now)


def _only_root(state: ThreadState, node: str, undoing: Undoing) -> BranchRecord:
    """Drop the other branches, and put the root branch at `node`."""
    thread = state.thread
    for branch in state.all_branches():
        if branch.path != patches.ROOT:
            state.drop(branch)
    if (root := state.branches.get(patches.ROOT)) is None:
        assert thread.status == Status.COMPLETED  # a completed thread has no branches
        place = str(patches.order(state.step(thread.step_count).place)[0])
        root = BranchRecord(thread_id=thread.id, path=patches.ROOT, place=place, node=node, state=BranchState(format=2))
    root.node, root.step, root.task, root.priority = node, None, JobKind.ATTEMPT, max(root.priority, thread.priority)
    root.state.visit = Visit(undoes=undoing)
    return root


def _items_at(state: ThreadState, place: str) -> dict[str, int]:
    """The items of the maps around the visit at `place`, as its branch had them."""
    if len(slots := place.split(".")) == 1:
        return {}
    splits = {".".join(slots[:depth]): int(slots[depth]) for depth in range(1, len(slots), 2)}
    nodes = {patches.INPUTS: START} | {
        each.place: current_name(state.thread, each.node, each.step) for each in state.loader.patches_at(splits)
    }
    items: dict[str, int] = {}
    for at, index in splits.items():
        node = state.graph.nodes.get(nodes.get(at, ""))
        if node and node.split and node.split.over:
            items.pop(node.split.over, None)
            items[node.split.over] = index
    return items
