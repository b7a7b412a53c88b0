"""Static analysis of a flow's graph: its paths, its worst-case work, and a Mermaid flowchart.

A segment runs from the start, a person's decision or a value that a wait takes, to the next of those or the end. Loops
are expanded up to their caps, so a segment has no cycle.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import networkx as nx

from workflow.config import config
from workflow.definition.checks import network, regions
from workflow.definition.graph import EFFECTS, ENDINGS, FAIL, NEXT, START, Graph, NodeKind, NodeSpec

SHAPES = {
    NodeKind.START: "([{}])",
    NodeKind.PURE: "[{}]",
    NodeKind.RECORDED: "({})",
    NodeKind.IDEMPOTENT: "[/{}/]",
    NodeKind.NON_IDEMPOTENT: "[[{}]]",
    NodeKind.GATE: "{{{{{}}}}}",
    NodeKind.WAIT: "(({}))",
    NodeKind.CALL: ">{}]",
}

MAX_POSITIONS = 50_000
MAX_LISTED = 20
DECISION_LABELS = ("approved", "changes", "rejected")

Rounds = frozenset[tuple[str, int]]  # how often each capped node has been visited


class Position(NamedTuple):
    node: str
    rounds: Rounds = frozenset()
    capped: bool = False  # the node does not run, and passes the thread to its `visits` fallback
    rechecking_for: str | None = None
    has_value: bool = False  # the node is a wait that has just taken one


class _LoopExpansion:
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
        """Each label that can be taken with no person deciding and no value sent, and where it leads."""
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
        if node.limits.ends_only_by_value and not position.has_value:
            return list(node.fallbacks.items())
        ways = list(node.ways_out())
        if "visits" in node.fallbacks:
            ways.remove(("visits", node.fallbacks["visits"]))
        if node.gate is None:
            return ways
        by_policy = "approved" if node.gate.auto_approve_low_risk else None
        return [(label, target) for label, target in ways if label not in DECISION_LABELS or label == by_policy]


class TooLarge(Exception):
    """The loops expand to more than `MAX_POSITIONS` positions, or cannot be expanded."""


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
class Segment:
    count: int  # of paths; each branch of a fork is one, and a map is one for all its items
    paths: list[list[tuple[str, str]]]  # each node with the label that leaves it; empty where there are too many
    worst: Work


class PathAnalysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._loops = _LoopExpansion(graph)
        self._branches: dict[tuple[str, str], Work] = {}

    def origins(self) -> Iterator[Origin]:
        yield Origin(START, NEXT, Position(START))
        for name, node in self.graph.declared.items():
            if node.takes_values:
                yield Origin(name, "value", Position(name, has_value=True))
            if node.gate:
                decisions = (label for label in DECISION_LABELS if label in node.edges)
                yield from (Origin(name, label, self._loops.arrive(node.edges[label])) for label in decisions)
                if node.gate.writes_subject:
                    recheck = node.gate.recheck
                    yield Origin(name, "edited", Position(recheck, rechecking_for=name) if recheck else Position(name))

    def segment(self, first: Position, *, join: str | None = None) -> Segment:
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
            onward = [worst[to].plus(self._parallel_work(position, label, to)) for label, to in ways]
            own = Work() if position.node == join else self._own_work(position)
            worst[position] = own.plus(Work(*map(max, zip(*onward, strict=True))))
        return Segment(counts[first], self._paths(first, moves) if counts[first] <= MAX_LISTED else [], worst[first])

    def _explore(self, first: Position, join: str | None) -> dict[Position, list[tuple[str, Position]]]:
        moves: dict[Position, list[tuple[str, Position]]] = {}
        todo = [first]
        while todo:
            if (position := todo.pop()) not in moves:
                moves[position] = [] if position.node == join else list(self._loops.moves(position))
                todo += [to for _, to in moves[position]]
            if len(moves) > MAX_POSITIONS:
                raise TooLarge
        return moves

    def _stops(self, position: Position, ways: list[tuple[str, Position]]) -> bool:
        if not ways:
            return True
        node = self.graph.nodes[position.node]
        return bool(node.gate and not position.capped) or (node.takes_values and not position.has_value)

    def _own_work(self, position: Position) -> Work:
        node = self.graph.nodes.get(position.node)
        if node is None or node.kind == NodeKind.START or position.capped or position.has_value:
            return Work()
        calls = node.limits.max_calls if node.kind in (NodeKind.RECORDED, *EFFECTS) else 0
        return Work(1, node.limits.attempts, node.limits.attempts * calls)

    def _parallel_work(self, position: Position, label: str, to: Position) -> Work:
        """What the other branches or items can do while this one is followed."""
        split = self.graph.nodes[position.node].split
        if split is None or label not in ("fork", "map"):
            return Work()
        total = Work()
        for start in split.to:
            if (start, split.join) not in self._branches:
                self._branches[start, split.join] = self.segment(self._loops.arrive(start), join=split.join).worst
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


def with_agents_folded(graph: Graph) -> Graph:
    """The graph in which an agent's turn leads straight to one of its gates, or out of the agent.

    The orders in which a model could call its tools are too many for their number to mean anything.
    """
    nodes = dict(graph.declared)
    for agent in (name.removesuffix(".turn") for name in graph.declared if name.endswith(".turn")):
        turn, report = nodes[f"{agent}.turn"], nodes.get(f"{agent}.report")
        if report is None or report.edges.get("next_turn") != turn.name:
            continue
        tools = {label: target for label, target in report.edges.items() if label not in ("done", "next_turn")}
        gates = {label: target for label, target in tools.items() if graph.is_gate(target)}
        exits = {"done": turn.edges["done"], **gates, **turn.fallbacks}
        at_cap = {label: target for label, target in turn.fallbacks.items() if label == "visits"}
        nodes[turn.name] = turn.model_copy(update={"edges": exits, "fallbacks": at_cap})
        nodes[report.name] = report.model_copy(update={"edges": exits, "fallbacks": {}, "max_visits": None})
        for name in gates.values():  # an expiry, or an approval by policy, only goes on inside the agent
            nodes[name] = nodes[name].model_copy(update={"edges": {}})
        for name in (f"{agent}.{label}" for label in tools):
            nodes[name] = nodes[name].model_copy(update={"fallbacks": {}})  # they lead where the report's edges do
    return graph if nodes == graph.declared else Graph(**{**dict(graph), "nodes": nodes})


def unguarded(graph: Graph) -> list[str]:
    nodes = (node for node in graph.nodes.values() if node.name not in graph.undo_nodes.values())
    return [node.name for node in nodes if node.kind == NodeKind.NON_IDEMPOTENT and not node.approval]


def report(graph: Graph) -> Iterator[str]:
    yield f"{graph.name}, version {graph.version} (fingerprint {graph.fingerprint[:12]})"
    if any(node.split and node.split.over for node in graph.nodes.values()):
        yield f"  The worst cases give each map the {config().max_map_items:,} items that it may have."
    analysis, folded = PathAnalysis(graph), with_agents_folded(graph)
    if folded is not graph:
        yield "  An agent's turns count as one part of a path, whichever tools it calls without approval."
    for_paths = analysis if folded is graph else PathAnalysis(folded)
    for origin in analysis.origins():
        yield ""
        yield from _describe_segment(for_paths, analysis, origin)
    for name in unguarded(graph):
        yield ""
        yield f"  Warning: {name} is not safe to repeat, and no gate guards it."


def _describe_segment(for_paths: PathAnalysis, for_work: PathAnalysis, origin: Origin) -> Iterator[str]:
    title = "From the start" if origin.node == START else f"After {_hop(origin.node, origin.label)}"
    limit = f"A thread is stopped at {_count(config().max_steps, 'step')}."
    if (segment := _segment(for_paths, origin)) is None:
        yield f"  {title}: too many paths to count. {limit}"
        return
    yield f"  {title}: {_count(segment.count, 'path')}{'' if segment.paths else ', too many to list'}"
    for path in segment.paths:
        yield f"    {' > '.join(_hop(node, label) for node, label in path)}"
    if (unfolded := segment if for_work is for_paths else _segment(for_work, origin)) is None:
        yield f"    Its worst case is too large to compute. {limit}"
        return
    visits, steps, calls = unfolded.worst
    if visits:
        retried = f"{_count(steps, 'step')} and {_count(calls, 'call')}"
        worst = f"At worst {_count(visits, 'visit')}; with every retry, {retried}."
        yield f"    {worst} {limit}" if steps > config().max_steps else f"    {worst}"


def _segment(analysis: PathAnalysis, origin: Origin) -> Segment | None:
    try:
        return analysis.segment(origin.first)
    except TooLarge:
        return None


def _hop(node: str, label: str) -> str:
    return node if label in ("", NEXT) else f"{node} [{label}]"


def _count(number: int, noun: str) -> str:
    figure = f"{number:,}" if number < 10**15 else f"about {Decimal(number):.1e}"
    return f"{figure} {noun}{'s' * (number != 1)}"


def mermaid(graph: Graph) -> str:
    edges = [(node, label, target) for node in graph.declared.values() for label, target in node.ways_out()]
    shapes = {name: SHAPES[node.kind] for name, node in graph.declared.items()}
    shapes |= {target: SHAPES[NodeKind.START] for _, _, target in edges if target in ENDINGS}
    # Numbered, since a name such as `end` or `graph` is a keyword there.
    ids = {name: f"n{number}" for number, name in enumerate(shapes)}
    lines = [f"{ids[name]}{shape.format(_quoted(name))}" for name, shape in shapes.items()]
    for node, label, target in edges:
        arrow = "-.->" if node.fallbacks.get(label) == target else "-->"
        lines.append(f"{ids[node.name]} {arrow}{'' if label == NEXT else f'|{_quoted(label)}|'} {ids[target]}")
    for name, node in graph.nodes.items():
        if node.gate and node.gate.writes_subject and node.gate.recheck:
            lines.append(f'{ids[name]} -.->|"edited"| {ids[node.gate.recheck]}')
    lines += [f'{ids[effect]} -.->|"undo"| {ids[name]}' for effect, name in graph.undo_nodes.items()]
    return "\n    ".join(["flowchart TD", *lines])


def _quoted(text: str) -> str:
    return '"' + "".join(char if char.isalnum() or char in "_-. " else f"#{ord(char)};" for char in text) + '"'
