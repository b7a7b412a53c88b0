"""The way in for a person's answer to a gate. The caller has checked who they are and that they hold its role."""

from dataclasses import replace
from uuid import UUID

from workflow.definition.editing import edited_subject
from workflow.engine.changing import change
from workflow.engine.code import code_of
from workflow.engine.definitions import graph_with
from workflow.engine.reading import read_run
from workflow.models import Thread
from workflow.rules import approvals, decisions, edits
from workflow.rules.actors import Actor
from workflow.rules.gates import request_of
from workflow.rules.records import EventRecord
from workflow.rules.run import Run
from workflow.rules.words import Outcome, Phase


def decide_gate(thread_id: UUID, opened: int, ballot: decisions.Ballot) -> EventRecord:
    """Sign the answer and move the thread, in one transaction. `opened` is the seq of the `gate.opened` event.

    Returns the `gate.voted` or `gate.decided` event. Raises `NotOpen` for the loser of a race, and `Refused` otherwise.
    """

    def decide(run: Run) -> EventRecord:
        if ballot.outcome != Outcome.EDITED:
            return decisions.decide(run, opened, ballot)
        gate = decisions.open_branch(run, opened).node
        stored = edited_subject(code_of(run.thread), gate, edits.subject_of(run, opened), ballot.edit)
        return decisions.decide(run, opened, replace(ballot, edit=stored))

    return change(thread_id, decide)


def why_barred(thread: Thread, gate: str, opened: int, actor: Actor) -> str | None:
    """Why someone who has not yet voted may not approve, as words that follow "You". For telling them beforehand."""
    graph = graph_with(thread.definition_id)
    # A request may keep the rule of an independent gate at which its subject was edited.
    if not any(node.gate and node.gate.independent for node in graph.nodes.values()) and not approvals.partners(
        graph, gate
    ):
        return None
    run = read_run(thread.id, lock=False)
    waiting = (branch for branch in run.in_phase(Phase.REVIEW) if request_of(branch).seq == opened)
    return next((decisions.why_barred(run, branch, actor) for branch in waiting), None)
