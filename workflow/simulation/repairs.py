"""Patches and forks of threads in memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from uuid import UUID

from workflow.definition.graph import EFFECTS
from workflow.definition.stored_json import plain
from workflow.definition.values import Budget
from workflow.machine import forks, repairs
from workflow.machine.enums import Actor, Kind
from workflow.machine.patches import Fold, fold_before, moves_of
from workflow.machine.state import StepRecord, ThreadState
from workflow.machine.steps import Job
from workflow.runtime.differences import StoredFlow
from workflow.runtime.forks import Source, find_start, plan_fork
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
    moves = moves_of(record.thread)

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
        flow_at=flow_at,
        state_before=state_before,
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
        thread, facts = state.thread, simulation.flow.facts
        thread.started_by, thread.started_by_name = by.id, by.name
        thread.facts = {name: plain(value) for _, name, value in plan.inputs if name in facts and value is not None}
        forks.start(state, plan, budget, reason, by=by, authenticated=AUTHENTICATED)

    simulation.act(start)


def _reason_to_hold(family: Sequence[Simulation], store: MemoryStore, job: Job) -> str | None:
    if job.state.visit.cleared or job.state.visit.in_doubt:
        return None
    trees = ([each.store for each in member.tree()] for member in family)
    relatives = [each for tree in trees if store not in tree for each in tree if each.graph.name == store.graph.name]
    attempts = (step for each in relatives for step in each.transcript.steps.values() if step.kind in EFFECTS)
    branches = (branch for each in relatives for branch in each.branches.values())
    in_doubt = {(branch.thread_id, branch.place) for branch in branches if branch.state.visit.in_doubt}
    visited = {step.node for step in store.transcript.steps.values()}
    others = forks.performed(attempts, in_doubt)
    return forks.reason_to_hold(store.graph, job.node.name, others, _taken_over(store, relatives), visited)


def _taken_over(store: MemoryStore, relatives: Sequence[MemoryStore]) -> dict[UUID, int]:
    by_id, steps = {each.transcript.thread.id: each for each in relatives}, {}
    while forked := store.events([Kind.THREAD_FORKED]):
        source = UUID(forked[0].data["source"])
        steps[source], store = forked[0].data["step"], by_id[source]
    return steps
