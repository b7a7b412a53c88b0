"""A state as `vidima/threads/state.html` shows it: at the end, before a step, or at a branch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workflow.definition.graph import Graph

_FOLDED_ABOVE = 700  # characters


class StateCard(NamedTuple):
    fields: list[tuple[str, Any, str]]  # name, value, and what it is called while it is folded
    raw: Mapping[str, Any]


def state_card(graph: Graph, state: Mapping[str, Any], *, with_inputs: bool = True) -> StateCard:
    names = [name for name in graph.fields if name in state and state[name] != []]
    shown = [name for name in names if with_inputs or name not in graph.inputs]
    return StateCard([(name, state[name], folded_as(state[name])) for name in shown], state)


def folded_as(value: Any) -> str:
    """What a long value is called until it is opened. Empty for a short one."""
    if len(str(value)) <= _FOLDED_ABOVE:
        return ""
    return f"{len(value):,} items" if isinstance(value, list) and len(value) > 1 else "Show"
