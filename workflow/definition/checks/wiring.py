from collections.abc import Iterator

import networkx as nx

from workflow.definition.graph import END, FAIL, START, Graph


def network(graph: Graph) -> "nx.DiGraph[str]":
    edges: nx.DiGraph[str] = nx.DiGraph()
    edges.add_nodes_from([*graph.nodes, END, FAIL])
    edges.add_edges_from((node.name, target) for node in graph.nodes.values() for _, target in node.ways_out())
    return edges


def problems(graph: Graph) -> Iterator[str]:
    reached = nx.descendants(network(graph), START) | {START}
    rechecks = {node.gate.recheck for node in graph.nodes.values() if node.gate}
    for name, node in graph.declared.items():
        if name not in reached and name not in rechecks:
            yield f"{name} cannot be reached from START."
        if name in reached and not node.edges and not node.split:
            yield f"{name} has no way out; wire it to another node or to END."
        if "visits" in node.fallbacks and node.max_visits is None:
            yield f"{name} has a `visits` fallback but no `max_visits`."
