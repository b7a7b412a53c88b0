from collections.abc import Iterator
from itertools import combinations

import networkx as nx

from workflow.definition.checks.wiring import network
from workflow.definition.graph import END, FAIL, Graph, SplitSpec

_SEQUENCES = ("list[", "tuple[", "Sequence[")


def regions(graph: Graph, split: SplitSpec) -> list[set[str]]:
    """For each branch, the nodes that it can visit before the join."""
    edges = network(graph)
    edges.remove_node(split.join)
    return [
        set() if start == split.join else (nx.descendants(edges, start) | {start}) - {END, FAIL} for start in split.to
    ]


def problems(graph: Graph) -> Iterator[str]:
    for name, node in graph.nodes.items():
        if node.split:
            yield from _shape_problems(graph, name, node.split)
            yield from _conflicts(graph, name, node.split)


def _shape_problems(graph: Graph, name: str, split: SplitSpec) -> Iterator[str]:
    if not split.to:
        yield f"the fork after {name} has no branches."
    for start, region in zip(split.to, regions(graph, split), strict=True):
        if name in region:
            yield f"the branch from {start} leads back to {name} without passing its join, {split.join}."
        elif not nx.has_path(network(graph), start, split.join):
            yield f"the branch from {start} never reaches its join, {split.join}."
    if split.over:
        over = graph.fields[split.over]
        if over.rule != "append" and not over.type.startswith(_SEQUENCES):
            yield f"the map after {name} is over `{split.over}`, which is not a list."


def _conflicts(graph: Graph, name: str, split: SplitSpec) -> Iterator[str]:
    # What is written on the way to END or FAIL is not merged for any later node to read.
    merging = nx.ancestors(network(graph), split.join)
    replaced = [
        {
            field: node
            for node in sorted(region & merging)
            for field in graph.nodes[node].writes
            if graph.fields[field].rule == "replace"
        }
        for region in regions(graph, split)
    ]
    advice = "make it a Local, an Append or a Sum"
    if split.over:
        for field, node in replaced[0].items():
            yield f"{node} would replace `{field}` for every item of the map after {name}; {advice}."
    for ours, theirs in combinations(replaced, 2):
        for field in sorted(ours.keys() & theirs.keys()):
            yield f"{ours[field]} and {theirs[field]} run side by side and both replace `{field}`; {advice}."
