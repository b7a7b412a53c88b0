"""The checks that a flow's graph must pass when it loads. Each yields problems that name the nodes involved."""

from collections.abc import Iterator
from itertools import combinations

import networkx as nx

from workflow.definition.graph import ENDINGS, START, FieldSpec, Graph, NodeKind, NodeSpec, SplitSpec
from workflow.errors import FlowError

_SEQUENCES = ("list[", "tuple[", "Sequence[")

Held = frozenset[str]  # the gates whose approval the effect has not used yet


def check(graph: Graph) -> None:
    """Raises `FlowError` with the problems from the first check that finds any."""
    # Each check may assume that the earlier ones found nothing.
    for problems in (
        _undo_problems,
        _wiring_problems,
        _gate_problems,
        _split_problems,
        _cycle_problems,
        _guard_problems,
    ):
        if found := list(dict.fromkeys(problems(graph))):
            raise FlowError(f"Flow {graph.name}: " + "\n  ".join(found))


def network(graph: Graph) -> "nx.DiGraph[str]":
    edges: nx.DiGraph[str] = nx.DiGraph()
    edges.add_nodes_from([*graph.nodes, *ENDINGS])
    edges.add_edges_from((node.name, target) for node in graph.nodes.values() for _, target in node.ways_out())
    return edges


def may_reach_a_gate(graph: Graph, node: str) -> bool:
    """A flow that is called may have a gate of its own."""
    later = (graph.nodes[name] for name in nx.descendants(network(graph), node) - {*ENDINGS})
    is_recheck = any(each.gate and each.gate.recheck == node for each in graph.nodes.values())
    return is_recheck or any(each.kind in (NodeKind.GATE, NodeKind.CALL) for each in later)


def regions(graph: Graph, split: SplitSpec) -> list[set[str]]:
    """For each branch, the nodes that it can visit before the join."""
    edges = network(graph)
    edges.remove_node(split.join)
    return [
        set() if start == split.join else (nx.descendants(edges, start) | {start}) - {*ENDINGS} for start in split.to
    ]


def _undo_problems(graph: Graph) -> Iterator[str]:
    targets = {target for node in graph.nodes.values() for _, target in node.ways_out()}
    for effect, name in graph.undo_nodes.items():
        node = graph.nodes[name]
        if not node.is_effect:
            yield f"`undo` of {effect} must be an idempotent or non-idempotent node, and {name} is neither."
        elif name in targets or any(node.ways_out()):
            yield f"{name} undoes {effect}, so it cannot be wired to or from any node."
        elif node.approval or node.undo or node.max_visits:
            yield f"{name} undoes {effect}, so it takes no `approval`, `undo` or `max_visits`."


def _wiring_problems(graph: Graph) -> Iterator[str]:
    reached = nx.descendants(network(graph), START) | {START}
    rechecks = {node.gate.recheck for node in graph.nodes.values() if node.gate}
    for name, node in graph.declared.items():
        if name not in reached and name not in rechecks and name not in graph.undo_nodes.values():
            yield f"{name} cannot be reached from START."
        if name in reached and not node.edges and not node.split:
            yield f"{name} has no way out; wire it to another node or to END."
        if "visits" in node.fallbacks and node.max_visits is None:
            yield f"{name} has a `visits` fallback but no `max_visits`."


def _gate_problems(graph: Graph) -> Iterator[str]:
    for name, node in graph.nodes.items():
        if (gate := node.gate) is None:
            continue
        if gate.feedback and graph.fields[gate.feedback] != FieldSpec(rule="append", type="str"):
            yield f"`feedback` of {name} must be an Append[str]."
        if gate.writes_subject and graph.fields[gate.subject].rule not in ("replace", "local"):
            why = "is editable" if gate.editable else "removes the items that are rejected"
            yield f"{name} {why}, so its subject must be a Replace or a Local."
        if gate.recheck and graph.nodes[gate.recheck].kind not in (NodeKind.PURE, NodeKind.RECORDED):
            yield f"`recheck` of {name} must be a pure or recorded node, and {gate.recheck} is neither."
        if gate.auto_approve_low_risk and (gate.quorum != 1 or gate.passkey):
            yield f"{name} cannot approve by itself and also ask for a quorum or a passkey."
        if "expired" in node.edges and node.limits.expires_after_seconds is None:
            yield f"{name} has an `expired` edge but no `expires_after`."


def _split_problems(graph: Graph) -> Iterator[str]:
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
    for inner in sorted(set().union(*regions(graph, split)) - {name}):
        nested = graph.nodes[inner].split
        if nested and nested.join != split.join and any(split.join in region for region in regions(graph, nested)):
            yield f"a branch of the split after {inner} leads to {split.join} without passing its join, {nested.join}."
    if split.over:
        over = graph.fields[split.over]
        if over.rule != "append" and not over.type.startswith(_SEQUENCES):
            yield f"the map after {name} is over `{split.over}`, which is not a list."


def _conflicts(graph: Graph, name: str, split: SplitSpec) -> Iterator[str]:
    # Writes on a path to an ending are never merged, so they cannot conflict.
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


def _cycle_problems(graph: Graph) -> Iterator[str]:
    uncapped = network(graph)
    uncapped.remove_nodes_from(name for name, node in graph.nodes.items() if node.max_visits)
    if loop := _find_loop(uncapped):
        yield f"the loop {loop} has no cap; give one of its nodes `max_visits`."
        return

    # A node at its cap still passes the thread on, by its `visits` fallback.
    past_the_caps: nx.DiGraph[str] = nx.DiGraph()
    past_the_caps.add_edges_from(
        (name, target) for name, node in graph.nodes.items() for target in _unbounded_targets(node)
    )
    if loop := _find_loop(past_the_caps):
        yield f"the loop {loop} runs through a `visits` fallback, so its cap does not end it."


def _unbounded_targets(node: NodeSpec) -> Iterator[str]:
    """Targets that the node can pass a thread to any number of times, with no person deciding and no value sent."""
    if node.limits.ends_only_by_value:
        yield from node.fallbacks.values()
        return
    by_a_person = {"approved", "rejected", "changes"} if node.gate else set()
    if node.gate and node.gate.auto_approve_low_risk:
        by_a_person.remove("approved")
    for label, target in node.ways_out():
        if target == node.fallbacks.get("visits") if node.max_visits else label not in by_a_person:
            yield target


def _find_loop(edges: "nx.DiGraph[str]") -> str | None:
    loop = next(nx.simple_cycles(edges), None)
    return " → ".join([*loop, loop[0]]) if loop else None


def _guard_problems(graph: Graph) -> Iterator[str]:
    """Every path to a guarded effect must pass approvals that the effect has not used yet."""
    for effect in graph.nodes.values():
        if effect.approval:
            search = ApprovalSearch(graph, effect)
            search.walk(START, frozenset(), join=None)
            needs = " or ".join(" and ".join(gates) for gates in effect.approval)
            for source in sorted(search.unapproved_from):
                yield f"{effect.name} can be reached from {source} without a fresh approval by {needs}."


class ApprovalSearch:
    def __init__(self, graph: Graph, effect: NodeSpec) -> None:
        self.graph, self.effect = graph, effect
        self.unapproved_from: set[str] = set()
        self._inside: set[str] = set()  # the splits that are being walked

    def walk(self, start: str, held: Held, *, join: str | None, source: str = START) -> set[Held]:
        """Follow every path from `start`. Returns the sets of approvals that can be held on reaching `join`."""
        at_join: set[Held] = set()
        todo = [(source, start, held)]
        seen = set()
        while todo:
            source, name, held = arrival = todo.pop()
            if name == join:
                at_join.add(held)
            elif name in self.graph.nodes and arrival not in seen:
                seen.add(arrival)
                if name == self.effect.name and not any(held.issuperset(gates) for gates in self.effect.approval):
                    self.unapproved_from.add(source)
                todo += [(name, target, after) for target, after in self.successors(self.graph.nodes[name], held)]
        return at_join

    def successors(self, node: NodeSpec, held: Held) -> Iterator[tuple[str, Held]]:
        if "visits" in node.fallbacks:
            yield node.fallbacks["visits"], held
        held = frozenset() if node.name == self.effect.name else held - {node.name}
        yield from ((target, held) for label, target in node.fallbacks.items() if label != "visits")
        for label, target in node.edges.items():
            approves = label == "approved" and node.name in self.effect.guards
            yield target, held | {node.name} if approves else held
        if node.gate and node.gate.writes_subject and node.gate.recheck:
            targets = self.graph.nodes[node.gate.recheck].edges.values()
            yield from ((target, held) for target in targets if self.graph.is_gate(target))
        if node.split:
            yield from ((node.split.join, after) for after in self._through_split(node.name, node.split, held))

    def _through_split(self, source: str, split: SplitSpec, held: Held) -> set[Held]:
        users = sum(self.effect.name in region for region in regions(self.graph, split))
        # One approval cannot serve several branches or items.
        given = frozenset() if users > 1 or (users and split.over) else held
        if source in self._inside:  # the other checks have ruled out every other way back
            raise FlowError(
                f"Flow {self.graph.name}: a gate in a branch of {source} has a `recheck` whose edge leads to a gate "
                "before that branch. Give it a recheck of its own."
            )
        self._inside.add(source)
        branches = [self.walk(start, given, join=split.join, source=source) for start in split.to]
        self._inside.remove(source)
        if split.over:
            return {given}
        merged = {given}
        for ends in branches:
            merged = {(so_far - (given - end)) | (end - given) for so_far in merged for end in ends}
        return merged
