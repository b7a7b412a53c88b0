"""What a flow must satisfy before it loads. Each check yields problems that name their nodes."""

from workflow.definition.checks import cycles, gates, guards, splits, wiring
from workflow.definition.graph import Graph
from workflow.errors import FlowError

# Each may assume that those before it found nothing.
CHECKS = (wiring.problems, gates.problems, splits.problems, cycles.problems, guards.problems)


def check(graph: Graph) -> None:
    for problems in CHECKS:
        if found := list(dict.fromkeys(problems(graph))):
            raise FlowError(f"Flow {graph.name}: " + "\n  ".join(found))
