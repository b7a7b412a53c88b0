"""A flow's graph with its loops unrolled up to their caps, so that it has no cycle for as long as nobody decides."""

from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx

from workflow.definition.checks.splits import regions
from workflow.definition.checks.wiring import network
from workflow.definition.graph import FAIL, Graph, NodeSpec

BY_A_PERSON = ("approved", "changes", "rejected")

Rounds = frozenset[tuple[str, int]]  # how often each capped node has been visited


class Position(NamedTuple):
    node: str
    rounds: Rounds = frozenset()
    capped: bool = False  # the node does not run, and passes the thread down its `visits` fallback
    rechecking_for: str | None = None


class Unrolling:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._loop_of = {node: loop for loop in nx.strongly_connected_components(network(graph)) for node in loop}
        maps = {name: node.split for name, node in graph.nodes.items() if node.split and node.split.over}
        self._in_item = {name: regions(graph, split)[0] for name, split in maps.items()}

    def arrive(self, name: str, rounds: Rounds = frozenset()) -> Position:
        # The count of a loop that has been left can never matter again, and would only multiply the positions.
        counts = {node: count for node, count in rounds if node in self._loop_of[name]}
        cap = self.graph.nodes[name].max_visits if name in self.graph.nodes else None
        capped = cap is not None and counts.get(name, 0) >= cap
        if cap and not capped:
            counts[name] = counts.get(name, 0) + 1
        return Position(name, frozenset(counts.items()), capped)

    def moves(self, position: Position) -> Iterator[tuple[str, Position]]:
        """Each label that can be taken with no person deciding, and where it leads."""
        if (node := self.graph.nodes.get(position.node)) is None:
            return
        for label, target in self._ways_out(node, position):
            fresh = self._in_item.get(node.name, ()) if label == "map" else ()  # each item counts for itself
            yield label, self.arrive(target, frozenset(each for each in position.rounds if each[0] not in fresh))

    def _ways_out(self, node: NodeSpec, position: Position) -> list[tuple[str, str]]:
        if position.capped:
            return [("visits", node.fallbacks.get("visits", FAIL))]
        if position.rechecking_for:
            gates = [(label, target) for label, target in node.edges.items() if self.graph.is_gate(target)]
            goes_back = not gates or len(gates) < len(node.edges)
            return [*gates, ("rechecked", position.rechecking_for)] if goes_back else gates
        ways = list(node.ways_out())
        if "visits" in node.fallbacks:
            ways.remove(("visits", node.fallbacks["visits"]))
        if node.gate is None:
            return ways
        by_policy = "approved" if node.gate.auto_approve_low_risk else None
        return [(label, target) for label, target in ways if label not in BY_A_PERSON or label == by_policy]
