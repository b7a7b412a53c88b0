"""Patches and forks of threads in memory."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from uuid import UUID

from workflow.definition.graph import EFFECTS
from workflow.definition.values import Budget
from workflow.machine import forks, repairs
from workflow.machine.enums import Actor, Kind
from workflow.machine.patches import Fold, facts_in, fold_before, moves_of
from workflow.machine.state import StepRecord, ThreadState
from workflow.machine.steps import Job
from workflow.runtime.children import nodes_under
from workflow.runtime.differences import StoredFlow
from workflow.runtime.fork_source import Source
from workflow.runtime.forks import find_start, plan_fork
from workflow.runtime.repairs import plan_patch, state_at
from workflow.simulation.simulation import Simulation
from workflow.simulation.store import MemoryStore
from workflow.workspaces import copy_workspace

AUTHENTICATED = "simulation"


def patch(simulation: Simulation, given: Mapping[str, object], reason: str, *, path: str | None, by: Actor) -> None:
    flow = simulation.flow

    def rule(state: ThreadState) -> None:
        branch = repairs.branch_to_patch(state, path)
        plan = plan_patch(flow, state, branch, state_at(branch, simulation.transcript.patches()), given)
        repairs.patch(state, plan, reason, facts=flow.facts, by=by, authenticated=AUTHENTICATED)

    simulation.act(rule)


def fork(
    source: Simulation, new: Simulation, step: int, given: Mapping[str, object], reason: str, *, by: Actor
) -> None:
    """Start `new`, which is empty, from a step of `source`."""
    record = source.transcript
    moves, stores = moves_of(record.thread), {each.transcript.thread.id: each.store for each in source.family}

    def flow_at(number: int) -> StoredFlow:
        pinned = next((move.from_fingerprint for move in moves if number <= move.steps), None)
        return StoredFlow.of(source.earlier_flows[pinned] if pinned else source.flow)

    def state_before(step: StepRecord) -> Fold:
        later = {move.place for move in moves if step.number <= move.steps}
        return fold_before(step.place, (patch for patch in record.patches() if patch.place not in later))

    known = Source(
        thread=record.thread,
        steps=list(record.steps.values()),
        events=record.events,
        taken_over=_taken_over(source.store, stores),
        events_of=lambda id: stores[id].transcript.events,
        flow_at=flow_at,
        state_before=state_before,
        blob=record.blob,
    )
    plan = plan_fork(known, find_start(known, step, new.flow), new.flow, given, by=by)
    start_fork(new, plan, reason, by=by, budget=new.flow.budget)
    source.act(lambda state: forks.note_fork(state, plan, new.transcript.thread.id, by=by))
    copy_workspace(record.thread.id, new.transcript.thread.id)

    family = new.family = source.family
    family.append(new)
    for each in (each for member in family for each in member.tree()):
        each.executor.reason_to_hold = partial(_reason_to_hold, family)


def start_fork(simulation: Simulation, plan: forks.Plan, reason: str, *, by: Actor, budget: Budget) -> None:
    def start(state: ThreadState) -> None:
        thread = state.thread
        thread.started_by, thread.started_by_name = by.id, by.name
        thread.facts = facts_in(plan.inputs, simulation.flow.facts)
        forks.start(state, plan, budget, reason, by=by, authenticated=AUTHENTICATED)

    simulation.act(start)


def _reason_to_hold(family: Sequence[Simulation], store: MemoryStore, job: Job) -> str | None:
    return forks.unanswered(_reasons_to_hold(family, store, job), job.state.visit)


def _reasons_to_hold(family: Sequence[Simulation], store: MemoryStore, job: Job) -> Iterator[str]:
    trees = {member.transcript.thread.id: member.tree() for member in family}
    top, own = next((id, each) for id, tree in trees.items() for each in tree if each.store is store)
    stores = {id: tree[0].store for id, tree in trees.items()}
    relatives = [
        forks.Relative(id, stores[id].transcript.thread.is_abandoned, _taken_over(stores[id], stores), _performed(tree))
        for id, tree in trees.items()
        if id != top
    ]
    if (undoes := job.state.visit.undoes) and undoes.step:
        effect = store.transcript.steps[undoes.step]
        if reason := forks.reason_to_keep(effect, top, _step_of_top(own, effect.number), relatives):
            yield reason
    threads = (each.transcript.thread for tree in trees.values() for each in tree)
    flow_of, known = {thread.id: thread.flow for thread in threads}, nodes_under(trees[top][0].flow)
    performed = (step for each in relatives for step in each.performed)
    others = forks.comparable(performed, flow_of, store.graph.name, job.node.name, known)
    visited = {step.node for step in store.transcript.steps.values()}
    if reason := forks.reason_to_hold(store.graph, job.node.name, others, _taken_over(store, stores), visited):
        yield reason


def _performed(tree: Sequence[Simulation]) -> list[StepRecord]:
    attempts = (step for each in tree for step in each.transcript.steps.values() if step.kind in EFFECTS)
    branches = (branch for each in tree for branch in each.store.branches.values())
    return forks.performed(attempts, {(each.thread_id, each.place) for each in branches if each.state.visit.in_doubt})


def _step_of_top(thread: Simulation, step: int) -> int:
    """The step of the topmost thread that led to this step."""
    while parent := thread.parent:
        calls = {event.data["child"]: event.data["step"] for event in parent.store.events([Kind.CHILD_STARTED])}
        thread, step = parent, calls[str(thread.transcript.thread.id)]
    return step


def _taken_over(store: MemoryStore, family: Mapping[UUID, MemoryStore]) -> dict[UUID, int]:
    steps = {}
    while forked := store.events([Kind.THREAD_FORKED]):
        source = UUID(forked[0].data["source"])
        steps[source], store = forked[0].data["step"], family[source]
    return steps
