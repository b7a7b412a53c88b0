"""Draws a flow's graph as SVG, optionally marked with the nodes and edges that threads took.

All styling is in attributes, since the content security policy forbids inline styles.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import graphlay

from workflow.definition.graph import ENDINGS, NEXT, START, UNDO, Graph, NodeKind, NodeSpec

_LAYOUT_OPTIONS = {
    "spacing": {"layer_gap": 12, "node_gap": 16, "dummy_gap": 16, "stub": 11, "port_gap": 20},
    "routing": {"port_sides": "facing_only"},
}

_MARGIN = 14
_BROAD = 800  # a page scrolls a picture that is wider than this, rather than shrink it
_LABEL_SIZE = 11
_BEND = 8
_NAME_SIZE, _NOTE_SIZE = 12.5, 11
_INDENT, _PADDING = 34, 12
_RANKS = {START: "first"} | dict.fromkeys(ENDINGS, "last")
_BOLT = "M9 1.75 3.25 9H7.5L7 14.25 12.75 7H8.5z"
_CLASSES = {
    NodeKind.PURE: ("pure", "M5.5 4.5 2 8l3.5 3.5M10.5 4.5 14 8l-3.5 3.5"),
    NodeKind.RECORDED: ("recorded", "M8 2c.5 3.5 2.5 5.5 6 6-3.5.5-5.5 2.5-6 6-.5-3.5-2.5-5.5-6-6 3.5-.5 5.5-2.5 6-6z"),
    NodeKind.IDEMPOTENT: ("idempotent", _BOLT),
    NodeKind.NON_IDEMPOTENT: ("non-idempotent", _BOLT),
    NodeKind.GATE: (
        "gate",
        "M8 2.5a2.75 2.75 0 1 0 0 5.5 2.75 2.75 0 0 0 0-5.5M2.75 13.75c.6-2.3 2.6-3.5 5.25-3.5s4.65 1.2 5.25 3.5",
    ),
    NodeKind.CALL: ("calls a flow", "M3.5 2.5v5a2 2 0 0 0 2 2h7M9.5 6.25l3.25 3.25-3.25 3.25"),
    NodeKind.WAIT: ("wait", "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2M8 4.75V8l2.25 1.5"),
}

# For a picture on its own: light, then dark. In a page, the stylesheet's tokens of the same names apply.
_COLOURS = {
    "surface": ("#ffffff", "#17181c"),
    "line-strong": ("#c9cad3", "#41444f"),
    "text": ("#1a1b22", "#e9eaee"),
    "muted": ("#5e616e", "#9b9faa"),
    "accent": ("#4f46c8", "#a7a3fb"),
    "good": ("#17703f", "#62cf93"),
    "warn": ("#875400", "#ecb856"),
    "bad": ("#b4232c", "#ff8e8e"),
    "info": ("#1e5bbf", "#84b4ff"),
    "alarm": ("#a3277f", "#f396d6"),
}
_PAINTS = ("fill", "stroke")


class Edge(NamedTuple):
    source: str
    label: str
    target: str


@dataclass(frozen=True)
class NodeMark:
    count: int = 0  # visits; shown from two up
    note: str = ""  # such as a cost
    tone: str = ""  # good, warn, bad, info, alarm or plain: highlights the node, such as the current one
    href: str = ""
    hint: str = ""


@dataclass(frozen=True)
class EdgeMark:
    count: int = 0  # times taken; shown from two up
    share: float | None = None  # from 0 to 1; shown as a percentage and by the line's width
    href: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Marks:
    """What to highlight. Nodes and edges with no mark are dimmed."""

    nodes: Mapping[str, NodeMark] = field(default_factory=dict)
    edges: Mapping[Edge, EdgeMark] = field(default_factory=dict)


def draw(graph: Graph, marks: Marks | None = None, *, standalone: bool = False) -> str:
    """The graph as an `<svg>` element, with all its text escaped.

    By default it is for one of Vidima's pages, and takes its colours from there. `standalone` gives it colours and a
    background of its own, for a file.
    """
    edges = _edges(graph, marks)
    nodes = _nodes(graph, edges, marks)
    layout = _lay_out(tuple(node.box for node in nodes), tuple(_lines(nodes, edges)))

    root = _canvas(f"The flow {graph.name}, version {graph.version}", layout, standalone=standalone)
    faint, strong, labels = _add(root, "g"), _add(root, "g"), _add(root, "g", text_anchor="middle")
    for figure, route, label_at in zip(edges, layout.routes, layout.labels, strict=True):
        figure.draw(faint if figure.dimmed else strong, labels, route, label_at)
    for node, centre in zip(nodes, layout.centres, strict=True):
        node.draw(root, centre)
    _apply_colours(root, standalone=standalone)
    return tostring(root, encoding="unicode")


def _edges(graph: Graph, marks: Marks | None) -> list[_EdgeFigure]:
    """In the order of a walk from START, so that the picture does not depend on how the graph was stored."""
    names, edges = [START], []
    for name in names:
        for label, target in sorted(graph.nodes[name].ways_out()):
            edges.append(Edge(name, label, target))
            if target in graph.nodes and target not in names:
                names.append(target)
    edges += [Edge(effect, UNDO, name) for effect, name in sorted(graph.undo_nodes.items())]
    names += graph.undo_nodes.values()
    # An implied gate is drawn only for a thread that came to it.
    implied = graph.nodes.keys() - graph.declared.keys()
    for name in sorted(implied.intersection(marks.nodes if marks else ())):
        names.append(name)
        edges += [Edge(name, label, target) for label, target in graph.nodes[name].ways_out()]
    # An edit moves a thread along no declared edge. A fork's join is drawn as the edges of its branches.
    taken = marks.edges if marks else {}
    known = {*names, *ENDINGS}
    edges += sorted(e for e in taken if e not in edges and e.label != "join" and {e.source, e.target} <= known)
    return [
        _EdgeFigure(edge, taken.get(edge), dimmed=bool(marks) and edge not in taken, dashed=not _is_usual(graph, edge))
        for edge in edges
    ]


def _is_usual(graph: Graph, edge: Edge) -> bool:
    node = graph.nodes[edge.source]
    return edge.label in node.edges or bool(node.split and edge.target in node.split.to)


def _nodes(graph: Graph, edges: list[_EdgeFigure], marks: Marks | None) -> list[_NodeFigure]:
    names = dict.fromkeys([START, *(figure.edge.target for figure in edges)])
    reached = marks.nodes if marks else {}
    return [
        _NodeFigure(
            name,
            None if name == START else graph.nodes.get(name),
            reached.get(name),
            dimmed=bool(marks) and name not in reached,
        )
        for name in names
    ]


def _lines(nodes: list[_NodeFigure], edges: list[_EdgeFigure]) -> Iterator[Line]:
    """Ordinary edges are placed first, nearest to START first. An edge that would then close a loop runs upwards."""
    import networkx as nx  # slow to import

    index = {node.name: position for position, node in enumerate(nodes)}
    downward: nx.DiGraph[str] = nx.DiGraph()
    downward.add_nodes_from(index)
    backward = set()
    for figure in sorted(edges, key=lambda figure: figure.dashed):
        source, _, target = figure.edge
        if nx.has_path(downward, target, source):
            backward.add(figure.edge)
        else:
            downward.add_edge(source, target)
    for figure in edges:
        source, _, target = figure.edge
        is_loop = figure.edge in backward
        yield Line(index[source], index[target], figure.label_size, is_loop, 1 if is_loop or figure.dashed else 8)


def _canvas(title: str, layout: Layout, *, standalone: bool) -> Element:
    x, y = layout.corner.x - _MARGIN, layout.corner.y - _MARGIN
    width, height = layout.size.width + 2 * _MARGIN, layout.size.height + 2 * _MARGIN
    root = Element(
        "svg",
        {
            "xmlns": "http://www.w3.org/2000/svg",
            "class": "flow broad" if width > _BROAD else "flow",
            "role": "group",
            "aria-label": title,
            "viewBox": " ".join(map(_number, (x, y, width, height))),
            "width": _number(width),
            "height": _number(height),
            "font-family": "Inter, system-ui, Helvetica, Arial, sans-serif",
            "stroke-linecap": "round",
            "stroke-linejoin": "round",
        },
    )
    if standalone:
        _add(root, "title", title)
        _add(root, "rect", x=x, y=y, width=width, height=height, fill="surface")
    return root


def percent(share: float) -> str:
    """Rounded, but never to 0% or 100%."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


@dataclass(frozen=True)
class _EdgeFigure:
    edge: Edge
    mark: EdgeMark | None
    dimmed: bool
    dashed: bool  # a fallback, or another edge that the flow does not usually take

    @property
    def text(self) -> str:
        words = [] if self.edge.label == NEXT else [self.edge.label]
        if self.mark and self.mark.share is not None:
            words.append(percent(self.mark.share))
        if self.mark and self.mark.count > 1:
            words.append(f"\N{MULTIPLICATION SIGN}{self.mark.count:,}")
        return " ".join(words)

    @property
    def label_size(self) -> Size | None:
        return Size(_text_width(self.text, _LABEL_SIZE) + 8, 16) if self.text else None

    def draw(self, lines: Element, labels: Element, route: list[Point], label_at: Point) -> None:
        mark = self.mark or EdgeMark()
        colour = "line-strong" if self.dimmed else "accent" if self.mark else "muted"
        width = 1.1 if not self.mark else 1.6 if mark.share is None else 1.1 + 2.4 * mark.share
        hint = f"{self.edge.source} → {self.edge.target}"
        if more := "not taken" if self.dimmed else mark.hint:
            hint += f": {more}"

        edge = _group(lines, href="", hint=hint, class_="edge dimmed" if self.dimmed else "edge")
        edge.set("data-edge", " ".join(self.edge))
        tip, length = route[-1], 5 + width
        base = _towards(tip, route[-2], length)
        line = _add(edge, "path", d=_rounded([*route[:-1], base]), fill="none", stroke=colour, stroke_width=width)
        if self.dashed:
            line.set("stroke-dasharray", "3 5")
        across = Point((tip.y - base.y) * 0.58, (base.x - tip.x) * 0.58)
        wings = " ".join(_pair(Point(base.x + side * across.x, base.y + side * across.y)) for side in (1, -1))
        _add(edge, "path", d=f"M{_pair(tip)} {wings}z", fill=colour)

        if size := self.label_size:
            label = _group(labels, href=mark.href, hint=hint, class_="label", transform=f"translate({_pair(label_at)})")
            _add(label, "rect", x=-size.width / 2, y=-8, width=size.width, height=16, rx=4, fill="surface")
            ink, weight = ("accent", 560) if self.mark else ("muted", 400)
            _add(label, "text", self.text, y=3.75, font_size=_LABEL_SIZE, font_weight=weight, fill=ink)


def _rounded(route: list[Point]) -> str:
    path = f"M{_pair(route[0])}"
    for before, corner, after in zip(route, route[1:], route[2:], strict=False):
        radius = min(_BEND, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
        path += f"L{_pair(_towards(corner, before, radius))}Q{_pair(corner)} {_pair(_towards(corner, after, radius))}"
    return f"{path}L{_pair(route[-1])}"


def _towards(start: Point, goal: Point, distance: float) -> Point:
    part = distance / (math.dist(start, goal) or 1)
    return Point(start.x + (goal.x - start.x) * part, start.y + (goal.y - start.y) * part)


@dataclass(frozen=True)
class _NodeFigure:
    name: str
    spec: NodeSpec | None  # None for START and the ENDINGS
    mark: NodeMark | None
    dimmed: bool

    @property
    def note(self) -> str:
        assert self.spec
        if self.mark and self.mark.note:
            return self.mark.note
        cap = f" · up to {self.spec.max_visits}" if self.spec.max_visits else ""
        return _CLASSES[self.spec.kind][0] + cap

    @property
    def box(self) -> Box:
        if not self.spec:
            return Box(Size(64, 26), _RANKS[self.name])
        words = max(_text_width(self.name, _NAME_SIZE), _text_width(self.note, _NOTE_SIZE))
        return Box(Size(max(140, _INDENT + words + _PADDING), 44))

    def draw(self, parent: Element, centre: Point) -> None:
        mark = self.mark or NodeMark()
        size = self.box.size
        tone = "muted" if mark.tone == "plain" else mark.tone
        colour = tone or ("accent" if self.mark else "muted")
        node = _group(
            parent,
            href=mark.href,
            hint=f"{self.name}: {mark.hint or self._description}",
            class_="node dimmed" if self.dimmed else "node",
            data_node=self.name,
            transform=f"translate({_pair(Point(centre.x - size.width / 2, centre.y - size.height / 2))})",
        )
        is_round = not self.spec or self.spec.kind in (NodeKind.GATE, NodeKind.WAIT)
        shape = {"width": size.width, "height": size.height, "rx": min(16, size.height / 2) if is_round else 6}
        _add(node, "rect", None, fill="surface", **shape)
        outline = _add(node, "rect", None, class_="outline", fill=colour, **shape)
        outline.set("fill-opacity", "0" if self.dimmed else "0.13" if tone else "0.05")
        outline.set("stroke", colour if self.mark else "line-strong")
        outline.set("stroke-width", "1.75" if tone else "1")

        ink = "muted" if self.dimmed else "text"
        if self.spec:
            icon = _add(node, "path", d=_CLASSES[self.spec.kind][1], transform="translate(11 14)", fill="none")
            icon.attrib |= {"stroke": "line-strong" if self.dimmed else colour, "stroke-width": "1.4"}
            weight = 400 if self.dimmed else 560
            _add(node, "text", self.name, x=_INDENT, y=19, font_size=_NAME_SIZE, font_weight=weight, fill=ink)
            _add(node, "text", self.note, x=_INDENT, y=34, font_size=_NOTE_SIZE, fill="muted")
        else:
            _add(node, "text", self.name.title(), x=32, y=17, font_size=_NOTE_SIZE, text_anchor="middle", fill=ink)
        if mark.count > 1:
            _draw_count(node, f"\N{MULTIPLICATION SIGN}{mark.count:,}", size.width, colour)

    @property
    def _description(self) -> str:
        if self.dimmed:
            return "not reached"
        return _CLASSES[self.spec.kind][0] if self.spec else "of the flow"


def _draw_count(node: Element, text: str, right: float, colour: str) -> None:
    width = _text_width(text, 10.5) + 10
    _add(node, "rect", x=right - width + 6, y=-8, width=width, height=16, rx=8, fill=colour)
    x = right - width / 2 + 6
    _add(node, "text", text, x=x, y=3.75, font_size=10.5, font_weight=600, text_anchor="middle", fill="surface")


# Layout, by graphlay.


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
def _lay_out(boxes: tuple[Box, ...], lines: tuple[Line, ...]) -> Layout:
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
    placed = graphlay.layout(graph, preset="process_map", options=_LAYOUT_OPTIONS)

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


# SVG elements.


def _add(parent: Element, tag: str, text: str | None = None, **attributes: str | float) -> Element:
    """`fill` and `stroke` take a colour's name; `_apply_colours` replaces the names at the end."""
    spelled = {
        name.rstrip("_").replace("_", "-"): value if isinstance(value, str) else _number(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, spelled)
    element.text = text and "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
    return element


def _group(parent: Element, *, href: str, hint: str, **attributes: str) -> Element:
    element = _add(parent, "a", None, href=href, **attributes) if href else _add(parent, "g", None, **attributes)
    _add(element, "title", hint)
    return element


def _number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")


def _pair(point: Point) -> str:
    return f"{_number(point.x)} {_number(point.y)}"


def _text_width(text: str, font_size: float) -> int:
    """A generous estimate, since the viewer's font is unknown."""
    return round(font_size * sum(map(_ems, text)))


def _ems(char: str) -> float:
    if char in "mwMW%" or unicodedata.east_asian_width(char) in "WF":
        return 1.0
    return 0.36 if char in "fijlrt .,:" else 0.74 if char.isupper() else 0.63


def _apply_colours(root: Element, *, standalone: bool) -> None:
    for element in root.iter():
        for paint in _PAINTS:
            if (name := element.get(paint)) in _COLOURS:
                element.set(paint, _COLOURS[name][0] if standalone else f"var(--{name})")
    if standalone:
        rules = (f'.flow [{p}="{light}"]{{{p}:{dark}}}' for light, dark in _COLOURS.values() for p in _PAINTS)
        _add(root, "style", f"@media screen and (prefers-color-scheme:dark){{{''.join(rules)}}}")
