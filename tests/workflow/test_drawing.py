import re
from itertools import combinations
from xml.etree import ElementTree

import pytest

from vidima.examples.support import flow as support
from workflow.definition.graph import Graph
from workflow.drawing import Edge, EdgeMark, Marks, NodeMark, draw, percent

TANGLE = Graph(
    name="tangle",
    version=1,
    fields={},
    nodes={
        name: {"name": name, "kind": kind, **rest}
        for name, kind, rest in [
            ("START", "start", {"edges": {"next": "plan"}}),
            ("plan", "recorded", {"split": {"to": ["search", "ask"], "join": "gather"}}),
            ("search", "pure", {"split": {"to": ["read"], "join": "rank", "over": "pages"}}),
            ("read", "recorded", {"edges": {"next": "rank"}, "fallbacks": {"error": "rank"}}),
            ("rank", "pure", {"edges": {"next": "gather"}}),
            ("ask", "wait", {"edges": {"next": "gather"}}),
            ("gather", "pure", {"edges": {"again": "gather", "replan": "plan", "done": "END", "no": "FAIL"}}),
        ]
    },
)


def parts(svg, attribute):
    return {part.get(attribute): part for part in ElementTree.fromstring(svg).iterfind(f".//*[@{attribute}]")}


def words(element):
    return [text.text for text in element.iterfind(".//{*}text")]


def boxes(svg):
    for element in ElementTree.fromstring(svg).iterfind(".//*[@transform][@class]"):
        x, y = map(float, re.findall(r"-?[\d.]+", element.get("transform")))
        rect = {name: float(element.find("{*}rect").get(name, 0)) for name in ("x", "y", "width", "height")}
        yield x + rect["x"], y + rect["y"], x + rect["x"] + rect["width"], y + rect["y"] + rect["height"]


@pytest.mark.parametrize("graph", [support.graph, TANGLE], ids=lambda graph: graph.name)
def test_every_node_and_edge_is_drawn_and_no_two_boxes_overlap(graph):
    svg = draw(graph)

    ways = {f"{node.name} {label} {to}" for node in graph.nodes.values() for label, to in node.ways_out()}
    assert set(parts(svg, "data-edge")) == ways
    assert set(parts(svg, "data-node")) >= {*graph.nodes, "END"}
    assert "dimmed" not in svg
    for a, b in combinations(boxes(svg), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_the_picture_does_not_depend_on_the_order_in_which_a_database_keeps_keys():
    turned = TANGLE.model_copy(update={"nodes": dict(reversed(TANGLE.nodes.items()))})
    assert draw(turned) == draw(TANGLE)


def test_marks_count_and_link_what_was_taken_and_dim_the_rest():
    marks = Marks(
        {"draft_answer": NodeMark(count=3, note="$0.02", href="/steps?a=1&b=2")},
        {
            Edge("policy_check", "redraft", "draft_answer"): EdgeMark(count=2),
            Edge("policy_check", "review", "human_review"): EdgeMark(share=0.254),
            Edge("human_review", "edited", "policy_check"): EdgeMark(),
        },
    )
    svg = draw(support.graph, marks)

    nodes, edges = parts(svg, "data-node"), parts(svg, "data-edge")
    assert words(nodes["draft_answer"]) == ["draft_answer", "$0.02", "\N{MULTIPLICATION SIGN}3"]
    assert nodes["draft_answer"].get("href") == "/steps?a=1&b=2"
    assert [name for name, node in nodes.items() if "dimmed" not in node.get("class")] == ["draft_answer"]
    assert {name for name, edge in edges.items() if "dimmed" not in edge.get("class")} == set(
        map(" ".join, marks.edges)
    )
    assert {"redraft \N{MULTIPLICATION SIGN}2", "review 25%", "edited"} <= set(words(ElementTree.fromstring(svg)))


def test_text_stays_text():
    svg = draw(TANGLE, Marks({"plan": NodeMark(note='<b>"&\0')}))
    assert words(parts(svg, "data-node")["plan"]) == ["plan", '<b>"&\N{REPLACEMENT CHARACTER}']


def test_a_page_gets_no_inline_style_and_a_file_needs_no_stylesheet():
    assert "style" not in draw(TANGLE)
    assert "var(" not in draw(TANGLE, standalone=True)


@pytest.mark.parametrize(("share", "text"), [(0, "0%"), (0.001, "<1%"), (0.5, "50%"), (0.999, ">99%"), (1, "100%")])
def test_a_share_is_never_rounded_to_all_or_none(share, text):
    assert percent(share) == text
