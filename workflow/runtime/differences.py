"""Describes the differences between a stored definition and a flow's current code."""

from collections.abc import Iterator
from typing import Any

from workflow.definition.graph import Graph
from workflow.definition.nodes import Gate
from workflow.runtime.flow import Flow

Layouts = dict[str, dict[str, str]]


def layouts_of(flow: Flow[Any]) -> Layouts:
    """How the stored values of each field, and the approved arguments of each tool, are read."""
    parts = (node for node in flow.nodes.values() if isinstance(node, Gate) and node.edited_part.path)
    return {name: field.codec.layout for name, field in flow.fields.items()} | {
        f"{gate.name}: {'.'.join(gate.edited_part.path)}": gate.edited_part.codec.layout for gate in parts
    }


def differences(graph: Graph, layouts: Layouts | None, flow: Flow[Any]) -> Iterator[str]:
    if graph.fingerprint != flow.graph.fingerprint:
        yield from _in_graphs(graph, flow.graph)
    elif layouts is not None:
        yield from _in_layouts(layouts, layouts_of(flow))


def _in_layouts(old: Layouts, new: Layouts) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, {}), new.get(name, {})
        for path in sorted(before.keys() | after.keys()):
            if (was := before.get(path, "unset")) != (now := after.get(path, "unset")):
                yield f"`{name}{path}` was {was} and is now {now}"


def _in_graphs(old: Graph, new: Graph) -> Iterator[str]:
    for noun in ("field", "node"):
        before, after = old.structure[f"{noun}s"], new.structure[f"{noun}s"]
        yield from (f"the {noun} {name} was removed" for name in before if name not in after)
        yield from (f"the {noun} {name} was added" for name in after if name not in before)
        for name in sorted(before.keys() & after.keys()):
            for part in sorted(before[name].keys() | after[name].keys()):
                was = before[name].get(part, "unset")
                now = after[name].get(part, "unset")
                if was != now:
                    yield f"`{part}` of the {noun} {name} was {was} and is now {now}"
