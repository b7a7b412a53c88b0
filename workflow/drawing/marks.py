"""What a picture can say on top of the graph. Whatever has no mark is dimmed, as not taken."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Edge(NamedTuple):
    source: str
    label: str
    target: str


@dataclass(frozen=True)
class NodeMark:
    count: int = 0  # visits; shown from two up
    note: str = ""  # such as a cost
    tone: str = ""  # good, warn, bad, info, alarm or plain: sets the node apart, as where a thread stands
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
    nodes: Mapping[str, NodeMark] = field(default_factory=dict)
    edges: Mapping[Edge, EdgeMark] = field(default_factory=dict)
