"""An edge's line, arrowhead and label."""

import math
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from workflow.definition.graph import NEXT
from workflow.drawing.layout import Point, Size
from workflow.drawing.marks import Edge, EdgeMark
from workflow.drawing.svg import add, group, pair, text_width

_FONT_SIZE = 11
_BEND = 8


def percent(share: float) -> str:
    """Rounded, but never to all or to none."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


@dataclass(frozen=True)
class EdgeFigure:
    edge: Edge
    mark: EdgeMark | None
    dimmed: bool
    dashed: bool  # a fallback, or another way that the flow does not usually take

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
        return Size(text_width(self.text, _FONT_SIZE) + 8, 16) if self.text else None

    def draw(self, lines: Element, labels: Element, route: list[Point], label_at: Point) -> None:
        mark = self.mark or EdgeMark()
        colour = "line-strong" if self.dimmed else "accent" if self.mark else "muted"
        width = 1.1 if not self.mark else 1.6 if mark.share is None else 1.1 + 2.4 * mark.share
        hint = f"{self.edge.source} → {self.edge.target}"
        if more := "not taken" if self.dimmed else mark.hint:
            hint += f": {more}"

        edge = group(lines, href="", hint=hint, class_="edge dimmed" if self.dimmed else "edge")
        edge.set("data-edge", " ".join(self.edge))
        tip, length = route[-1], 5 + width
        base = _towards(tip, route[-2], length)
        line = add(edge, "path", d=_rounded([*route[:-1], base]), fill="none", stroke=colour, stroke_width=width)
        if self.dashed:
            line.set("stroke-dasharray", "3 5")
        across = Point((tip.y - base.y) * 0.58, (base.x - tip.x) * 0.58)
        wings = " ".join(pair(Point(base.x + side * across.x, base.y + side * across.y)) for side in (1, -1))
        add(edge, "path", d=f"M{pair(tip)} {wings}z", fill=colour)

        if size := self.label_size:
            label = group(labels, href=mark.href, hint=hint, class_="label", transform=f"translate({pair(label_at)})")
            add(label, "rect", x=-size.width / 2, y=-8, width=size.width, height=16, rx=4, fill="surface")
            ink, weight = ("accent", 560) if self.mark else ("muted", 400)
            add(label, "text", self.text, y=3.75, font_size=_FONT_SIZE, font_weight=weight, fill=ink)


def _rounded(route: list[Point]) -> str:
    path = f"M{pair(route[0])}"
    for before, corner, after in zip(route, route[1:], route[2:], strict=False):
        radius = min(_BEND, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
        path += f"L{pair(_towards(corner, before, radius))}Q{pair(corner)} {pair(_towards(corner, after, radius))}"
    return f"{path}L{pair(route[-1])}"


def _towards(start: Point, goal: Point, distance: float) -> Point:
    part = distance / (math.dist(start, goal) or 1)
    return Point(start.x + (goal.x - start.x) * part, start.y + (goal.y - start.y) * part)
