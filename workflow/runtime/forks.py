"""Plans a fork: the step that it really starts from, the node of the newest version, and the state that it gets.

A fork has one branch, no approvals and no record of failures. Where a step needs any of these, it starts earlier.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workflow.definition.checks import ApprovalSearch
from workflow.definition.graph import PATCH, START, Change, Graph, NodeKind, Verb
from workflow.definition.reach import reach, targets_on_same_branch, unreviewed_effect
from workflow.definition.stored_json import Json
from workflow.errors import Refused
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Kind, Outcome, StepStatus
from workflow.machine.forks import Plan
from workflow.machine.patches import Fold, order
from workflow.machine.state import StepRecord
from workflow.machine.transitions import FALLBACK_FOR
from workflow.runtime.flow import Flow
from workflow.runtime.fork_source import Rules, Source
from workflow.runtime.migrations import Migrator
from workflow.runtime.repairs import changed_values


@dataclass(frozen=True)
class Start:
    step: int
    node: str
    values: dict[str, Json]
    editors: dict[str, list[str]]
    rules: dict[str, Rules]  # by subject


def find_start(source: Source, number: int, flow: Flow[Any]) -> Start:
    """The latest point, up to step `number`, at which a new thread can safely begin. Raises `Refused`."""
    thread = source.thread
    if thread.erased_at:
        raise Refused("This thread's content was erased, so it cannot be forked.")
    if thread.parent_id:
        raise Refused(f"This thread was called by thread {thread.parent_id}. Fork that one.")
    if not 1 <= number <= len(source.steps):
        has = f"Its steps are numbered from 1 to {len(source.steps):,}." if source.steps else "It has none yet."
        raise Refused(f"This thread has no step {number}. {has}")
    if source.steps[number - 1].node == PATCH:
        raise Refused(f"Step {number} is a patch, which cannot run again. Choose a step before it or after it.")
    if flow.version < thread.version:
        raise Refused(f"This needs the code of {flow.name} version {thread.version}, or of a later version.")
    _refuse_undone_sources(source)

    for step in _candidates(source, number):
        migrator, fold = Migrator(source.flow_at(step.number), flow), source.state_before(step)
        rules = {subject: Rules(source, step, fold, migrator, subject) for subject in _subjects(flow.graph)}
        editors = _editors(source, fold, migrator.old, rules)
        node = _gate_of_recheck(flow.graph, migrator.target(step.node), editors)
        if _can_begin_at(flow.graph, node):
            return Start(step.number, node, migrator.values(fold.values), editors, rules)
    if forked := source.forked:
        # Its first state is that of some step, so it cannot begin at START.
        raise Refused(f"This needs an earlier step than this fork has. Fork its source, thread {forked['source']}.")
    first = source.steps[0]
    return Start(1, START, Migrator(source.flow_at(1), flow).values(source.state_before(first).values), {}, {})


def plan_fork(source: Source, start: Start, flow: Flow[Any], given: Mapping[str, object], *, by: Actor) -> Plan:
    graph, thread, forked = flow.graph, source.thread, source.forked
    changed = changed_values(flow, start.values, given, with_inputs=True)
    node, editors = start.node, dict(start.editors)
    if start.step == 1 and not forked and not changed.keys().isdisjoint(graph.inputs):
        node = START  # whose edge may depend on the inputs
    for name in changed:
        is_input = name in graph.inputs
        if not (is_input and node == START) and (effect := unreviewed_effect(graph, name, [node])):
            advice = "Fork from step 1 to change an input." if is_input else "Fork from the gate that shows it."
            raise Refused(f"From {node}, {effect} could run on `{name}` without a review. {advice}")
        if not is_input:
            editors[name] = sorted({by.id, *editors.get(name, ())})
    values = start.values | changed
    kept = [rules for subject, rules in start.rules.items() if subject in editors]
    unanswered = {gate for rules in kept for gate in rules.unanswered}
    if graph.is_gate(node) and graph.gate(node).subject in editors:
        unanswered.add(node)  # its recheck may lead to another gate
    verbs = {name: Verb.SET_LOCAL if field.rule == "local" else Verb.SET for name, field in graph.fields.items()}
    return Plan(
        source=str(thread.id),
        source_seq=thread.seq,
        source_head=thread.head,
        family=str(thread.family or thread.id),
        step=start.step,
        node=node,
        inputs=[Change(verb, name, values[name]) for name, verb in verbs.items() if name in values],
        fields=list(changed),
        editors=editors,
        quorums={gate: quorum for rules in kept for gate, quorum in rules.quorums.items()},
        unanswered=sorted(unanswered),
        starters=sorted({thread.started_by, *forked.get("starters", ())}),
    )


def _refuse_undone_sources(source: Source) -> None:
    for id, before in source.taken_over.items():
        if any(step < before for step in _undone(source.events_of(id))):
            raise Refused(f"This fork took over an effect that thread {id} has since set out to undo. Fork that one.")


def _undone(events: Sequence[EventRecord]) -> list[int]:
    """The steps whose effect, or whose completed child, the thread has begun to undo."""
    cancelled = {event.data["place"] for event in events if event.kind == Kind.CHILD_CANCELLED}
    finished = (event.data for event in events if event.kind == Kind.STEP_FINISHED)
    completed = (each for each in finished if each["status"] == StepStatus.COMPLETED)
    calls = (each["number"] for each in completed if each["place"] in cancelled)
    return [*calls, *(event.data["step"] for event in events if event.kind == Kind.MOVED and "undoes" in event.data)]


def _candidates(source: Source, number: int) -> Iterator[StepRecord]:
    """The first attempt of each visit of the root branch, from the one that holds step `number` back."""
    edges = [event.data for event in source.events if event.kind == Kind.MOVED]
    # The fork would take an effect for done that has been undone, or would not know of a call that was given up on.
    undone = _undone(source.events)
    given_up = (
        step.number
        for step in source.steps
        if step.settled_as == Answer.GIVE_UP and step.node in source.flow_at(step.number).graph.agent_effects
    )
    last = order(source.steps[min([number, *undone, *given_up]) - 1].place)[0]
    after_failure = {
        order(edge["place"])[0] + 1 for edge in edges if "." not in edge["place"] and _is_read_next(source, edge)
    }
    visits = {step.place: step for step in reversed(source.steps) if "." not in step.place and step.node != PATCH}
    for place in sorted(visits, key=order, reverse=True):
        if int(place) <= last and int(place) not in after_failure:
            yield visits[place]


def _is_read_next(source: Source, edge: Mapping[str, Any]) -> bool:
    """The node after a fallback reads `ctx.failure`, and an agent reads why its call was refused. A fork cannot."""
    if edge["label"] in (Outcome.REJECTED, Outcome.EXPIRED):
        return bool(edge["step"]) and source.flow_at(edge["step"]).graph.is_tool_gate(edge["from"])
    return edge["label"] in FALLBACK_FOR.values() and "because" in edge


def _subjects(graph: Graph) -> list[str]:
    return sorted({node.gate.subject for node in graph.nodes.values() if node.gate})


def _editors(source: Source, fold: Fold, graph: Graph, rules: Mapping[str, Rules]) -> dict[str, list[str]]:
    """By field, the people who gave it its value, or an earlier version of a subject."""
    subjects = _subjects(graph)
    finished = {event.data["number"]: event for event in source.events if event.kind == Kind.STEP_FINISHED}
    editors = {subject: sorted(each.editors) for subject, each in rules.items() if each.editors}
    for field, writers in fold.writers.items():
        actors = set(source.forked.get("editors", {}).get(field, ()) if 0 in writers else ())
        for event in filter(None, map(finished.get, writers)):
            if event.data["node"] == PATCH or (event.data["kind"] == NodeKind.GATE and field in subjects):
                actors.add(event.actor)
        if actors:
            editors[field] = sorted(actors.union(editors.get(field, ())))
    return editors


def _gate_of_recheck(graph: Graph, node: str, editors: Mapping[str, list[str]]) -> str:
    """An edited subject must come back to its gate, wherever the recheck's own edges lead."""
    gates = (name for name in graph.declared if graph.is_gate(name) and graph.gate(name).recheck == node)
    return next((name for name in gates if graph.gate(name).subject in editors), node)


def _can_begin_at(graph: Graph, node: str) -> bool:
    if node not in reach(graph, [START], targets_on_same_branch):
        return False
    searches = [ApprovalSearch(graph, effect) for effect in graph.nodes.values() if effect.approval]
    for search in searches:
        search.walk(node, frozenset(), join=None)
    return not any(search.unapproved_from for search in searches)
