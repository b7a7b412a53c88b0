"""Which way a thread went, whatever its maps' sizes and whichever of its parallel branches was quicker."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from audit.models.index import Path
from workflow.drawing import Edge
from workflow.models import Thread
from workflow.rules import places
from workflow.signing.canonical import digest_of


def path_of(thread: Thread, moves: Iterable[Mapping[str, Any]]) -> Path:
    """From the data of its `moved` events. An edge counts as often as any one branch took it."""
    by_branch = Counter(
        (Edge(move["from"], move["label"], move["to"]), places.path_of(move["place"]))
        for move in sorted(moves, key=order_of)
    )
    times: dict[Edge, int] = {}
    for (edge, _), count in by_branch.items():
        times[edge] = max(count, times.get(edge, 0))
    edges = [[*edge, count] for edge, count in times.items()]
    return Path(digest_of([thread.definition_id, sorted(edges)])[:16], thread.flow, thread.version, edges)


def order_of(move: Mapping[str, Any]) -> tuple[float, ...]:
    # A join leaves from the place of its fork, but after all of that fork's branches.
    return (*places.order(move["place"]), float("inf")) if move["label"] == "join" else places.order(move["place"])
