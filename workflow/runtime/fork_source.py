"""The thread that a fork starts from, and the rules that people's changes in it have put on a gate's subject.

A branch stores only the rules in force now (`Counters.edits`). Those at an earlier step are read from its history.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from uuid import UUID

from workflow.definition.graph import PATCH, Graph, NodeKind
from workflow.definition.nodes import Gate
from workflow.definition.stored_json import Json
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind, Outcome, StepStatus
from workflow.machine.patches import Fold, unpack
from workflow.machine.state import StepRecord, ThreadRecord
from workflow.runtime.approvals import quorum_for
from workflow.runtime.differences import StoredFlow
from workflow.runtime.migrations import Migrator

KINDS = (Kind.THREAD_FORKED, Kind.MOVED, Kind.STEP_FINISHED, Kind.CHILD_CANCELLED, Kind.GATE_OPENED)


@dataclass(frozen=True, kw_only=True)
class Source:
    thread: ThreadRecord
    steps: Sequence[StepRecord]  # oldest first
    events: Sequence[EventRecord]  # at least those of `KINDS`
    taken_over: Mapping[UUID, int]  # for each of its own sources, the step before which that history is its own too
    events_of: Callable[[UUID], Sequence[EventRecord]]  # of such a source, as `events`
    flow_at: Callable[[int], StoredFlow]  # that the step with this number ran under
    state_before: Callable[[StepRecord], Fold]
    blob: Callable[[str], bytes]

    @property
    def forked(self) -> dict[str, Any]:
        """The claims of its own start, if it is a fork."""
        return next((event.data for event in self.events if event.kind == Kind.THREAD_FORKED), {})


class Rules:
    """What requests on `subject` must keep after step `start`, once a person has given the subject its value."""

    def __init__(self, source: Source, start: StepRecord, fold: Fold, migrator: Migrator, subject: str) -> None:
        old, new, renamed = migrator.old, migrator.new, migrator.declared.nodes
        own = [name for name in new.nodes if new.is_gate(name) and new.gate(name).subject == subject]
        self.editors: set[str] = set()
        self.quorums = dict.fromkeys(own, 1)
        self.unanswered: set[str] = set()  # the gates whose request the subject has left without an answer

        # The source may know the gates and the subject by other names.
        self._gates = {name: name for name in own} | {name: to for name, to in renamed.items() if to in own}
        self._fields = {subject, *(old.gate(name).subject for name in self._gates if old.is_gate(name))}
        self._source, self._migrator = source, migrator

        written, revisions = self._revisions(start)
        if not written and source.forked:
            self._inherit(source.forked)
        self._follow(written, start.number, {step.number for step in revisions})
        fields = self._fields.union(*(old.nodes[name].writes for name in self._rechecks(old)))
        for earlier in (fold, *map(source.state_before, revisions)):
            self._ask(fold.values | {name: earlier.values[name] for name in fields & earlier.values.keys()})

    def _revisions(self, start: StepRecord) -> tuple[int, list[StepRecord]]:
        """The last step at which a node other than a recheck wrote the subject, or 0, and people's changes since."""
        revisions = []
        for step in reversed(self._source.steps[: start.number - 1]):
            if step.status != StepStatus.COMPLETED or not step.output_ref:
                continue
            graph = self._source.flow_at(step.number).graph
            is_by_person = step.node == PATCH or step.kind == NodeKind.GATE
            if not is_by_person and (
                self._fields.isdisjoint(graph.nodes[step.node].writes) or step.node in self._rechecks(graph)
            ):
                continue
            if any(change.field in self._fields for change in unpack(self._source.blob(step.output_ref))):
                if not is_by_person:
                    return step.number, revisions
                revisions.append(step)
        return 0, revisions

    def _rechecks(self, graph: Graph) -> set[str]:
        gates = (node.gate for node in graph.nodes.values() if node.gate and node.gate.subject in self._fields)
        return {gate.recheck for gate in gates if gate.recheck}

    def _inherit(self, forked: Mapping[str, Any]) -> None:
        self.editors.update(*(forked["editors"].get(name, ()) for name in self._fields))
        for gate in forked["quorums"].keys() & self._gates.keys():
            self._keep(gate, forked["quorums"][gate], is_unanswered=gate in forked["unanswered"])

    def _follow(self, written: int, start: int, revisions: set[int]) -> None:
        """Take in the requests and answers between those two steps."""
        for event in self._source.events:
            data = event.data.get("manifest", event.data)
            if event.kind == Kind.STEP_FINISHED and data["number"] in revisions:
                self.editors.add(event.actor)
            elif event.kind == Kind.GATE_OPENED and data["gate"] in self._gates and written < data["step"] <= start:
                self._keep(data["gate"], data["quorum"], is_unanswered=data["step"] < start)
            elif event.kind == Kind.MOVED and data["from"] in self._gates and written < (data["step"] or 0) < start:
                if data["label"] == Outcome.APPROVED:
                    self.unanswered.clear()
                elif data["label"] in (Outcome.REJECTED, Outcome.CHANGES, Outcome.EXPIRED):
                    self.unanswered.discard(self._gates[data["from"]])

    def _ask(self, stored: Mapping[str, Json]) -> None:
        """Keep the quorum that each gate would ask for in this state."""
        flow = self._migrator.flow
        for name in self.quorums:
            # A quorum may read a field that is not set yet, or a move may have retyped the value. The requests decide.
            with suppress(Exception):
                state = flow.state(self._migrator.values(stored))
                self._keep(name, quorum_for(cast(Gate[Any], flow.nodes[name]), state), is_unanswered=False)

    def _keep(self, gate: str, quorum: int, *, is_unanswered: bool) -> None:
        gate = self._gates[gate]
        self.quorums[gate] = max(self.quorums[gate], quorum)
        if is_unanswered:
            self.unanswered.add(gate)
