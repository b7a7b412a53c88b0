"""A flow's graph as a Mermaid flowchart."""

from workflow.definition.graph import END, FAIL, NEXT, Graph, NodeKind

SHAPES = {
    NodeKind.START: "([{}])",
    NodeKind.PURE: "[{}]",
    NodeKind.RECORDED: "({})",
    NodeKind.IDEMPOTENT: "[/{}/]",
    NodeKind.NON_IDEMPOTENT: "[[{}]]",
    NodeKind.GATE: "{{{{{}}}}}",
    NodeKind.WAIT: "(({}))",
}


def mermaid(graph: Graph) -> str:
    edges = [(node, label, target) for node in graph.declared.values() for label, target in node.ways_out()]
    shapes = {name: SHAPES[node.kind] for name, node in graph.declared.items()}
    shapes |= {target: SHAPES[NodeKind.START] for _, _, target in edges if target in (END, FAIL)}
    # Numbered, since a name such as `end` or `graph` is a keyword there.
    ids = {name: f"n{number}" for number, name in enumerate(shapes)}
    lines = [f"{ids[name]}{shape.format(_quoted(name))}" for name, shape in shapes.items()]
    for node, label, target in edges:
        arrow = "-.->" if node.fallbacks.get(label) == target else "-->"
        lines.append(f"{ids[node.name]} {arrow}{'' if label == NEXT else f'|{_quoted(label)}|'} {ids[target]}")
    for name, node in graph.nodes.items():
        if node.gate and node.gate.editable and node.gate.recheck:
            lines.append(f'{ids[name]} -.->|"edited"| {ids[node.gate.recheck]}')
    return "\n    ".join(["flowchart TD", *lines])


def _quoted(text: str) -> str:
    return '"' + "".join(char if char.isalnum() or char in "_-. " else f"#{ord(char)};" for char in text) + '"'
