"""The paths and the worst case of each stretch: from the start, or from a person's decision, to the next or the end."""

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from workflow.analysis.unrolling import BY_A_PERSON, Position, Unrolling
from workflow.config import config
from workflow.definition.graph import EFFECTS, NEXT, START, Graph, NodeKind

MAX_POSITIONS = 50_000
MAX_LISTED = 20


class TooLarge(Exception):
    """Its loops can be in more states than are worth counting."""


class Work(NamedTuple):
    visits: int = 0
    steps: int = 0  # with every attempt used
    calls: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(*(ours + theirs * times for ours, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Origin:
    node: str
    label: str
    first: Position


@dataclass(frozen=True)
class Stretch:
    count: int  # of paths; each branch of a fork is one, and a map is one for all its items
    paths: list[list[tuple[str, str]]]  # each node with the label that leaves it; empty where there are too many
    worst: Work


class Survey:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._unrolling = Unrolling(graph)
        self._branches: dict[tuple[str, str], Work] = {}

    def origins(self) -> Iterator[Origin]:
        yield Origin(START, NEXT, Position(START))
        for name, node in self.graph.declared.items():
            if node.gate:
                decisions = (label for label in BY_A_PERSON if label in node.edges)
                yield from (Origin(name, label, self._unrolling.arrive(node.edges[label])) for label in decisions)
                if node.gate.editable:
                    recheck = node.gate.recheck
                    yield Origin(name, "edited", Position(recheck, rechecking_for=name) if recheck else Position(name))

    def stretch(self, first: Position, *, join: str | None = None) -> Stretch:
        moves = self._explore(first, join)
        counts: dict[Position, int] = {}
        worst: dict[Position, Work] = {}
        following = {position: [to for _, to in ways] for position, ways in moves.items()}
        try:
            last_first = list(TopologicalSorter(following).static_order())
        except CycleError:  # a capped node that is both inside a map and in a loop around it
            raise TooLarge from None
        for position in last_first:
            ways = moves[position]
            counts[position] = self._stops(position, ways) + sum(counts[to] for _, to in ways)
            onward = [worst[to].plus(self._beside(position, label, to)) for label, to in ways]
            own = Work() if position.node == join else self._own(position)
            worst[position] = own.plus(Work(*map(max, zip(*onward, strict=True))))
        return Stretch(counts[first], self._paths(first, moves) if counts[first] <= MAX_LISTED else [], worst[first])

    def _explore(self, first: Position, join: str | None) -> dict[Position, list[tuple[str, Position]]]:
        moves: dict[Position, list[tuple[str, Position]]] = {}
        todo = [first]
        while todo:
            if (position := todo.pop()) not in moves:
                moves[position] = [] if position.node == join else list(self._unrolling.moves(position))
                todo += [to for _, to in moves[position]]
            if len(moves) > MAX_POSITIONS:
                raise TooLarge
        return moves

    def _stops(self, position: Position, ways: list[tuple[str, Position]]) -> bool:
        return not ways or (self.graph.is_gate(position.node) and not position.capped)

    def _own(self, position: Position) -> Work:
        node = self.graph.nodes.get(position.node)
        if node is None or node.kind == NodeKind.START or position.capped:
            return Work()
        calls = node.limits.max_calls if node.kind in (NodeKind.RECORDED, *EFFECTS) else 0
        return Work(1, node.limits.attempts, node.limits.attempts * calls)

    def _beside(self, position: Position, label: str, to: Position) -> Work:
        """What the other branches or items can do while this one is followed."""
        split = self.graph.nodes[position.node].split
        if split is None or label not in ("fork", "map"):
            return Work()
        total = Work()
        for start in split.to:
            if (start, split.join) not in self._branches:
                self._branches[start, split.join] = self.stretch(self._unrolling.arrive(start), join=split.join).worst
            total = total.plus(self._branches[start, split.join], config().max_map_items if split.over else 1)
        return total.plus(self._branches[to.node, split.join], -1)

    def _paths(self, first: Position, moves: dict[Position, list[tuple[str, Position]]]) -> list[list[tuple[str, str]]]:
        paths = []
        todo: list[tuple[list[tuple[str, str]], Position]] = [([], first)]
        while todo:
            so_far, position = todo.pop()
            if self._stops(position, moves[position]):
                paths.append([*so_far, (position.node, "")])
            todo += [([*so_far, (position.node, label)], to) for label, to in reversed(moves[position])]
        return paths


def unguarded(graph: Graph) -> list[str]:
    return [name for name, node in graph.nodes.items() if node.kind == NodeKind.NON_IDEMPOTENT and not node.approval]
