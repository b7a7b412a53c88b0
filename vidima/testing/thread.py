"""`run_flow`, and the thread that it returns. After each action the thread runs until it waits or ends."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from msgspec.structs import replace

from vidima.testing import plugin
from vidima.testing.others import OtherThreads
from vidima.testing.script import Script, ScriptedExecutor
from workflow.config import config, overridden
from workflow.definition.graph import Change
from workflow.definition.nodes import Node
from workflow.definition.state import Patch, State, encode_inputs, encode_patch
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.machine import effects, lifecycle, patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Outcome, Phase
from workflow.machine.estimates import assuming
from workflow.machine.feed import voiding_by
from workflow.machine.gates import request_of
from workflow.machine.items import ItemChanges
from workflow.machine.patches import pack, unpack
from workflow.machine.state import BranchRecord, CallRecord, StepRecord, ThreadState
from workflow.machine.wording import sentence
from workflow.money import from_nanos
from workflow.runtime.discrepancies import check_output
from workflow.runtime.edits import edited_subject
from workflow.runtime.flow import Flow
from workflow.simulation import repairs
from workflow.simulation.moves import switch_flow
from workflow.simulation.simulation import Simulation, new_store
from workflow.simulation.store import Edge

REASON = "in a test"

S = TypeVar("S", bound=State)


def run_flow(
    flow: Flow[S],
    inputs: Mapping[str, object] | None = None,
    *,
    script: Script | None = None,
    by: str = "operator",
    now: datetime | None = None,
    spot_check: bool = False,
    learned: Mapping[str, float] | None = None,
) -> "Thread[S]":
    """Start a thread and run it until it waits or ends. With `spot_check`, every low-risk request goes to a person.

    `learned` gives, by name, the chance of an error that a gate with `learn_risk` has learned.
    """
    if not all(0 <= p_error <= 1 for p_error in (learned or {}).values()):
        raise ValueError("`learned` maps the names of gates to probabilities.")
    simulation = Simulation(ScriptedExecutor(flow, new_store(flow, now=now), script or {}))
    simulation.store.estimator = assuming(learned or {})
    return Thread(simulation, spot_check=spot_check)._start(inputs or {}, by)


@dataclass(frozen=True)
class Cost:
    usd: Decimal | None  # None where a price is unknown
    model_input_tokens: int
    model_output_tokens: int
    tool_calls: int


@dataclass(frozen=True)
class Request:
    gate: str
    role: str
    title: str | None  # None where the gate gives none
    quorum: int


class View(Generic[S]):
    """What a test can read of a thread."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._transcript = simulation, simulation.transcript

    def __repr__(self) -> str:
        return f"<{self._transcript.thread.flow} {self.status}: {self.reason}>"

    @property
    def id(self) -> str:
        return str(self._transcript.thread.id)

    @property
    def status(self) -> str:
        return str(self._transcript.thread.status)

    @property
    def reason(self) -> str:
        return sentence(self._transcript.thread.reason)

    @property
    def outcome(self) -> str | None:
        """How its last gate ended: "approved", "rejected" or "expired"."""
        return self._transcript.thread.outcome

    @property
    def unread(self) -> list[tuple[str, Any]]:
        """Each value that was sent and that no wait has taken, after the name of its wait. Oldest first."""
        flow, store = self._simulation.flow, self._simulation.store
        kept = [each for at_wait in store.kept.values() for each in at_wait.values()]
        patches = [
            (each.wait, unpack(store.blob(each.patch_ref))[0]) for each in sorted(kept, key=lambda each: each.seq)
        ]
        return [(wait, flow.fields[change.field].decode(change.value)[0]) for wait, change in patches]

    @property
    def state(self) -> S:
        state: S = self._simulation.flow.state(self._transcript.values())
        return state

    @property
    def facts(self) -> dict[str, Any]:
        return dict(self._transcript.thread.facts)

    @property
    def cost(self) -> Cost:
        spent = self._transcript.thread
        usd = None if spent.unpriced_calls else from_nanos(spent.cost_nanos)
        return Cost(usd, spent.input_tokens, spent.output_tokens, spent.tool_calls)

    @property
    def steps(self) -> list[StepRecord]:
        return [
            replace(step, reason=sentence(step.reason), trigger=sentence(step.trigger), policy=sentence(step.policy))
            for step in self._transcript.steps.values()
        ]

    @property
    def calls(self) -> list[CallRecord]:
        return [replace(call, reason=sentence(call.reason)) for call in self._transcript.calls.values()]

    @property
    def streamed(self) -> list[str]:
        """Each reply that `stream=True` has sent to callers, unless a reset has voided it."""
        calls, streamed = self._transcript.calls, self._simulation.store.streamed
        voidings = list(filter(None, map(voiding_by, self._transcript.events)))
        kept = (call for call in sorted(streamed) if not any(each.covers(calls[call].step, call) for each in voidings))
        return [streamed[call].decode() for call in kept]

    @property
    def started(self) -> list[tuple[str, dict[str, object]]]:
        """The flow's name and the values of each thread that its nodes asked `vidima.start` for. None of them runs."""
        return list(self._others.started.values())

    @property
    def sent(self) -> list[tuple[str, str, object]]:
        """The thread's id, the wait and the value of each `vidima.send` by its nodes."""
        return list(self._others.sent.values())

    @property
    def cancellations(self) -> list[tuple[str, str]]:
        """The id and the reason of each thread that its nodes asked `vidima.cancel` for."""
        return list(self._others.cancelled.items())

    @property
    def _others(self) -> OtherThreads:
        executor = self._simulation.executor
        assert isinstance(executor, ScriptedExecutor)
        return executor.others

    @property
    def events(self) -> list[EventRecord]:
        return list(self._transcript.events)

    def content(self, ref: str) -> str:
        """What a record refers to, such as a call's `request_ref` or a step's `error_ref`."""
        return self._transcript.text(ref)

    def _note(self, took: list[Edge]) -> None:
        graph = self._simulation.flow.graph
        ways = ((node.name, *way) for node in graph.nodes.values() for way in node.ways_out())
        plugin.note(f"{graph.name} v{graph.version}", ways, (edge[:3] for edge in took))


class Thread(View[S]):
    """Where several branches wait, `at` (a node) and `item` (of a map) say which one is meant."""

    def __init__(self, simulation: Simulation, *, spot_check: bool) -> None:
        super().__init__(simulation)
        self._flow, self._spot_check = simulation.flow, spot_check

    def _start(self, inputs: Mapping[str, object], by: str) -> Self:
        return self._then_run(lambda: self._simulation.start(encode_inputs(self._flow.fields, inputs), by=person(by)))

    @property
    def children(self) -> "list[Thread[Any]]":
        """The threads that it has called, oldest first."""
        return [Thread(child, spot_check=self._spot_check) for child in self._simulation.children.values()]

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
    def requests(self) -> list[Request]:
        """Those that are open."""
        opened = (request_of(branch).seq for branch in self._simulation.branches(Phase.REVIEW))
        return [
            Request(each.gate, each.role, self._transcript.text(each.title_ref) or None, each.quorum)
            for each in map(self._transcript.manifest, opened)
        ]

    @property
    def now(self) -> datetime:
        return self._simulation.root.store.now

    def approve(
        self,
        comment: str = "",
        *,
        by: str = "reviewer",
        at: Node | str = "",
        item: int | None = None,
        reject_items: Collection[int] = (),
        edit_items: Mapping[int, object] | None = None,
    ) -> Self:
        """At a `per_item` gate, items are named by position, from 0. An edit is a new item, or a dict of members."""
        branch, items = self._waiting(Phase.REVIEW, at, item), ItemChanges(reject_items, edit_items or {})
        return self._then_run(
            lambda: self._simulation.decide(branch, Outcome.APPROVED, by=person(by), comment=comment, items=items)
        )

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
        writes, in_branch = self._flow.graph.nodes[branch.node].writes, branch.path != patches.ROOT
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
        return self._act(lambda state: lifecycle.cancel(state, REASON, by=person("operator")))

    def retry(self) -> Self:
        return self._act(lambda state: lifecycle.retry(state, REASON, by=person("operator")))

    def raise_budget(self, budget: Budget) -> Self:
        return self._act(
            lambda state: lifecycle.raise_budget(state, budget, REASON, by=person("admin"), authenticated="test")
        )

    def patch(self, values: Mapping[str, object], *, at: Node | str = "", item: int | None = None) -> Self:
        """`values` are by field, or by a member such as "lines.0.sku". Inside a split, give `at` or `item`."""
        paths = [
            branch.path
            for branch in self._simulation.branches(*Phase)
            if _name(at) in ("", branch.node) and item in (None, *list(branch.state.items.values())[-1:])
        ]
        if not paths and (at or item is not None):
            raise AssertionError(f"No branch is there. The thread is {self.status}: {self.reason}")
        path, by = next(iter(paths), None), person("admin")
        return self._then_run(lambda: repairs.patch(self._simulation, values, REASON, path=path, by=by))

    def fork(
        self,
        from_step: int,
        values: Mapping[str, object] | None = None,
        *,
        flow: Flow[Any] | None = None,
        script: Script | None = None,
    ) -> "Thread[Any]":
        """A new thread that runs that step again, counted from 1. `flow` and `script` default to this thread's."""
        source, flow = self._simulation, flow or self._flow
        assert isinstance(source.executor, ScriptedExecutor)
        script = source.executor._given if script is None else script
        new = Simulation(ScriptedExecutor(flow, new_store(flow, now=self.now), script))
        new.store.estimator = source.store.estimator
        fork = Thread[Any](new, spot_check=self._spot_check)
        return fork._then_run(lambda: repairs.fork(source, new, from_step, values or {}, REASON, by=person("admin")))

    def move(self, flow: Flow[Any]) -> Self:
        """Go on under `flow`: a later version, or a change to this one that needs no new version."""

        def move() -> None:
            switch_flow(self._simulation, flow, by=person("admin"), reason=REASON)
            self._flow = flow

        return self._then_run(move)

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

    def _act(self, rule: Callable[[ThreadState], object]) -> Self:
        return self._then_run(lambda: self._simulation.act(rule))

    def _then_run(self, action: Callable[[], object]) -> Self:
        with kit_settings(spot_check=self._spot_check):
            self._simulation.store.now = self.now
            action()
            self._simulation.root.work()
        for each in self._simulation.root.tree():
            View(each)._note(each.transcript.edges())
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
    simulation.act(lambda state: effects.settle(state, branch.state.visit.held or 0, settlement))


def _name(node: Node | str) -> str:
    return node if isinstance(node, str) else node.name


def kit_settings(*, spot_check: bool = False) -> AbstractContextManager[None]:
    """Settings under which spot checks are not random and nothing is written to VIDIMA_HOME."""
    return overridden(spot_check_share=float(spot_check), workspaces=config().workspaces or _scratch())


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="vidima-testing-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def person(name: str) -> Actor:
    return Actor(f"user:{name}", name)
