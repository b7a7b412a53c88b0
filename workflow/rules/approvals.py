"""Which decisions unlock a guarded effect. The worker checks their signatures before it acts on them."""

from collections.abc import Iterator

from workflow.definition.graph import Graph, NodeSpec
from workflow.rules.memory import Memory, Verdict, Vote
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.words import Outcome


def held(memory: Memory, node: NodeSpec, place: str) -> dict[str, Verdict]:
    """By gate, the newest set of approvals that unlocks this visit. Empty if there is none."""
    usable = {
        gate: verdict
        for gate, verdict in memory.counters.verdicts.items()
        if verdict.outcome == Outcome.APPROVED and verdict.used.get(node.name, place) == place
    }
    complete = [{gate: usable[gate] for gate in gates} for gates in node.approval if usable.keys() >= set(gates)]
    return max(complete, key=lambda found: sorted((each.opened for each in found.values()), reverse=True), default={})


def spend(branch: BranchRecord, node: NodeSpec) -> bool:
    """Use up, for this visit, every approval that the node could have drawn on."""
    if not held(branch.memory, node, branch.place):
        return False
    verdicts = branch.memory.counters.verdicts
    for gate in node.guards & verdicts.keys():
        verdicts[gate].used.setdefault(node.name, branch.place)
    return True


def partners(graph: Graph, gate: str) -> set[str]:
    """The gates that are joined to this one by `&`."""
    together = (gates for node in graph.unlocked_by(gate) for gates in node.approval if gate in gates)
    return {other for gates in together for other in gates} - {gate}


def partner_votes(run: Run, branch: BranchRecord) -> Iterator[tuple[str, Vote]]:
    """Standing approvals at this gate's partners, in this branch and in forks around it."""
    gates = partners(run.graph, branch.node)
    for other in run.branches.values():
        memory = other.memory
        if any(branch.memory.items.get(over) != index for over, index in memory.items.items()):
            continue
        if memory.visit.request and other.node in gates:
            yield from ((other.node, vote) for vote in memory.visit.request.votes)
        counters = memory.visit.split.gathered if memory.visit.split else memory.counters
        for gate in gates & counters.verdicts.keys():
            verdict = counters.verdicts[gate]
            if verdict.outcome == Outcome.APPROVED and not _is_spent(run.graph, gate, verdict):
                yield from ((gate, vote) for vote in verdict.votes)


def _is_spent(graph: Graph, gate: str, verdict: Verdict) -> bool:
    return all(node.name in verdict.used for node in graph.unlocked_by(gate))
