"""`run_node`: one visit of one node, from a state that the test gives."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from vidima.testing.script import Script, ScriptedExecutor
from vidima.testing.thread import S, View, kit_settings, person
from workflow.definition.graph import NEXT, START, Change, Graph, NodeKind, NodeSpec, Verb
from workflow.definition.nodes import Node
from workflow.definition.state import Append, Local, Patch, encode_inputs, encode_outside_value
from workflow.errors import InvalidInput
from workflow.machine import patches
from workflow.machine.enums import Outcome, Phase
from workflow.machine.state import ThreadState
from workflow.machine.wording import sentence
from workflow.runtime.flow import Flow
from workflow.simulation.simulation import Simulation, new_store, typed_patch
from workflow.simulation.store import Edge


class Transition(View[S]):
    """The result of the visit. `status` is the thread's, once a gate or a wait that comes next has opened."""

    def __init__(self, simulation: Simulation, place: str) -> None:
        super().__init__(simulation)
        self._place = place
        self._edges = [edge for edge in self._transcript.edges() if place in (edge.place, _split_at(edge))]
        self._note(self._edges)

    @property
    def patch(self) -> Patch:
        step = self._transcript.visits().get(self._place)
        return typed_patch(self._simulation.flow, self._transcript.changes(step) if step else [])

    @property
    def edge(self) -> Edge:
        """The edge that was taken; after a fork or a map, the first branch's."""
        if not self._edges:
            raise AssertionError(f"No edge was taken. The thread is {self.status}: {self.reason}")
        return self._edges[0]

    @property
    def next(self) -> str:
        return self.edge.target


def run_node(
    flow: Flow[S],
    node: Node | str,
    state: Mapping[str, object] | None = None,
    *,
    script: Script | None = None,
    visit: int = 1,
    item: int = 0,
) -> Transition[S]:
    """Run `node`, with its retries, and take its edge. A guarded effect is first given the approvals that it needs.

    `state` may set any field, and need not set those that the node does not read. `item` is for a node inside a map.
    """
    name = node if isinstance(node, str) else node.name
    if name not in flow.nodes or flow.nodes[name].body is None:
        raise ValueError(f"{name} is not a function of {flow.name}. Test gates and waits with `run_flow`.")
    if name in flow.graph.undo_nodes.values():
        raise ValueError(f"{name} is an undo, which has no edge to take. Test it with `run_flow(...).cancel()`.")
    gates = next(iter(flow.graph.nodes[name].approval), ())
    store = new_store(flow, graph=_leading_to(flow.graph, name, gates))
    simulation = Simulation(ScriptedExecutor(flow, store, script or {}))
    with kit_settings():
        simulation.start(_initial(flow, state or {}))
        _approve(simulation, gates)
        place = simulation.act(partial(_set_position, visit=visit, item=item))
        while ready := [each for each in simulation.branches(Phase.READY) if each.place == place]:
            simulation.step(ready[0])
        for following in simulation.branches(Phase.READY):
            if flow.graph.nodes[following.node].kind in (NodeKind.GATE, NodeKind.WAIT):
                simulation.step(following)
    return Transition(simulation, place)


def _leading_to(graph: Graph, name: str, gates: tuple[str, ...]) -> Graph:
    """The same graph, except that START leads to the node, through its gates."""
    nodes = graph.nodes | {START: NodeSpec(name=START, kind=NodeKind.START)}
    for source, target in pairwise([START, *gates, name]):
        label = NEXT if source == START else Outcome.APPROVED
        nodes[source] = nodes[source].model_copy(update={"edges": nodes[source].edges | {label: target}})
    return graph.model_copy(update={"nodes": nodes})


def _initial(flow: Flow[Any], state: Mapping[str, object]) -> Iterator[Change]:
    if unknown := state.keys() - flow.fields.keys():
        raise InvalidInput(dict.fromkeys(sorted(unknown), f"no such field; the fields are {', '.join(flow.fields)}"))
    yield from encode_inputs({name: field for name, field in flow.fields.items() if _has_initial_value(field)}, {})
    for name, value in state.items():
        field = flow.fields[name]
        if not isinstance(field, Append):
            yield Change(
                Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET, name, encode_outside_value(field, value)
            )
        elif isinstance(value, list | tuple):
            yield Change(Verb.APPEND, name, [encode_outside_value(field, each) for each in value])
        else:
            raise InvalidInput({name: "give a list of its items"})


def _has_initial_value(field: Any) -> bool:
    return bool(field.has_default) or isinstance(field, Append)


def _approve(simulation: Simulation, gates: tuple[str, ...]) -> None:
    for gate in gates:
        simulation.step(simulation.branches(Phase.READY)[0])
        if simulation.transcript.thread.ending:
            raise AssertionError(sentence(simulation.transcript.thread.reason))
        while open_at := simulation.branches(Phase.REVIEW):
            by = person(f"{gate}-{len(simulation.transcript.events)}")
            simulation.decide(open_at[0], Outcome.APPROVED, by=by, comment="in a test")


def _set_position(state: ThreadState, *, visit: int, item: int) -> str:
    branch = state.branches[patches.ROOT]
    stored = branch.state
    stored.visit.number = stored.counters.visits[branch.node] = stored.counters.rounds[branch.node] = visit
    stored.items = {node.split.over: item for node in state.graph.nodes.values() if node.split and node.split.over}
    state.save_branch(branch)
    return branch.place


def _split_at(edge: Edge) -> str | None:
    """The place of the fork or map whose branch this edge starts."""
    return patches.parent_path(edge.place) if edge.place.endswith(".0") else None
