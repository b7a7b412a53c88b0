"""No way may lead to a guarded effect without approvals that it has not yet used."""

from collections.abc import Iterator

from workflow.definition.checks.splits import regions
from workflow.definition.graph import START, Graph, NodeSpec, SplitSpec

Held = frozenset[str]  # gates that have approved, unused by the effect


def problems(graph: Graph) -> Iterator[str]:
    for effect in graph.nodes.values():
        if effect.approval:
            search = _Search(graph, effect)
            search.walk(START, frozenset(), join=None)
            needs = " or ".join(" and ".join(gates) for gates in effect.approval)
            for source in sorted(search.unapproved_from):
                yield f"{effect.name} can be reached from {source} without a fresh approval by {needs}."


class _Search:
    def __init__(self, graph: Graph, effect: NodeSpec) -> None:
        self.graph, self.effect = graph, effect
        self.unapproved_from: set[str] = set()

    def walk(self, start: str, held: Held, *, join: str | None, source: str = START) -> set[Held]:
        """Follow every way from `start`, and return what can be held on reaching `join`."""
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
                todo += [(name, target, after) for target, after in self._onward(self.graph.nodes[name], held)]
        return at_join

    def _onward(self, node: NodeSpec, held: Held) -> Iterator[tuple[str, Held]]:
        if "visits" in node.fallbacks:
            yield node.fallbacks["visits"], held
        held = frozenset() if node.name == self.effect.name else held - {node.name}
        yield from ((target, held) for label, target in node.fallbacks.items() if label != "visits")
        for label, target in node.edges.items():
            approves = label == "approved" and node.name in self.effect.guards
            yield target, held | {node.name} if approves else held
        if node.gate and node.gate.editable and node.gate.recheck:
            targets = self.graph.nodes[node.gate.recheck].edges.values()
            yield from ((target, held) for target in targets if self.graph.is_gate(target))
        if node.split:
            yield from ((node.split.join, after) for after in self._through(node.name, node.split, held))

    def _through(self, source: str, split: SplitSpec, held: Held) -> set[Held]:
        users = sum(self.effect.name in region for region in regions(self.graph, split))
        # One approval cannot serve several branches or items.
        given = frozenset() if users > 1 or (users and split.over) else held
        branches = [self.walk(start, given, join=split.join, source=source) for start in split.to]
        if split.over:
            return {given}
        merged = {given}
        for ends in branches:
            merged = {(so_far - (given - end)) | (end - given) for so_far in merged for end in ends}
        return merged
