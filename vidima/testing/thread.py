"""A whole flow in process. Each thing that a test does to the thread runs it on, until it waits or ends."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Self

from vidima.testing.script import Script, ScriptedPerformer
from vidima.testing.settings import kit_settings
from vidima.testing.view import S, View
from workflow.definition.editing import edited_subject
from workflow.definition.encoding import encode_inputs, encode_patch
from workflow.definition.fields import Patch
from workflow.definition.flow import Flow
from workflow.definition.nodes import Node
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.rules import control, effects, places
from workflow.rules.actors import Actor
from workflow.rules.gates import request_of
from workflow.rules.patches import Change, pack
from workflow.rules.records import BranchRecord
from workflow.rules.run import Run
from workflow.rules.words import Answer, Outcome, Phase
from workflow.running.discrepancies import check_output
from workflow.simulation.simulation import Simulation, new_store
from workflow.simulation.transcript import Edge

REASON = "in a test"


def run_flow(
    flow: Flow[S],
    inputs: Mapping[str, object] | None = None,
    *,
    script: Script | None = None,
    by: str = "operator",
    now: datetime | None = None,
    spot_check: bool = False,
) -> "Thread[S]":
    """Start a thread and run it until it waits or ends. With `spot_check`, every low risk is drawn for a person."""
    simulation = Simulation(ScriptedPerformer(flow, new_store(flow, now=now), script or {}))
    return Thread(simulation, inputs or {}, by=by, spot_check=spot_check)


def person(name: str) -> Actor:
    return Actor(f"user:{name}", name)


class Thread(View[S]):
    """Where several branches wait, `at` (a node) and `item` (of a map) say which one is meant."""

    def __init__(self, simulation: Simulation, inputs: Mapping[str, object], *, by: str, spot_check: bool) -> None:
        super().__init__(simulation)
        self._flow, self._spot_check = simulation.flow, spot_check
        self._then_run(lambda: simulation.start(encode_inputs(self._flow.fields, inputs), by=person(by)))

    @property
    def path(self) -> list[str]:
        return self._transcript.path()

    @property
    def edges(self) -> list[Edge]:
        return self._transcript.edges()

    @property
    def current_nodes(self) -> list[str]:
        return list(self._transcript.thread.current_nodes)

    @property
    def now(self) -> datetime:
        return self._simulation.store.now

    def approve(self, comment: str = "", *, by: str = "reviewer", at: Node | str = "", item: int | None = None) -> Self:
        return self._decide(self._waiting(Phase.REVIEW, at, item), Outcome.APPROVED, by, comment)

    def reject(self, comment: str, *, by: str = "reviewer", at: Node | str = "", item: int | None = None) -> Self:
        return self._decide(self._waiting(Phase.REVIEW, at, item), Outcome.REJECTED, by, comment)

    def request_changes(
        self, comment: str, *, by: str = "reviewer", at: Node | str = "", item: int | None = None
    ) -> Self:
        return self._decide(self._waiting(Phase.REVIEW, at, item), Outcome.CHANGES, by, comment)

    def edit(self, subject: object, *, by: str = "reviewer", at: Node | str = "", item: int | None = None) -> Self:
        """At a tool's gate, `subject` is the new arguments or the whole `ToolCall`."""
        branch = self._waiting(Phase.REVIEW, at, item)
        shown = self._transcript.json(self._transcript.manifest(request_of(branch).seq).subject.ref)
        return self._decide(branch, Outcome.EDITED, by, "", edited_subject(self._flow, branch.node, shown, subject))

    def reconcile(
        self,
        answer: str,
        patch: Patch | None = None,
        *,
        differs: bool = False,
        at: Node | str = "",
        item: int | None = None,
    ) -> Self:
        """`answer` is "happened", with the node's `patch`, or "run_again", or "give_up".

        A patch that differs from what was approved is refused, unless `differs` confirms it.
        """
        branch = self._waiting(Phase.RECONCILE, at, item)
        writes, in_branch = self._flow.graph.nodes[branch.node].writes, branch.path != places.ROOT
        changes = encode_patch(patch or Patch(), self._flow.fields, writes=writes, in_branch=in_branch)
        manifest, blob = self._transcript.manifest, self._transcript.blob
        given = changes if answer == Answer.HAPPENED else []
        found = check_output(self._flow, branch, given, manifest=manifest, blob=blob, confirmed=differs)
        return self._then_run(lambda: settle(self._simulation, branch, Answer(answer), changes, found))

    def send(self, wait: Node | str, value: object, *, key: str | None = None) -> Self:
        node = self._flow.graph.nodes.get(_name(wait))
        if node is None or not node.takes_values:
            raise Refused(f"{self._flow.name} has no wait called {_name(wait)!r} that takes a value.")
        return self._then_run(lambda: self._simulation.send(node.name, value, key=key))

    def advance(self, time: timedelta) -> Self:
        """Move the engine's clock. A node that reads the machine's own clock does not see it."""
        return self._then_run(lambda: self._simulation.pass_time(self.now + time))

    def cancel(self) -> Self:
        return self._act(lambda run: control.cancel(run, REASON, by=person("operator")))

    def retry(self) -> Self:
        return self._act(lambda run: control.retry(run, REASON, by=person("operator")))

    def raise_budget(self, budget: Budget) -> Self:
        return self._act(
            lambda run: control.raise_budget(run, budget, REASON, by=person("admin"), authenticated="test")
        )

    def _decide(self, branch: BranchRecord, outcome: Outcome, by: str, comment: str, edit: object = None) -> Self:
        return self._then_run(
            lambda: self._simulation.decide(branch, outcome, by=person(by), comment=comment, edit=edit)
        )

    def _waiting(self, phase: Phase, at: Node | str, item: int | None) -> BranchRecord:
        __tracebackhide__ = True
        waiting = [
            branch
            for branch in self._simulation.branches(phase)
            if _name(at) in ("", branch.node) and item in (None, self._transcript.steps[branch.step or 0].item)
        ]
        if not waiting:
            what = "request is open" if phase == Phase.REVIEW else "effect waits to be reconciled"
            raise AssertionError(
                f"No {what}{f' at {_name(at)}' if at else ''}. The thread is {self.status}: {self.reason}"
            )
        return waiting[0]

    def _act(self, rule: Callable[[Run], object]) -> Self:
        return self._then_run(lambda: self._simulation.act(rule))

    def _then_run(self, action: Callable[[], object]) -> Self:
        with kit_settings(spot_check=self._spot_check):
            action()
            self._simulation.work()
        self._note(self.edges)
        return self


def settle(
    simulation: Simulation,
    branch: BranchRecord,
    answer: Answer,
    changes: list[Change],
    discrepancies: bytes | None = None,
) -> None:
    settlement = effects.Settlement(
        by=person("admin"),
        authenticated="test",
        answer=answer,
        reason=REASON,
        patch=pack(changes) if changes else None,
        acknowledged=True,
        discrepancies=discrepancies,
    )
    simulation.act(lambda run: effects.settle(run, branch.memory.visit.held or 0, settlement))


def _name(node: Node | str) -> str:
    return node if isinstance(node, str) else node.name
