"""The differences between a stored definition and a flow's current code, and which of them need a new version."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from workflow.definition.codec import Codec
from workflow.definition.graph import Graph, NodeKind, NodeSpec
from workflow.definition.nodes import Gate
from workflow.definition.state import Append
from workflow.definition.widening import Widenings, added_members, is_within
from workflow.runtime.flow import Flow

Layouts = dict[str, dict[str, str]]


class StoredFlow(NamedTuple):
    """What is known of a version without its code."""

    graph: Graph
    layouts: Layouts | None  # None for a version of format 1 whose code has not been loaded since
    defaults: Mapping[str, str]  # of the members that its stored values may lack

    @classmethod
    def of(cls, flow: Flow[Any]) -> "StoredFlow":
        return cls(flow.graph, layouts_of(flow), {})


class Difference(NamedTuple):
    text: str
    needs_version: bool = True


def layouts_of(flow: Flow[Any]) -> Layouts:
    """How the stored values of each field, and the approved arguments of each tool, are read."""
    return {name: codec.layout for name, codec in _codecs(flow).items()}


def differences(stored: StoredFlow, flow: Flow[Any]) -> Iterator[Difference]:
    old, new = stored.graph, flow.graph
    yield from (Difference(f"the field {name} was removed") for name in old.fields if name not in new.fields)
    for name, field in flow.fields.items():
        if name in old.fields:
            yield from in_field(stored, flow, name)
        elif field.has_default or isinstance(field, Append):
            yield Difference(f"the field {name} was added", needs_version=False)
        else:
            yield Difference(f"the field {name} was added, and has no default")
    yield from _in_nodes(old, new)
    for name in sorted(_codecs(flow).keys() - flow.fields.keys()):
        yield from in_layout(stored, flow, name)


def breaking(stored: StoredFlow, flow: Flow[Any]) -> list[str]:
    """Why `flow` cannot run the threads of `stored`. Empty if it can."""
    return [each.text for each in differences(stored, flow) if each.needs_version]


def in_field(stored: StoredFlow, flow: Flow[Any], name: str) -> Iterator[Difference]:
    was, now = stored.graph.fields[name], flow.graph.fields[name]
    if was.rule != now.rule:
        yield Difference(f"`rule` of the field {name} was {was.rule} and is now {now.rule}")
    in_members = list(in_layout(stored, flow, name))
    if was.type != now.type and not in_members:
        yield Difference(f"`type` of the field {name} was {was.type} and is now {now.type}")
    yield from in_members


def in_layout(stored: StoredFlow, flow: Flow[Any], name: str) -> Iterator[Difference]:
    if stored.layouts is None or name not in stored.layouts:
        return
    codec = _codecs(flow)[name]
    before, after = stored.layouts[name], codec.layout
    for member, was in _fixed_defaults(stored, name).items():
        if (now := _widenings(codec).defaults.get(member.removeprefix(name), "not fixed")) != was:
            yield Difference(f"the default of `{member}` was {was} and is now {now}, and older values lack that member")
    if before == after:
        return
    widenings, added = _widenings(codec), added_members(before, after)
    for path in added:
        may_lack = path in widenings.defaults
        why = "" if may_lack else ", and stored values cannot be read without it"
        yield Difference(f"the member `{name}{path}` was added{why}", needs_version=not may_lack)
    for path in sorted(before.keys() | after.keys()):
        old, new = before.get(path), after.get(path)
        if old != new and not (old is None and any(is_within(path, member) for member in added)):
            text = f"`{name}{path}` was {old or 'unset'} and is now {new or 'unset'}"
            yield Difference(text, needs_version=not widenings.allows(path, old, new))


def defaults_needed(stored: StoredFlow, flow: Flow[Any]) -> dict[str, str]:
    """The defaults by which `flow` reads the values of `stored`. They must not change while it has such values."""
    needed: dict[str, str] = {}
    for name, codec in _codecs(flow).items():
        before = (stored.layouts or {}).get(name)
        if before is not None and not any(each.needs_version for each in in_layout(stored, flow, name)):
            needed |= _fixed_defaults(stored, name)
            needed |= {name + path: _widenings(codec).defaults[path] for path in added_members(before, codec.layout)}
    return needed


def _fixed_defaults(stored: StoredFlow, name: str) -> dict[str, str]:
    """An agent may have the name of a field. Only the names of its tools' arguments have a colon."""
    own = (member for member in stored.defaults if is_within(member, name) and ":" not in member.removeprefix(name))
    return {member: stored.defaults[member] for member in own}


def _codecs(flow: Flow[Any]) -> dict[str, Codec]:
    parts = (node for node in flow.nodes.values() if isinstance(node, Gate) and node.edited_part.path)
    return {name: field.codec for name, field in flow.fields.items()} | {
        f"{gate.name}: {'.'.join(gate.edited_part.path)}": gate.edited_part.codec for gate in parts
    }


@lru_cache(maxsize=1024)
def _widenings(codec: Codec) -> Widenings:
    return Widenings.of(codec.annotation)


def _in_nodes(old: Graph, new: Graph) -> Iterator[Difference]:
    before, after = old.structure["nodes"], new.structure["nodes"]
    yield from (Difference(f"the node {name} was removed") for name in before if name not in after)
    yield from (Difference(f"the node {name} was added") for name in after if name not in before)
    for name in sorted(before.keys() & after.keys()):
        for part in sorted(before[name].keys() | after[name].keys()):
            was, now = before[name].get(part, "unset"), after[name].get(part, "unset")
            if was != now:
                text = f"`{part}` of the node {name} was {was} and is now {now}"
                yield Difference(text, needs_version=not _may_change(new.nodes[name], part))


def _may_change(node: NodeSpec, part: str) -> bool:
    """What a function writes and reads. Reviewers are told what a guarded effect reads, so that is fixed."""
    has_function = node.kind not in (NodeKind.GATE, NodeKind.WAIT)
    return has_function and (part == "writes" or (part == "reads" and not node.approval))
