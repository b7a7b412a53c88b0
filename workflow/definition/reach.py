"""Where a thread can go from a node, and which effects a changed value could reach on the way."""

from collections.abc import Callable, Collection, Iterable

from workflow.definition.graph import Graph, NodeSpec


def targets(node: NodeSpec) -> list[str]:
    return [target for _, target in node.ways_out()]


def targets_on_success(node: NodeSpec) -> list[str]:
    return [*node.edges.values(), *((*node.split.to, node.split.join) if node.split else ())]


def targets_if_approved(node: NodeSpec) -> list[str]:
    return [node.edges["approved"]] if node.gate else targets_on_success(node)


def targets_on_same_branch(node: NodeSpec) -> list[str]:
    return [node.split.join, *node.fallbacks.values()] if node.split else targets(node)


def reach(
    graph: Graph,
    starts: Iterable[str],
    onward: Callable[[NodeSpec], Iterable[str]] = targets,
    *,
    until: Collection[str] = (),
) -> set[str]:
    """The nodes that can be visited from `starts`, without entering any of `until`."""
    found, todo = set(), list(starts)
    while todo:
        if (name := todo.pop()) in graph.nodes and name not in until and name not in found:
            found.add(name)
            todo += onward(graph.nodes[name])
    return found


def shown_at(graph: Graph, gate: str) -> set[str]:
    return {graph.gate(gate).subject, *graph.gate(gate).evidence}


def seen_by(graph: Graph, node: NodeSpec) -> set[str]:
    """The fields that the node's code can read."""
    if not node.approval:
        return set(graph.fields if node.reads is None else node.reads)
    return {*graph.inputs, *(node.reads or ())}.union(*(shown_at(graph, gate) for gate in node.guards))


def can_affect(
    graph: Graph, fields: Iterable[str], effect: NodeSpec, starts: Iterable[str], *, until: Collection[str]
) -> bool:
    """Whether the effect can be given one of the fields, or a value that a node on the way computes from one."""
    ahead = reach(graph, starts, until=until)
    if effect.name not in ahead:
        return False
    others = (graph.nodes[name] for name in ahead - {effect.name} if not graph.is_gate(name))
    on_the_way = [node for node in others if effect.name in reach(graph, targets(node), until=until)]
    changed = set(fields)
    while more := {name for node in on_the_way if changed & seen_by(graph, node) for name in node.writes} - changed:
        changed |= more
    return bool(changed & seen_by(graph, effect))


def gates_showing(graph: Graph, field: str) -> set[str]:
    """Every gate shows the inputs."""
    gates = (name for name in graph.declared if graph.is_gate(name))
    return {gate for gate in gates if field in graph.inputs or field in shown_at(graph, gate)}


def unreviewed_effect(graph: Graph, field: str, starts: Collection[str]) -> str | None:
    """An effect without `approval=` that could get a field which reviewers are meant to see, before they see it."""
    if not (gates := gates_showing(graph, field)):
        return None
    effects = (node for node in graph.nodes.values() if node.may_act and not node.approval)
    return next((each.name for each in effects if can_affect(graph, [field], each, starts, until=gates)), None)
