"""A flow's survey in words."""

from collections.abc import Iterator
from decimal import Decimal

from workflow.analysis.stretches import Origin, Survey, TooLarge, unguarded
from workflow.config import config
from workflow.definition.graph import NEXT, START, Graph


def report(graph: Graph) -> Iterator[str]:
    yield f"{graph.name}, version {graph.version} (fingerprint {graph.fingerprint[:12]})"
    if any(node.split and node.split.over for node in graph.nodes.values()):
        yield f"  The worst cases give each map the {config().max_map_items:,} items that it may have."
    survey = Survey(graph)
    for origin in survey.origins():
        yield ""
        yield from _stretch(survey, origin)
    for name in unguarded(graph):
        yield ""
        yield f"  Warning: {name} is not safe to repeat, and no gate guards it."


def _stretch(survey: Survey, origin: Origin) -> Iterator[str]:
    title = "From the start" if origin.node == START else f"After {_hop(origin.node, origin.label)}"
    limit = f"A thread is stopped at {_count(config().max_steps, 'step')}."
    try:
        stretch = survey.stretch(origin.first)
    except TooLarge:
        yield f"  {title}: too many paths to count. {limit}"
        return
    yield f"  {title}: {_count(stretch.count, 'path')}{'' if stretch.paths else ', too many to list'}"
    for path in stretch.paths:
        yield f"    {' > '.join(_hop(node, label) for node, label in path)}"
    visits, steps, calls = stretch.worst
    if visits:
        retried = f"{_count(steps, 'step')} and {_count(calls, 'call')}"
        worst = f"At worst {_count(visits, 'visit')}; with every retry, {retried}."
        yield f"    {worst} {limit}" if steps > config().max_steps else f"    {worst}"


def _hop(node: str, label: str) -> str:
    return node if label in ("", NEXT) else f"{node} [{label}]"


def _count(number: int, noun: str) -> str:
    figure = f"{number:,}" if number < 10**15 else f"about {Decimal(number):.1e}"
    return f"{figure} {noun}{'s' * (number != 1)}"
