"""Taking an edge: to the next node, to a join, down a fallback, or to the thread's end."""

from workflow.definition.graph import END, FAIL, NodeSpec
from workflow.rules import places
from workflow.rules.actors import Actor
from workflow.rules.jobs import Exit
from workflow.rules.memory import Counters, Setback, Split, Visit
from workflow.rules.records import BranchRecord
from workflow.rules.remarks import one_line
from workflow.rules.run import Run
from workflow.rules.words import Cause, Kind, Phase, Status, Task

FALLBACK_FOR = {Cause.ERROR: "error", Cause.GAVE_UP: "error", Cause.BUDGET: "budget", Cause.VISITS: "visits"}


def go_on(run: Run, branch: BranchRecord, because: str, *, by: Actor) -> None:
    """Leave a node that no worker finished. An edge that depends on the state is left for a worker to choose."""
    node = run.node(branch)
    if node.routed or (node.split and node.split.over):
        queue(run, branch, Task.ROUTE)
    else:
        leave(run, branch, Exit(because=because), by=by)


def leave(run: Run, branch: BranchRecord, exit: Exit, *, by: Actor) -> None:
    node, visit = run.node(branch), branch.memory.visit
    if exit.error is not None:
        branch.task = Task.ROUTE
        fail(run, branch, Cause.ROUTE, f"The way out of {node.name} could not be chosen: {exit.error}")
    elif visit.rechecking_for and not run.graph.is_gate(node.edges.get(exit.label, "")):
        move(run, branch, "rechecked", visit.rechecking_for, "an edited subject always goes back for approval", by=by)
    elif node.split:
        total = exit.items if node.split.over else len(node.split.to)
        visit.split = Split(total=total, gathered=branch.memory.counters.model_copy(deep=True))
        run.set_phase(branch, Phase.SPLIT)
    else:
        move(run, branch, exit.label, node.edges[exit.label], exit.because, by=by)


def move(
    run: Run, branch: BranchRecord, label: str, target: str, because: str, *, by: Actor, failed: bool = False
) -> None:
    reason_ref = run.journal.keep(because) if because else None
    edge = {"from": branch.node, "to": target, "label": label, "place": branch.place, "step": branch.step}
    run.journal.append(Kind.MOVED, by, {**edge, "because_ref": reason_ref})
    setback = Setback(node=branch.node, place=branch.place, reason_ref=reason_ref) if failed and reason_ref else None

    parent = run.parent(branch)
    if parent and (split := run.node(parent).split) and target in (split.join, END):
        finish_branch(run, branch, target)
    elif target == END:
        reason = f"Ended after {branch.node}" + (f": {because}" if because else ".")
        branch.node = END
        run.set_phase(branch, Phase.HALTED)
        end(run, Status.COMPLETED, Cause.END, reason)
    elif target == FAIL:
        came_by = branch.memory.visit.setback
        source = f"{branch.node}, the fallback of {came_by.node}," if came_by else branch.node
        fail(run, branch, Cause.FAIL, because or f"The flow leads from {source} to FAIL.")
    else:
        _arrive(run, branch, run.graph.nodes[target], setback, by=by)


def fall_back(run: Run, branch: BranchRecord, cause: Cause, reason: str, *, by: Actor) -> None:
    label = FALLBACK_FOR.get(cause, "")
    target = run.node(branch).fallbacks.get(label)
    # A fallback must not carry an edited subject away from its gate.
    if target is None or branch.memory.visit.rechecking_for:
        fail(run, branch, cause, reason)
    else:
        move(run, branch, label, target, reason, by=by, failed=True)


def fail(run: Run, branch: BranchRecord, cause: Cause, reason: str) -> None:
    branch.memory.visit.stopped_by = cause
    run.set_phase(branch, Phase.FAILED)
    end(run, Status.FAILED, cause, reason)


def end(run: Run, status: Status, cause: Cause, reason: str) -> None:
    """The first ending wins. It takes hold once nothing runs and no effect is in doubt."""
    thread = run.thread
    if not thread.ending:
        thread.ending, thread.ending_cause, thread.ending_reason = status, cause, one_line(reason)


def queue(run: Run, branch: BranchRecord, task: Task) -> None:
    branch.task = task
    run.set_phase(branch, Phase.QUEUED)


def _arrive(run: Run, branch: BranchRecord, node: NodeSpec, setback: Setback | None, *, by: Actor) -> None:
    counters = branch.memory.counters
    rounds = counters.rounds.get(node.name, 0)
    branch.node, branch.step, branch.task = node.name, None, Task.ATTEMPT
    branch.place = places.extend(branch.path, places.order(branch.place)[-1] + 1)
    branch.memory.visit = Visit(number=counters.visits.get(node.name, 0) + 1, setback=setback)
    if node.max_visits and rounds >= node.max_visits:
        fall_back(run, branch, Cause.VISITS, f"{node.name} reached its cap of {node.max_visits} visits", by=by)
    else:
        count_visit(run, branch)
        run.set_phase(branch, Phase.QUEUED)


def count_visit(run: Run, branch: BranchRecord) -> None:
    counters = branch.memory.counters
    if branch.node in run.graph.revisited:
        counters.visits[branch.node] = branch.memory.visit.number
        if run.node(branch).max_visits:
            counters.rounds[branch.node] = counters.rounds.get(branch.node, 0) + 1


def finish_branch(run: Run, branch: BranchRecord, target: str) -> None:
    """A branch of a split has come to its join, or to END. Either way its siblings go on."""
    parent = run.parent(branch)
    assert parent
    progress, split = parent.memory.visit.split, run.node(parent).split
    assert progress and split
    progress.joined += 1
    progress.ended += target != split.join
    _gather(progress.gathered, branch.memory.counters, per_item=split.over is not None)
    run.save_branch(parent)
    run.drop(branch)


def _gather(gathered: Counters, counters: Counters, *, per_item: bool) -> None:
    """Merge a finished branch's counters, so that the order of finishing does not matter."""
    if counters.decisions > gathered.decisions:
        gathered.decisions, gathered.rounds = counters.decisions, {}
    if per_item:
        return
    pairs = [(gathered.visits, counters.visits)]
    if counters.decisions == gathered.decisions:
        pairs.append((gathered.rounds, counters.rounds))
    for ours, theirs in pairs:
        ours.update({node: max(count, ours.get(node, 0)) for node, count in theirs.items()})
    for gate, verdict in counters.verdicts.items():
        known = gathered.verdicts.setdefault(gate, verdict)
        if verdict.opened > known.opened:
            gathered.verdicts[gate] = verdict
        elif verdict.opened == known.opened:
            known.used |= verdict.used
    gathered.gather_edits(counters)
