"""Following edges: to the next node, a fallback or the thread's end, and into and out of forks and maps."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from workflow.definition.graph import CANCEL, END, FAIL, NodeSpec
from workflow.machine import patches
from workflow.machine.enums import WORKER, Actor, Cause, JobKind, Kind, Phase, Status, one_line
from workflow.machine.reasons import Code, Explanation, read, with_text
from workflow.machine.state import BranchRecord, BranchState, Counters, FallbackCause, Split, ThreadState, Visit
from workflow.machine.steps import Exit

FALLBACK_FOR = {Cause.ERROR: "error", Cause.GAVE_UP: "error", Cause.BUDGET: "budget", Cause.VISITS: "visits"}


def go_on(state: ThreadState, branch: BranchRecord, reason: str, *, by: Actor) -> None:
    """Leave a node that no worker finished. An edge that depends on the state is left for a worker to choose."""
    node = state.node(branch)
    if node.routed or (node.split and node.split.over):
        queue(state, branch, JobKind.ROUTE)
    else:
        leave(state, branch, Exit(because=Explanation(reason)), by=by)


def leave(state: ThreadState, branch: BranchRecord, exit: Exit, *, by: Actor) -> None:
    node, visit = state.node(branch), branch.state.visit
    if visit.undoes:
        state.set_phase(branch, Phase.HALTED)  # `undo.advance` finds what comes next
    elif exit.error is not None:
        branch.task = JobKind.ROUTE
        fail(state, branch, Cause.ROUTE, Code.ROUTE_FAILED(node.name, read(_in_one_line(exit.error))))
    elif visit.rechecking_for and not state.graph.is_gate(node.edges.get(exit.label, "")):
        move(state, branch, "rechecked", visit.rechecking_for, Explanation(Code.RECHECKED()), by=by)
    elif node.split:
        total = exit.items if node.split.over else len(node.split.to)
        visit.split = Split(total=total, gathered=branch.state.counters.copy())
        state.set_phase(branch, Phase.SPLIT)
    else:
        move(state, branch, exit.label, node.edges[exit.label], exit.because, by=by)


def move(
    state: ThreadState,
    branch: BranchRecord,
    label: str,
    target: str,
    because: Explanation,
    *,
    by: Actor,
    failed: bool = False,
) -> None:
    text_ref = state.changeset.put_blob(because.text) if because.text else None
    reason_data = {"because": because.reason} if because.reason else {}
    edge = {"from": branch.node, "to": target, "label": label, "place": branch.place, "step": branch.step}
    state.changeset.append(Kind.MOVED, by, {**edge, **reason_data, "because_ref": text_ref})
    fallback_cause = (
        FallbackCause(node=branch.node, place=branch.place, reason=because.reason, reason_ref=text_ref)
        if failed
        else None
    )

    parent = state.parent(branch)
    if parent and (split := state.node(parent).split) and target in (split.join, END):
        finish_branch(state, branch, target)
    elif target == END:
        why = _in_one_line(because)
        reason = Code.ENDED_BECAUSE(branch.node, read(why)) if why else Code.ENDED(branch.node)
        branch.node = END
        state.set_phase(branch, Phase.HALTED)
        end(state, Status.COMPLETED, Cause.END, reason)
    elif target == FAIL:
        came_by = branch.state.visit.fallback_cause
        led = Code.FALLBACK_LED_TO_FAIL(branch.node, came_by.node) if came_by else Code.LED_TO_FAIL(branch.node)
        fail(state, branch, Cause.FAIL, _in_one_line(because) or led)
    elif target == CANCEL:
        cancel(state, branch, because)
    else:
        _arrive(state, branch, state.graph.nodes[target], fallback_cause, by=by)


def fall_back(state: ThreadState, branch: BranchRecord, cause: Cause, because: Explanation, *, by: Actor) -> None:
    label = FALLBACK_FOR.get(cause, "")
    target = state.node(branch).fallbacks.get(label)
    visit = branch.state.visit
    # A fallback must not carry an edited subject away from its gate, nor do again what a completed child has done.
    if target is None or visit.rechecking_for or (visit.child and visit.child.status == Status.COMPLETED):
        fail(state, branch, cause, _in_one_line(because))
    else:
        move(state, branch, label, target, because, by=by, failed=True)


def fail(state: ThreadState, branch: BranchRecord, cause: Cause, reason: str) -> None:
    branch.state.visit.stopped_by = cause
    state.set_phase(branch, Phase.FAILED)
    end(state, Status.FAILED, cause, reason)


def cancel(state: ThreadState, branch: BranchRecord, because: Explanation) -> None:
    """It overrides a sibling's failure that could be retried, so that the order of the two does not matter."""
    thread, why = state.thread, _in_one_line(because)
    state.set_phase(branch, Phase.HALTED)
    if not thread.is_abandoned:
        reason = Code.LED_TO_CANCEL_BECAUSE(branch.node, read(why)) if why else Code.LED_TO_CANCEL(branch.node)
        thread.ending, thread.ending_cause, thread.ending_reason = Status.CANCELLED, Cause.LED_TO_CANCEL, reason


def end(state: ThreadState, status: Status, cause: Cause, reason: str) -> None:
    """Only the first ending counts. It takes effect once nothing runs and no effect's outcome is unknown."""
    thread = state.thread
    if not thread.ending:
        thread.ending, thread.ending_cause, thread.ending_reason = status, cause, reason


def _in_one_line(because: Explanation) -> str:
    """As the thread's row stores it. The full text stays in its blob."""
    return with_text(because.reason, one_line(because.text))


def queue(state: ThreadState, branch: BranchRecord, task: JobKind) -> None:
    branch.task = task
    state.set_phase(branch, Phase.QUEUED)


def defer(state: ThreadState, branch: BranchRecord, reason: str, until: datetime | None) -> None:
    """Make a branch wait without a worker. With no time, it waits until something else makes it due."""
    state.set_phase(branch, Phase.READY, until)
    branch.state.visit.deferred = reason


def _arrive(
    state: ThreadState, branch: BranchRecord, node: NodeSpec, fallback_cause: FallbackCause | None, *, by: Actor
) -> None:
    counters = branch.state.counters
    rounds = counters.rounds.get(node.name, 0)
    branch.node, branch.step, branch.task = node.name, None, JobKind.ATTEMPT
    branch.place = patches.extend(branch.path, patches.order(branch.place)[-1] + 1)
    branch.state.visit = Visit(number=counters.visits.get(node.name, 0) + 1, fallback_cause=fallback_cause)
    if node.max_visits and rounds >= node.max_visits:
        fall_back(state, branch, Cause.VISITS, Explanation(Code.VISIT_LIMIT(node.name, node.max_visits)), by=by)
    else:
        count_visit(state, branch)
        state.set_phase(branch, Phase.QUEUED)


def count_visit(state: ThreadState, branch: BranchRecord) -> None:
    counters = branch.state.counters
    if branch.node in state.graph.revisited:
        counters.visits[branch.node] = branch.state.visit.number
        if state.node(branch).max_visits:
            counters.rounds[branch.node] = counters.rounds.get(branch.node, 0) + 1


def finish_branch(state: ThreadState, branch: BranchRecord, target: str) -> None:
    """A branch of a split has come to its join, or to END. Either way its siblings continue."""
    parent = state.parent(branch)
    assert parent
    progress, split = parent.state.visit.split, state.node(parent).split
    assert progress and split
    progress.joined += 1
    progress.ended += target != split.join
    _gather(progress.gathered, branch.state.counters, per_item=split.over is not None)
    state.save_branch(parent)
    state.drop(branch)


def _gather(gathered: Counters, counters: Counters, *, per_item: bool) -> None:
    """Merge a finished branch's counters, so that the order of finishing does not matter."""
    if counters.decisions > gathered.decisions:
        gathered.decisions, gathered.rounds = counters.decisions, {}
    gathered.gather_edits(counters, per_item=per_item)
    if per_item:
        return
    pairs = [(gathered.visits, counters.visits)]
    if counters.decisions == gathered.decisions:
        pairs.append((gathered.rounds, counters.rounds))
    for ours, theirs in pairs:
        ours.update({node: max(count, ours.get(node, 0)) for node, count in theirs.items()})
    for gate, result in counters.gate_results.items():
        known = gathered.gate_results.setdefault(gate, result)
        if result.opened > known.opened:
            gathered.gate_results[gate] = result
        elif result.opened == known.opened:
            known.used |= result.used


def advance(state: ThreadState) -> None:
    """Make queued branches ready. A map's items get their rows one by one, as slots become free."""
    while not state.thread.ending and (waiting := state.loaded(Phase.QUEUED, Phase.SPLIT)):
        if waiting[0].path == patches.ROOT and waiting[0].phase == Phase.QUEUED and len(state.branches) == 1:
            state.set_phase(waiting[0], Phase.READY, state.now)  # outside any split, it needs no slot
            return
        slots = _Slots(state)
        if state.unloaded and (free := slots.free_at_root()) != 0:
            state.load(Phase.QUEUED, limit=free)
        for branch in state.loaded(Phase.QUEUED):
            if slots.take(branch.path):
                state.set_phase(branch, Phase.READY, state.now)
        if not any(_step_split(state, parent, slots) for parent in reversed(state.in_phase(Phase.SPLIT))):
            return


def join(state: ThreadState, parent: BranchRecord) -> None:
    """Continue after a split whose branches have all finished. If any reached END, so does the split."""
    progress, split = parent.state.visit.split, state.node(parent).split
    assert progress and split
    parent.state.counters = progress.gathered
    if progress.ended:
        code = Code.ITEMS_ENDED if split.over else Code.BRANCHES_ENDED
        move(state, parent, "join", END, Explanation(code(progress.ended, progress.total, split.join)), by=WORKER)
    else:
        because = Explanation(Code.JOINED(progress.total) if progress.total else Code.NO_ITEMS())
        move(state, parent, "join", split.join, because, by=WORKER)


def _step_split(state: ThreadState, parent: BranchRecord, slots: "_Slots") -> bool:
    progress, split = parent.state.visit.split, state.node(parent).split
    assert progress and split
    if progress.joined == progress.total:
        ends_thread = parent.path == patches.ROOT and (progress.ended or split.join == END)
        if ends_thread and state.thread.facts:
            # Each branch reported the facts as it alone saw them, and no node follows that would merge them.
            queue(state, parent, JobKind.ROUTE)
        else:
            join(state, parent)
        return True

    index = progress.started
    path = patches.extend(parent.place, index)
    if index == progress.total or not slots.take(path):
        return False
    progress.started += 1
    state.save_branch(parent)
    branch_state = BranchState(format=2, counters=parent.state.counters.copy(), items=dict(parent.state.items))
    if split.over:
        branch_state.items.pop(split.over, None)
        branch_state.items[split.over] = index
    child = BranchRecord(
        thread_id=state.thread.id,
        path=path,
        place=patches.extend(path, 0),
        node=parent.node,
        step=parent.step,
        priority=parent.priority,
        state=branch_state,
    )
    state.save_branch(child)
    move(state, child, "map" if split.over else "fork", split.to[0 if split.over else index], Explanation(), by=WORKER)
    return True


class _Slots:
    """Which items of each map hold one of its `at_once` slots: those with something ready or running."""

    def __init__(self, state: ThreadState) -> None:
        self.state = state
        self.taken: defaultdict[str, set[str]] = defaultdict(set)
        for branch in state.in_phase(Phase.READY, Phase.RUNNING):
            for parent, item, _ in self._maps_around(branch.path):
                self.taken[parent].add(item)

    def free_at_root(self) -> int | None:
        """None where the root branch's split has no limit."""
        at_once = self.state.node(self.state.branches[patches.ROOT]).limits.at_once
        return max(at_once - len(self.taken[patches.ROOT]), 0) if at_once else None

    def take(self, path: str) -> bool:
        maps = list(self._maps_around(path))
        if any(item not in self.taken[parent] and len(self.taken[parent]) >= limit for parent, item, limit in maps):
            return False
        for parent, item, _ in maps:
            self.taken[parent].add(item)
        return True

    def _maps_around(self, path: str) -> Iterator[tuple[str, str, int]]:
        while path:
            parent = patches.parent_path(path)
            if at_once := self.state.node(self.state.branches[parent]).limits.at_once:
                yield parent, path, at_once
            path = parent
