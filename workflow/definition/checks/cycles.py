from collections.abc import Iterator

import networkx as nx

from workflow.definition.checks.wiring import network
from workflow.definition.graph import Graph, NodeSpec


def problems(graph: Graph) -> Iterator[str]:
    uncapped = network(graph)
    uncapped.remove_nodes_from(name for name, node in graph.nodes.items() if node.max_visits)
    if loop := _a_loop(uncapped):
        yield f"the loop {loop} has no cap; give one of its nodes `max_visits`."
        return

    # Once its cap is reached a node still passes the thread on, down its `visits` fallback.
    past_the_caps: nx.DiGraph[str] = nx.DiGraph()
    past_the_caps.add_edges_from((name, target) for name, node in graph.nodes.items() for target in _endless(node))
    if loop := _a_loop(past_the_caps):
        yield f"the loop {loop} runs through a `visits` fallback, so its cap does not end it."


def _endless(node: NodeSpec) -> Iterator[str]:
    """Targets that the node can pass a thread to any number of times, with no person deciding."""
    by_a_person = {"approved", "rejected", "changes"} if node.gate else set()
    if node.gate and node.gate.auto_approve_low_risk:
        by_a_person.remove("approved")
    for label, target in node.ways_out():
        if target == node.fallbacks.get("visits") if node.max_visits else label not in by_a_person:
            yield target


def _a_loop(edges: "nx.DiGraph[str]") -> str | None:
    loop = next(nx.simple_cycles(edges), None)
    return " → ".join([*loop, loop[0]]) if loop else None
