"""The thread that a fork starts from, and the rules that people's edits and patches had put on it at some step.

A branch stores only the rules in force now. Those at an earlier step are worked out again from its events, since its
start or its last move. Parallel branches are followed as one, as their join would merge them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from workflow.definition.graph import PATCH, NodeKind
from workflow.machine import forks, gates
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind, Outcome, StepStatus
from workflow.machine.manifest import Manifest
from workflow.machine.moves import Position
from workflow.machine.patches import ROOT, Fold, moves_of, path_of, unpack, within
from workflow.machine.repairs import note_change, to_recheck
from workflow.machine.state import Counters, Edit, StepRecord, ThreadRecord
from workflow.runtime.differences import StoredFlow
from workflow.signing.envelopes import unverified_statement

KINDS = (
    Kind.THREAD_FORKED,
    Kind.THREAD_MOVED,
    Kind.THREAD_PATCHED,
    Kind.MOVED,
    Kind.STEP_FINISHED,
    Kind.CHILD_CANCELLED,
    Kind.GATE_OPENED,
    Kind.GATE_DECIDED,
)
_STEP_KEYS: dict[str, str] = {Kind.STEP_FINISHED: "number", Kind.THREAD_PATCHED: "step", Kind.THREAD_MOVED: "steps"}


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


class Recheck(NamedTuple):
    of: str  # the gate whose `recheck` is about to run
    back_to: str


class RulesAt:
    """The editors, patchers and edits of the source's root branch when step `start` began, under that step's graph."""

    def __init__(self, source: Source, start: StepRecord) -> None:
        self.graph = source.flow_at(start.number).graph
        self.counters = Counters()
        self.recheck: Recheck | None = None
        self.edited_at: dict[int, StepRecord] = {}  # by the request's seq, for the edits since the last move
        self._source, self._start = source, start
        self.moves = [move for move in moves_of(source.thread) if move.steps < start.number]
        self._manifests = {each.seq: each.data["manifest"] for each in source.events if each.kind == Kind.GATE_OPENED}

        earlier = list(takewhile(lambda event: _step_of(event) < start.number, source.events))
        origins = (at for at, event in enumerate(earlier) if event.kind in (Kind.THREAD_FORKED, Kind.THREAD_MOVED))
        for event in earlier[max(origins, default=0) :]:
            self._follow(event)

    def reopen(self) -> None:
        """Keep the rules of the request that `start` made, if any, as a patch there would."""
        for seq, manifest in self._manifests.items():
            if manifest["place"] == self._start.place:
                self._keep(seq)

    def _follow(self, event: EventRecord) -> None:
        if event.kind == Kind.THREAD_FORKED:
            self.counters = forks.counters_at_start(event.data, self.graph)
            self.recheck = Recheck(event.data["rechecked"], event.data["node"]) if event.data["rechecked"] else None
        elif event.kind == Kind.THREAD_MOVED:
            position = msgspec.json.decode(self._source.blob(event.data["position_ref"]), type=Position)
            for state in (branch.state for branch in position.branches):
                for counters in state.all_counters():
                    self.counters.gather_edits(counters, per_item=bool(state.items))
        elif event.kind == Kind.GATE_DECIDED:
            self._follow_decision(event)
        elif event.kind == Kind.THREAD_PATCHED:
            self._follow_patch(event.data, event.actor)
        elif event.kind == Kind.STEP_FINISHED:
            self._follow_step(self._source.steps[event.data["number"] - 1])

    def _follow_decision(self, event: EventRecord) -> None:
        data, opened = event.data, event.data["opened"]
        step, gate = self._source.steps[self._manifests[opened]["step"] - 1], data["gate"]
        items, is_edit = data.get("items"), data["outcome"] == Outcome.EDITED
        editors = [event.actor] if (items["edited"] if items else is_edit) else []
        if step.item is not None:
            self.counters.add_patchers(editors)  # an item's other rules end with it
            return
        if (is_edit or items) and (edit := self._keep(opened)):
            edit.quorums = unverified_statement(data["envelope"]).get("quorums", edit.quorums)
            self.counters.note_edit(self.graph.gate(gate).subject, opened, edit, editors)
            if is_edit and self.graph.gate(gate).recheck and path_of(step.place) == ROOT:
                # The round starts again at the earliest partner whose approval the edit cancelled.
                newest = {each["gate"]: seq for seq, each in self._manifests.items() if seq <= opened}
                self.recheck = Recheck(gate, min(edit.quorums, key=lambda name: newest.get(name, opened)))
        if not is_edit:
            gates.note_closed(self.graph, self.counters, gate, Outcome(data["outcome"]))

    def _follow_patch(self, data: Mapping[str, Any], actor: str) -> None:
        if self._source.steps[data["step"] - 1].item is not None:
            self.counters.add_patchers([actor])
            return
        withdrawn = (seq for seq, manifest in self._manifests.items() if manifest["place"] == data["place"])
        reopened = [edit.gate for seq in (*data["voided"], *withdrawn) if (edit := self._keep(seq))]
        note_change(self.graph, self.counters, data["fields"], [actor], reopened=reopened)
        if reopened and path_of(data["place"]) == ROOT:
            rechecked = to_recheck(self.graph, reopened, data["fields"])
            self.recheck = Recheck(rechecked, reopened[0]) if rechecked else None

    def _follow_step(self, step: StepRecord) -> None:
        is_node = step.node != PATCH and step.kind != NodeKind.GATE
        if not is_node or step.status != StepStatus.COMPLETED:
            return
        path = path_of(step.place)
        if self.recheck and path == ROOT:
            self.recheck = None
        elif step.output_ref and (self.counters.editors or self.counters.edits):
            for change in unpack(self._source.blob(step.output_ref)):
                if path == ROOT or self._lifts(step, self.counters.edits_of(change.field)):
                    self.counters.forget_edits(change.field)

    def _lifts(self, step: StepRecord, edits: Sequence[Edit]) -> bool:
        """A node of a parallel branch lifts only the rules of that branch's own edits."""
        is_recheck = any(self.graph.gate(edit.gate).recheck == step.node for edit in edits)
        return bool(edits) and not is_recheck and all(within(edit.place, path_of(step.place)) for edit in edits)

    def _keep(self, seq: int) -> Edit | None:
        """Keep the rules of that request, unless a move has removed its gate."""
        manifest = Manifest.model_validate(self._manifests[seq])
        gate = manifest.gate
        for move in self.moves:
            gate = move.renamed.get(gate, gate) if seq < move.seq else gate
        if not self.graph.is_gate(gate):
            return None
        self.edited_at[seq] = self._source.steps[manifest.step - 1]
        return gates.keep_rules(self.graph, self.counters, gate, seq, manifest, expires_at=None)


def _step_of(event: EventRecord) -> int:
    """The number of a step that had begun when the event was written, or 0."""
    data = event.data
    if event.kind == Kind.GATE_OPENED:
        return int(data["manifest"]["step"])
    return int(data[_STEP_KEYS[event.kind]]) if event.kind in _STEP_KEYS else 0
