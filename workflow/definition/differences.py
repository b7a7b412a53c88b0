"""What differs between two graphs, in words."""

from collections.abc import Iterator

from workflow.definition.graph import Graph


def differences(old: Graph, new: Graph) -> Iterator[str]:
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
