"""Where boxes and lines go. The rest of the project knows nothing of graphlay."""

from functools import lru_cache
from typing import Any, NamedTuple

import graphlay

_OPTIONS = {
    "spacing": {"layer_gap": 12, "node_gap": 16, "dummy_gap": 16, "stub": 11, "port_gap": 20},
    "routing": {"port_sides": "facing_only"},
}


class Point(NamedTuple):
    x: float
    y: float


class Size(NamedTuple):
    width: float
    height: float


class Box(NamedTuple):
    size: Size
    rank: str = "free"  # or "first", or "last"


class Line(NamedTuple):
    source: int  # by index of box
    target: int
    label: Size | None
    backward: bool = False  # it closes a loop, so it runs upwards
    weight: int = 1  # how much it matters that it is short and straight


class Layout(NamedTuple):
    centres: list[Point]
    routes: list[list[Point]]
    labels: list[Point]
    corner: Point
    size: Size


@lru_cache(maxsize=256)
def lay_out(boxes: tuple[Box, ...], lines: tuple[Line, ...]) -> Layout:
    # Each label is a box of its own, halfway along its line. graphlay's own labels can land beside another line.
    graph = graphlay.Graph()
    for box in boxes:
        graph.node(width=box.size.width, height=box.size.height, rank=box.rank)
    for line in lines:
        width, height = line.label or (8, 10)
        label = graph.node(width=width, height=height)
        upper, lower = (line.target, line.source) if line.backward else (line.source, line.target)
        graph.edge(upper, label, weight=line.weight)
        graph.edge(*((upper, label) if upper == lower else (label, lower)), weight=line.weight)
    placed = graphlay.layout(graph, preset="process_map", options=_OPTIONS)

    centres = [_point(node["center"]) for node in placed.nodes]
    halves = [[_point(point) for point in edge["points"]] for edge in placed.edges]
    routes = [_join(line, *halves[2 * index : 2 * index + 2]) for index, line in enumerate(lines)]
    corner, far = _point(placed.bounds["min"]), _point(placed.bounds["max"])
    size = Size(far.x - corner.x, far.y - corner.y)
    return Layout(centres[: len(boxes)], routes, centres[len(boxes) :], corner, size)


def _join(line: Line, upper: list[Point], lower: list[Point]) -> list[Point]:
    if line.source == line.target:
        return upper + lower[::-1]
    middle = (upper[-1].y + lower[0].y) / 2
    route = [*upper[:-1], Point(upper[-1].x, middle), Point(lower[0].x, middle), *lower[1:]]
    return route[::-1] if line.backward else route


def _point(point: dict[str, Any]) -> Point:
    return Point(point["x"], point["y"])
