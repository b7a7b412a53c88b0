"""A node's box: its name, its class by word and icon, and its mark."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element

from workflow.definition.graph import END, FAIL, START, NodeKind, NodeSpec
from workflow.drawing.layout import Box, Point, Size
from workflow.drawing.marks import NodeMark
from workflow.drawing.svg import add, group, pair, text_width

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
    NodeKind.WAIT: ("wait", "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2M8 4.75V8l2.25 1.5"),
}
_RANKS = {START: "first", END: "last", FAIL: "last"}
_NAME_SIZE, _NOTE_SIZE = 12.5, 11
_INDENT, _PADDING = 34, 12


@dataclass(frozen=True)
class NodeFigure:
    name: str
    spec: NodeSpec | None  # None for START, END and FAIL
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
        words = max(text_width(self.name, _NAME_SIZE), text_width(self.note, _NOTE_SIZE))
        return Box(Size(max(140, _INDENT + words + _PADDING), 44))

    def draw(self, parent: Element, centre: Point) -> None:
        mark = self.mark or NodeMark()
        size = self.box.size
        tone = "muted" if mark.tone == "plain" else mark.tone
        colour = tone or ("accent" if self.mark else "muted")
        node = group(
            parent,
            href=mark.href,
            hint=f"{self.name}: {mark.hint or self._description}",
            class_="node dimmed" if self.dimmed else "node",
            data_node=self.name,
            transform=f"translate({pair(Point(centre.x - size.width / 2, centre.y - size.height / 2))})",
        )
        is_round = not self.spec or self.spec.kind in (NodeKind.GATE, NodeKind.WAIT)
        shape = {"width": size.width, "height": size.height, "rx": min(16, size.height / 2) if is_round else 6}
        add(node, "rect", None, fill="surface", **shape)
        outline = add(node, "rect", None, class_="outline", fill=colour, **shape)
        outline.set("fill-opacity", "0" if self.dimmed else "0.13" if tone else "0.05")
        outline.set("stroke", colour if self.mark else "line-strong")
        outline.set("stroke-width", "1.75" if tone else "1")

        ink = "muted" if self.dimmed else "text"
        if self.spec:
            icon = add(node, "path", d=_CLASSES[self.spec.kind][1], transform="translate(11 14)", fill="none")
            icon.attrib |= {"stroke": "line-strong" if self.dimmed else colour, "stroke-width": "1.4"}
            weight = 400 if self.dimmed else 560
            add(node, "text", self.name, x=_INDENT, y=19, font_size=_NAME_SIZE, font_weight=weight, fill=ink)
            add(node, "text", self.note, x=_INDENT, y=34, font_size=_NOTE_SIZE, fill="muted")
        else:
            add(node, "text", self.name.title(), x=32, y=17, font_size=_NOTE_SIZE, text_anchor="middle", fill=ink)
        if mark.count > 1:
            _count(node, f"\N{MULTIPLICATION SIGN}{mark.count:,}", size.width, colour)

    @property
    def _description(self) -> str:
        if self.dimmed:
            return "not reached"
        return _CLASSES[self.spec.kind][0] if self.spec else "of the flow"


def _count(node: Element, text: str, right: float, colour: str) -> None:
    width = text_width(text, 10.5) + 10
    add(node, "rect", x=right - width + 6, y=-8, width=width, height=16, rx=8, fill=colour)
    x = right - width / 2 + 6
    add(node, "text", text, x=x, y=3.75, font_size=10.5, font_weight=600, text_anchor="middle", fill="surface")
