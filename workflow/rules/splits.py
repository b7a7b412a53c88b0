"""Starting the branches of forks and maps, sharing out `at_once`, and running joins."""

from collections import defaultdict
from collections.abc import Iterator

from workflow.definition.graph import END
from workflow.rules import places
from workflow.rules.actors import WORKER
from workflow.rules.memory import Memory
from workflow.rules.movement import move, queue
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.words import Phase, Task


def advance(run: Run) -> None:
    """Make ready whatever can be. A map's items get their rows one by one, as places fall free."""
    while not run.thread.ending and run.in_phase(Phase.QUEUED, Phase.SPLIT):
        seats = _Seats(run)
        for branch in run.in_phase(Phase.QUEUED):
            if seats.take(branch.path):
                run.set_phase(branch, Phase.READY, run.now)
        if not any(_step_split(run, parent, seats) for parent in reversed(run.in_phase(Phase.SPLIT))):
            return


def join(run: Run, parent: BranchRecord) -> None:
    """Go on from a split whose branches have all finished. If any reached END, so does the split."""
    progress, split = parent.memory.visit.split, run.node(parent).split
    assert progress and split
    parent.memory.counters = progress.gathered
    if progress.ended:
        ended = f"{progress.ended} of {progress.total} {'items' if split.over else 'branches'} reached END"
        move(run, parent, "join", END, f"{ended}, so {split.join} did not run", by=WORKER)
    else:
        because = f"all {progress.total} branches finished" if progress.total else "there were no items"
        move(run, parent, "join", split.join, because, by=WORKER)


def _step_split(run: Run, parent: BranchRecord, seats: "_Seats") -> bool:
    progress, split = parent.memory.visit.split, run.node(parent).split
    assert progress and split
    if progress.joined == progress.total:
        ends_thread = parent.path == places.ROOT and (progress.ended or split.join == END)
        if ends_thread and run.thread.facts:
            # Each branch reported the facts as it alone saw them, and no node follows that would merge them.
            queue(run, parent, Task.ROUTE)
        else:
            join(run, parent)
        return True

    index = progress.started
    path = places.extend(parent.place, index)
    if index == progress.total or not seats.take(path):
        return False
    progress.started += 1
    run.save_branch(parent)
    memory = Memory(format=1, counters=parent.memory.counters.model_copy(deep=True), items=dict(parent.memory.items))
    if split.over:
        memory.items.pop(split.over, None)
        memory.items[split.over] = index
    child = BranchRecord(
        thread_id=run.thread.id,
        path=path,
        place=places.extend(path, 0),
        node=parent.node,
        step=parent.step,
        bulk=parent.bulk,
        memory=memory,
    )
    run.save_branch(child)
    move(run, child, "map" if split.over else "fork", split.to[0 if split.over else index], "", by=WORKER)
    return True


class _Seats:
    """Which items of each map hold one of its `at_once` places: those with something ready or running."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.taken: defaultdict[str, set[str]] = defaultdict(set)
        for branch in run.in_phase(Phase.READY, Phase.RUNNING):
            for parent, item, _ in self._maps_around(branch.path):
                self.taken[parent].add(item)

    def take(self, path: str) -> bool:
        maps = list(self._maps_around(path))
        if any(item not in self.taken[parent] and len(self.taken[parent]) >= limit for parent, item, limit in maps):
            return False
        for parent, item, _ in maps:
            self.taken[parent].add(item)
        return True

    def _maps_around(self, path: str) -> Iterator[tuple[str, str, int]]:
        while path:
            parent = places.parent_path(path)
            if at_once := self.run.node(self.run.branches[parent]).limits.at_once:
                yield parent, path, at_once
            path = parent
