"""The whole picture."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, tostring

from workflow.definition.graph import END, FAIL, START, Graph
from workflow.drawing.edges import EdgeFigure
from workflow.drawing.layout import Layout, Line, lay_out
from workflow.drawing.marks import Edge, Marks
from workflow.drawing.nodes import NodeFigure
from workflow.drawing.svg import add, apply_colours, number

_MARGIN = 14
_BROAD = 800  # a page scrolls a picture that is wider than this, rather than shrink it


def draw(graph: Graph, marks: Marks | None = None, *, standalone: bool = False) -> str:
    """The graph as an `<svg>` element, with all its text escaped.

    By default it is for one of Vidima's pages, and takes its colours from there. `standalone` gives it colours and a
    background of its own, for a file.
    """
    edges = _edges(graph, marks)
    nodes = _nodes(graph, edges, marks)
    layout = lay_out(tuple(node.box for node in nodes), tuple(_lines(nodes, edges)))

    root = _canvas(f"The flow {graph.name}, version {graph.version}", layout, standalone=standalone)
    faint, strong, labels = add(root, "g"), add(root, "g"), add(root, "g", text_anchor="middle")
    for figure, route, label_at in zip(edges, layout.routes, layout.labels, strict=True):
        figure.draw(faint if figure.dimmed else strong, labels, route, label_at)
    for node, centre in zip(nodes, layout.centres, strict=True):
        node.draw(root, centre)
    apply_colours(root, standalone=standalone)
    return tostring(root, encoding="unicode")


def _edges(graph: Graph, marks: Marks | None) -> list[EdgeFigure]:
    """In the order of a walk from START, so that the picture does not depend on how the graph was stored."""
    names, edges = [START], []
    for name in names:
        for label, target in sorted(graph.nodes[name].ways_out()):
            edges.append(Edge(name, label, target))
            if target in graph.nodes and target not in names:
                names.append(target)
    # An implied gate is drawn only for a thread that came to it.
    implied = graph.nodes.keys() - graph.declared.keys()
    for name in sorted(implied.intersection(marks.nodes if marks else ())):
        names.append(name)
        edges += [Edge(name, label, target) for label, target in graph.nodes[name].ways_out()]
    # An edit moves a thread along no declared edge. A fork's join is drawn as the edges of its branches.
    taken = marks.edges if marks else {}
    known = {*names, END, FAIL}
    edges += sorted(e for e in taken if e not in edges and e.label != "join" and {e.source, e.target} <= known)
    return [
        EdgeFigure(edge, taken.get(edge), dimmed=bool(marks) and edge not in taken, dashed=not _is_usual(graph, edge))
        for edge in edges
    ]


def _is_usual(graph: Graph, edge: Edge) -> bool:
    node = graph.nodes[edge.source]
    return edge.label in node.edges or bool(node.split and edge.target in node.split.to)


def _nodes(graph: Graph, edges: list[EdgeFigure], marks: Marks | None) -> list[NodeFigure]:
    names = dict.fromkeys([START, *(figure.edge.target for figure in edges)])
    reached = marks.nodes if marks else {}
    return [
        NodeFigure(
            name,
            None if name == START else graph.nodes.get(name),
            reached.get(name),
            dimmed=bool(marks) and name not in reached,
        )
        for name in names
    ]


def _lines(nodes: list[NodeFigure], edges: list[EdgeFigure]) -> Iterator[Line]:
    """The usual ways are placed first, nearest to START first. An edge that would then close a loop runs upwards."""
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
            "viewBox": " ".join(map(number, (x, y, width, height))),
            "width": number(width),
            "height": number(height),
            "font-family": "Inter, system-ui, Helvetica, Arial, sans-serif",
            "stroke-linecap": "round",
            "stroke-linejoin": "round",
        },
    )
    if standalone:
        add(root, "title", title)
        add(root, "rect", x=x, y=y, width=width, height=height, fill="surface")
    return root
