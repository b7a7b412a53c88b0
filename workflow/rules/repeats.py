"""An agent's effect that an admin gave up on may have happened, so each later call of its tool waits for a person."""

from workflow.definition.graph import NodeSpec
from workflow.rules import approvals
from workflow.rules.actors import WORKER
from workflow.rules.movement import move
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run

LABEL = "given_up"


def given_up(run: Run, node: str) -> tuple[int, ...]:
    """The steps, of any agent and branch, at which a call was given up on. `node` is the tool, or its gate."""
    tools = run.graph.agent_effects
    if not (tool := tools.get(node) or tools.get(node.removesuffix(".approval"))):
        return ()
    last_attempts = {step.place: step.number for step in run.archive.given_up() if tools.get(step.node) == tool}
    return tuple(sorted(last_attempts.values()))


def divert(run: Run, branch: BranchRecord) -> bool:
    """Send a call to its tool's gate, unless its approvers were told of every call that has been given up on."""
    visit = branch.memory.visit
    if branch.node not in run.graph.agent_effects or visit.in_doubt or visit.cleared:
        return False  # the last two are further attempts at a call that has already gone out
    gate = run.graph.tool_gate(branch.node)
    verdict = approvals.held(branch.memory, run.graph.guarded(run.node(branch)), branch.place).get(gate)
    if set(given_up(run, branch.node)) <= set(verdict.given_up if verdict else ()):
        return False
    because = f"An earlier call of {run.graph.agent_effects[branch.node]} was given up on, and may have happened."
    move(run, branch, LABEL, gate, because, by=WORKER)
    return True


def as_guarded(run: Run, branch: BranchRecord) -> NodeSpec:
    """The branch's node. Once the branch has passed a tool's implied gate, that guards the tool as any gate would."""
    node = run.node(branch)
    if node.name in run.graph.agent_effects and run.graph.tool_gate(node.name) in branch.memory.counters.verdicts:
        return run.graph.guarded(node)
    return node
