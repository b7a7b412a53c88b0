"""Plans a fork: the step that it really starts from, the node of the newest version, and the state that it gets.

A fork has one branch, no approvals and no record of failures. Where a step needs any of these, it starts earlier.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workflow.definition.checks import ApprovalSearch
from workflow.definition.graph import PATCH, START, Change, Graph, Verb
from workflow.definition.reach import reach, targets_on_same_branch, unreviewed_effect
from workflow.definition.stored_json import Json
from workflow.errors import Refused
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Kind, Outcome, StepStatus
from workflow.machine.forks import Plan
from workflow.machine.moves import carry_edits
from workflow.machine.patches import order
from workflow.machine.repairs import note_change, to_recheck
from workflow.machine.state import Counters, Edit, StepRecord
from workflow.machine.transitions import FALLBACK_FOR
from workflow.runtime.approvals import unedited
from workflow.runtime.flow import Flow
from workflow.runtime.fork_source import RulesAt, Source
from workflow.runtime.migrations import Migrator
from workflow.runtime.repairs import changed_values


@dataclass(frozen=True)
class Start:
    step: int
    node: str
    values: dict[str, Json]
    rechecked: str | None = None  # the gate whose `recheck` runs before `node`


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
        migrator, recheck = Migrator(source.flow_at(step.number), flow), RulesAt(source, step).recheck
        # An edited subject must come back to its gate, wherever the recheck's own edges lead.
        node = migrator.same_node(recheck.back_to) if recheck else migrator.target(step.node)
        if node and _can_begin_at(flow.graph, node):
            edited = migrator.same_node(recheck.of) if recheck else None
            rechecked = edited if edited and flow.graph.gate(edited).recheck else None
            return Start(step.number, node, migrator.values(source.state_before(step).values), rechecked)
    if forked := source.forked:
        # Its first state is that of some step, so it cannot begin at START.
        raise Refused(f"This needs an earlier step than this fork has. Fork its source, thread {forked['source']}.")
    first = source.steps[0]
    return Start(1, START, Migrator(source.flow_at(1), flow).values(source.state_before(first).values))


def plan_fork(source: Source, start: Start, flow: Flow[Any], given: Mapping[str, object], *, by: Actor) -> Plan:
    graph, thread, forked = flow.graph, source.thread, source.forked
    changed = changed_values(flow, start.values, given, with_inputs=True)
    node = start.node
    if start.step == 1 and not forked and not changed.keys().isdisjoint(graph.inputs):
        node = START  # whose edge may depend on the inputs
    for name in changed:
        is_input = name in graph.inputs
        if not (is_input and node == START) and (effect := unreviewed_effect(graph, name, [node])):
            advice = "Fork from step 1 to change an input." if is_input else "Fork from the gate that shows it."
            raise Refused(f"From {node}, {effect} could run on `{name}` without a review. {advice}")
    values, at = start.values | changed, list(filter(graph.is_gate, [node]))
    counters, earlier = (Counters(), {}) if node == START else _carried(source, start.step, flow, reopen=bool(changed))
    if changed and node != START:
        note_change(graph, counters, changed.keys() - graph.inputs, [by.id], reopened=at)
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
        rechecked=start.rechecked or to_recheck(graph, at, changed),
        editors=counters.editors,
        patchers=list(counters.patchers),
        edits=[(edit, earlier[seq]) for edits in counters.edits.values() for seq, edit in edits.items()],
        starters=sorted({thread.started_by, *forked.get("starters", ())}),
    )


def _carried(source: Source, number: int, flow: Flow[Any], *, reopen: bool) -> tuple[Counters, dict[int, bytes]]:
    """What people's changes require after that step, and the values before each edit, under the names of `flow`."""
    step = source.steps[number - 1]
    rules, migrator = RulesAt(source, step), Migrator(source.flow_at(number), flow)
    if reopen:
        rules.reopen()
    counters = rules.counters
    now = source.state_before(step).values if counters.edits else {}  # which reads every patch of the source

    def earlier(seq: int, edit: Edit) -> bytes:
        values = unedited(
            edit, migrator.old, rules.moves, source.blob, lambda: source.state_before(rules.edited_at[seq]).values
        )
        return migrator.earlier(now, values)

    before_edits = {seq: earlier(seq, edit) for seq, edit in counters.all_edits().items()}
    carry_edits(counters, migrator.old, migrator.new, migrator.renamed)
    return counters, before_edits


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


def _can_begin_at(graph: Graph, node: str) -> bool:
    if node not in reach(graph, [START], targets_on_same_branch):
        return False
    searches = [ApprovalSearch(graph, effect) for effect in graph.nodes.values() if effect.approval]
    for search in searches:
        search.walk(node, frozenset(), join=None)
    return not any(search.unapproved_from for search in searches)
