"""Moves in memory: the test kit makes one, and a replay starts from one."""

from typing import Any

from msgspec.structs import replace

from workflow.definition.state import encode_inputs
from workflow.errors import Refused
from workflow.machine import moves, patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Kind, Phase, StepStatus
from workflow.machine.moves import Position
from workflow.machine.state import DeliveryRecord, Spend, ThreadState
from workflow.runtime.differences import StoredFlow, breaking
from workflow.runtime.flow import Flow
from workflow.runtime.migrations import Migrator
from workflow.runtime.moves import plan_move
from workflow.simulation.simulation import Simulation
from workflow.simulation.store import Transcript


def switch_flow(simulation: Simulation, flow: Flow[Any], *, by: Actor, reason: str) -> None:
    """Move the thread to a later version, or upgrade it to changed code of its own. Raises `Refused`."""
    old = simulation.flow
    if flow.name != old.name or flow.version < old.version:
        raise Refused(f"A thread of {old.name} version {old.version} cannot go to {flow.name} version {flow.version}.")
    migrator = Migrator(StoredFlow.of(old), flow)

    def switch(state: ThreadState) -> None:
        if flow.version > old.version:
            plan = plan_move(migrator, state, simulation.transcript.patches())
            moves.move_thread(state, plan, reason, by=by, authenticated="simulation")
        elif changes := breaking(migrator.stored, flow):
            raise Refused(f"This needs a new version: {'; '.join(changes)}.")
        elif patches.ROOT not in state.branches:
            raise Refused("It has ended.")
        elif flow.graph.fingerprint != old.graph.fingerprint:
            moves.upgrade(state, flow.graph, migrator.changes({}))

    simulation.act(switch)
    simulation.earlier_flows[old.graph.fingerprint] = old
    simulation.flow = simulation.executor.flow = flow
    simulation.store.graph = flow.graph
    simulation.executor.forget()


def resume_at_move(
    original: Transcript, move: EventRecord, position: Position, flow: Flow[Any], state: ThreadState
) -> None:
    """Fill a new thread with the record up to that move. The store must already have the record's blobs."""
    thread, changeset, events = state.thread, state.changeset, original.events[: move.seq]
    waiting = {branch.step for branch in position.branches if branch.phase in (Phase.REVIEW, Phase.WAITING)}
    finished = {event.data["number"] for event in events if event.kind == Kind.STEP_FINISHED}
    waiting = (waiting | {branch.step for branch in position.branches if branch.state.visit.child}) - finished
    for step in (original.steps[number] for number in range(1, move.data["steps"] + 1)):
        undone: dict[str, Any] = {"status": StepStatus.WAITING, "output_ref": None, "finished_at": None}
        state.save_step(replace(step, **(undone if step.number in waiting else {})))
    changeset.calls |= {number: call for number, call in original.calls.items() if call.step in changeset.steps}
    changeset.events += events
    takers = {step.output_ref: number for number, step in changeset.steps.items()}
    for sent in (event for event in events if event.kind == Kind.VALUE_SENT):
        wait, ref = sent.data["wait"], sent.data["patch_ref"]
        changeset.deliveries[sent.seq] = DeliveryRecord(
            thread_id=thread.id, seq=sent.seq, wait=wait, key_digest=None, patch_ref=ref, step=takers.get(ref)
        )
    for branch in position.branches:
        state.save_branch(replace(branch, due_at=state.now) if branch.phase == Phase.READY else branch)

    was = original.thread
    thread.started_by, thread.started_by_name, thread.input_ref = was.started_by, was.started_by_name, was.input_ref
    thread.seq, thread.head, thread.definition_id = move.seq, move.hash, move.data["fingerprint"]
    thread.moves = [each for each in was.moves or () if each["seq"] <= move.seq]
    thread.step_count, thread.call_count = len(changeset.steps), max(changeset.calls, default=0)
    thread.ending, thread.ending_cause, thread.ending_reason = position.ending
    budget = [event.data["budget"] for event in events if event.kind in (Kind.THREAD_STARTED, Kind.BUDGET_RAISED)][-1]
    thread.budget_nanos, thread.budget_tokens = budget["nanos"], budget["tokens"]
    thread.budget_tool_calls = budget["tool_calls"]
    for name in Spend.__struct_fields__:
        setattr(thread, name, sum(getattr(step, name) for step in changeset.steps.values()))
    if thread.definition_id != flow.graph.fingerprint:
        _adopt(Transcript(thread, changeset.steps, blobs=original.blobs), flow, state)


def _adopt(so_far: Transcript, flow: Flow[Any], state: ThreadState) -> None:
    """Replay judges changed code by its results, so it carries every approval over, and adds each new default."""
    known = {change.field for patch in so_far.patches() for change in patches.unpack(patch.body)}
    defaults = encode_inputs({name: field for name, field in flow.fields.items() if name not in known}, {})
    gates = [name for name in flow.graph.nodes if flow.graph.is_gate(name)]
    writers = sorted({step.node for step in so_far.steps.values()})
    moves.record_upgrade(state, defaults, carried=gates, former_writers=writers)
