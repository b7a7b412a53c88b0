"""Verifies what a thread's events say about its children and about undoing, and that a parent and its child agree."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workflow.definition.graph import EFFECTS, Graph, NodeKind
from workflow.errors import Unverified
from workflow.machine.chain import EventRecord
from workflow.machine.children import child_id
from workflow.machine.enums import ENDED, Kind, Status, StepStatus


@dataclass
class Links:
    started: dict[str, EventRecord] = field(default_factory=dict)  # by child, its `child.started`
    reports: defaultdict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))  # likewise
    own: dict[int, EventRecord] = field(default_factory=dict)  # by seq, the events that its own parent refers to
    _done: dict[int, str] = field(default_factory=dict)  # the completed effects that are not undone, to their places
    _undo_places: set[str] = field(default_factory=set)

    def follow(self, event: EventRecord, graph: Graph) -> None:
        data = event.data
        if event.seq == 1 or (event.kind == Kind.THREAD_STATUS and data["status"] in ENDED):
            self.own[event.seq] = event
        elif event.kind in (Kind.CHILD_STARTED, Kind.CHILD_ENDED):
            self._follow_child(event, graph)
        elif event.kind == Kind.STEP_FINISHED and data["status"] == StepStatus.COMPLETED:
            self._completed(event)
        elif event.kind == Kind.MOVED and "undoes" in data:
            self._undo(data, graph)
        elif event.kind == Kind.STEP_STARTED and data["node"] in graph.undo_nodes.values():
            if data["place"] not in self._undo_places:
                raise Unverified(f"{data['node']} ran, with no effect to undo")
        elif event.kind == Kind.THREAD_RETRIED and self._undo_places:
            raise Unverified("the thread was retried after it had begun to undo its effects")

    def _follow_child(self, event: EventRecord, graph: Graph) -> None:
        data = event.data
        if event.kind == Kind.CHILD_ENDED:
            if data["child"] not in self.started:
                raise Unverified("it names a child that the thread did not start")
            self.reports[data["child"]].append(data)
            return
        if data["child"] != str(child_id(event.chain, data["place"])) or data["child"] in self.started:
            raise Unverified("it starts a second child for one visit")
        if graph.nodes[data["node"]].calls != data["flow"]:
            raise Unverified(f"{data['node']} does not call {data['flow']}")
        self.started[data["child"]] = event

    def _completed(self, event: EventRecord) -> None:
        step = event.data
        if step["kind"] in EFFECTS and not self._undo_places:
            self._done[step["number"]] = step["place"]
        if step["kind"] == NodeKind.CALL:
            reports = self.reports.get(str(child_id(event.chain, step["place"])), [])
            if not any(report["status"] == Status.COMPLETED for report in reports):
                raise Unverified(f"{step['node']} completed, and its child had not")

    def _undo(self, move: dict[str, Any], graph: Graph) -> None:
        if self._done.pop(move["step"], None) != move["undoes"]:
            raise Unverified(f"it undoes step {move['step']}, which is not a completed effect or was already undone")
        if graph.undo_nodes.get(move["from"]) != move["to"]:
            raise Unverified(f"{move['to']} does not undo {move['from']}")
        self._undo_places.add(move["place"])

    def seqs_in(self, child: str) -> list[int]:
        """The child's events that `check_child` needs."""
        return [1, *(report["seq"] for report in self.reports.get(child, ()))]

    def check_child(self, child: str, events: Mapping[int, EventRecord]) -> None:
        """`events` are the child's, by seq."""
        if 1 not in events:
            raise Unverified(f"its child, thread {child}, is missing")
        check_start(self.started[child], events[1])
        for report in self.reports.get(child, ()):
            event = events.get(report["seq"])
            if event is None or (event.hash, event.data.get("status")) != (report["head"], report["status"]):
                raise Unverified(f"its child, thread {child}, did not end as the parent recorded")


def check_start(call: EventRecord, start: EventRecord) -> None:
    """A parent's `child.started` event and its child's first event must name each other."""
    link = start.data.get("parent", {})
    named = (link.get("thread"), link.get("seq"), link.get("head"), str(start.chain), start.data["fingerprint"])
    if named != (str(call.chain), call.seq, call.hash, call.data.get("child"), call.data.get("fingerprint")):
        raise Unverified(f"thread {start.chain} was not started by event {call.seq} of thread {call.chain}")
