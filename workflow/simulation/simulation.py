"""Runs one thread in memory, with this process as its worker and its sweeper."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import count
from operator import sub
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar
from uuid import UUID, uuid4

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fido2 import cbor
from fido2.cose import EdDSA
from fido2.utils import sha256, websafe_encode
from fido2.webauthn import AuthenticatorData, CollectedClientData

from workflow.calls.models import Model
from workflow.calls.prices import Price
from workflow.config import overridden
from workflow.definition.codec import Stored
from workflow.definition.graph import Change, Graph, Verb
from workflow.definition.state import Append, Patch, Write
from workflow.definition.stored_json import Json, plain
from workflow.definition.values import Budget
from workflow.errors import Interruption, StateError
from workflow.machine import decisions, effects, lifecycle, messages
from workflow.machine.attempts import claim, expire_due
from workflow.machine.blobs import SALT_BYTES
from workflow.machine.chain import EventRecord
from workflow.machine.decisions import DecisionInput
from workflow.machine.enums import PROGRAM, WORKER, Actor, JobKind, Outcome, Phase
from workflow.machine.gates import request_of
from workflow.machine.items import ItemChanges
from workflow.machine.patches import fold_before, pack
from workflow.machine.reasons import Code
from workflow.machine.state import BranchRecord, NewChild, SharedBudget, ThreadRecord, ThreadState, Use
from workflow.machine.steps import Failed, Fault, Job, Result, Worker
from workflow.runtime.children import FlowCall
from workflow.runtime.executor import Executor, drive, worker_for
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import Given, Key, deliver_once
from workflow.runtime.items import for_decision
from workflow.signing.passkeys import PASSKEY, Assertion, challenge_for
from workflow.simulation.store import MemoryStore
from workflow.workspaces import Repository

FREE = Price(input="0", output="0")

_PASSKEY_SITE = "simulation.invalid"

T = TypeVar("T")


def new_store(
    flow: Flow[Any], *, id: UUID | None = None, now: datetime | None = None, graph: Graph | None = None
) -> MemoryStore:
    """The store of a thread that has not started. `graph` is the wiring to follow in place of the flow's own."""
    thread = ThreadRecord.new(id or uuid4(), flow.graph, PROGRAM, now or datetime.now(UTC))
    return MemoryStore(graph or flow.graph, thread)


class _Halted(Interruption):
    pass


class SimulatedExecutor(Executor):
    """An executor that can stop the whole simulation. Subclasses decide how calls are answered."""

    store: MemoryStore
    job: Job  # the current job
    result: Result  # of the last job

    def __init__(self, flow: Flow[Any], store: MemoryStore) -> None:
        super().__init__(flow, store)
        self._halted_by: Exception | None = None
        self.reason_to_hold: Callable[[MemoryStore, Job], str | None] = lambda *_: None  # replaced by a fork

    def perform(self, job: Job) -> Result:
        self.job, self._halted_by = job, None
        if job.node.is_effect and job.task == JobKind.ATTEMPT and (reason := self.reason_to_hold(self.store, job)):
            self.store.change(lambda state: effects.hold(state, state.branches[job.path], reason, by=WORKER))
            return Failed(Fault.CRASH, Code.LEASE_REVOKED())
        try:
            self.result = super().perform(job)
            return self.result
        finally:
            if self._halted_by:
                raise self._halted_by from self._halted_by.__cause__

    def for_child(self, flow: Flow[Any], store: MemoryStore) -> Self:
        """An executor that answers a child's calls as this one answers its own."""
        child = copy(self)
        child.flow, child.store = flow, store
        store.estimator = self.store.estimator
        child.forget()
        return child

    def halt(self, error: Exception) -> NoReturn:
        """Raise `error` out of the simulation. Neither the node's handlers nor the engine's retries see it."""
        self._halted_by = error
        raise _Halted


class Simulation:
    def __init__(self, executor: SimulatedExecutor, parent: "Simulation | None" = None) -> None:
        self.parent, self.children = parent, dict[UUID, Simulation]()
        self.root: Simulation = parent.root if parent else self
        self.executor, self.flow, self.store = executor, executor.flow, executor.store
        self.transcript = self.store.transcript
        self._workers = count(1)
        self.family = [self]  # with its source and its forks
        self.earlier_flows: dict[str, Flow[Any]] = {}  # by fingerprint, those that it was moved from
        if parent or self.store.graph.has_calls:
            self.store.shared_budgets = _TreeBudgets(self)

    def tree(self) -> list["Simulation"]:
        """This thread and those below it, each before its children."""
        return [self, *(each for child in self.children.values() for each in child.tree())]

    def spent(self) -> Use:
        """By this thread and those below it."""
        return Use().plus(*(Use.of(each.transcript.thread) for each in self.tree()))

    def act(self, rule: Callable[[ThreadState], T]) -> T:
        """Apply what a person or another program does to the thread."""
        return self.store.change(rule)

    def act_on(self, branch: BranchRecord, rule: Callable[[ThreadState, BranchRecord], object]) -> None:
        """As `act`, with the changeable copy of the branch."""

        def on_copy(state: ThreadState) -> None:
            changeable = state.branch(branch.path)
            assert changeable
            rule(state, changeable)

        self.act(on_copy)

    def start(self, inputs: Iterable[Change], *, by: Actor = PROGRAM, budget: Budget | None = None) -> None:
        inputs = list(inputs)

        def start(state: ThreadState) -> None:
            state.thread.started_by, state.thread.started_by_name = by.id, by.name
            state.thread.facts = {
                name: plain(value) for _, name, value in inputs if name in self.flow.facts and value is not None
            }
            lifecycle.start(state, pack(inputs), budget or self.flow.budget, by=by)

        self.act(start)

    def branches(self, *phases: Phase) -> list[BranchRecord]:
        return self.store.in_phase(*phases)

    def claim(self, branch: BranchRecord) -> tuple[Worker, Job | None]:
        """Take a ready branch as a new worker, once its back-off is over."""
        if branch.due_at and branch.due_at > self.store.now:
            self.back_off(branch, branch.due_at)
        worker = worker_for(self.executor, f"simulation:{next(self._workers)}")
        return worker, self.store.change(lambda state: claim(state, worker, prefer=branch.path))

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        self.store.now = until

    def step(self, branch: BranchRecord) -> None:
        drive(self.executor, *self.claim(branch), may_go_on=lambda: False)

    def work(self) -> None:
        """Run until the thread and all that it is linked to wait or end."""
        while sum(each._take_turn() for each in self.root.tree()):
            continue

    def _take_turn(self) -> bool:
        """Branches take turns in their declared order. Returns whether there was anything to do."""
        has_work = bool(self.store.outgoing or self.branches(Phase.READY))
        self.store.now = max(self.store.now, self.root.store.now)
        self._run_branches()
        self.root.store.now = self.store.now
        while self.store.outgoing:
            self.send_oldest()
        return has_work

    def send_oldest(self) -> None:
        """Start a child, or deliver a message. It is removed afterwards, so a simulated crash does not lose it."""
        sent = self.store.outgoing[0]
        if isinstance(sent, NewChild):
            self._start_child(sent)
        else:
            self._deliver(sent)
        self.store.outgoing.popleft()

    def _start_child(self, new: NewChild) -> None:
        node, thread = self.flow.nodes[new.link["node"]], new.thread
        assert isinstance(node, FlowCall)
        if thread.id not in self.children:
            executor = self.executor.for_child(node.flow, MemoryStore(new.graph, thread))
            self.children[thread.id] = Simulation(executor, self)
        child = self.children[thread.id]
        self.store.child_states[thread.id] = lambda: child.flow.state(child.transcript.values())
        if not child.transcript.events:
            child.store.change(partial(messages.start_child, child=new))

    def _deliver(self, event: EventRecord) -> None:
        if messages.is_for_parent(event):
            assert self.parent
            sender = messages.Sender(self.transcript.thread, self.transcript.events[0], self.spent())
            to, rule = self.parent, partial(messages.receive_from_child, event=event, sender=sender)
        else:
            to, rule = self.children[UUID(event.data["child"])], partial(messages.receive_from_parent, event=event)
        to.store.now = self.store.now
        to.store.change(rule)

    def _run_branches(self) -> None:
        while ready := self.branches(Phase.READY):
            first = min(ready, key=lambda branch: max(branch.due_at or self.store.now, self.store.now))
            drive(self.executor, *self.claim(first), may_go_on=lambda: True)

    def pass_time(self, until: datetime) -> None:
        """Advance the clock, and handle each deadline before `until` in order."""
        clock = self.root.store
        while due := [(at, each) for each in self.root.tree() for at in each._deadlines() if at <= until]:
            at, first = min(due, key=lambda pair: pair[0])
            clock.now = first.store.now = max(clock.now, at)
            first.act(expire_due)
            self.root.work()
        for each in self.root.tree():
            each.store.now = max(clock.now, until)

    def _deadlines(self) -> list[datetime]:
        return [each.due_at for each in self.branches(Phase.REVIEW, Phase.WAITING) if each.due_at]

    def decide(
        self,
        branch: BranchRecord,
        outcome: Outcome,
        *,
        by: Actor,
        comment: str = "",
        edit: Any = None,
        items: ItemChanges | None = None,
    ) -> None:
        """`edit` is the new subject as a JSON value. `items` are as a person gives them, and are checked here."""
        request, transcript, subject = request_of(branch), self.transcript, None
        if items:
            manifest = transcript.manifest(request.seq)
            subject = transcript.json(manifest.subject.ref)
            items = for_decision(
                self.flow, manifest, subject, items, lambda: fold_before(branch.place, transcript.patches()).values
            )
        decision_input = DecisionInput(
            by=by,
            authenticated="simulation",
            outcome=outcome,
            manifest_digest=request.digest,
            comment=comment,
            edit=edit,
            items=items or ItemChanges(),
        )
        if request.passkey or self.flow.graph.gate(branch.node).passkey:
            decision_input = _with_passkey(decision_input, transcript.thread.id, subject)
        self.act(partial(decisions.decide, opened=request.seq, decision_input=decision_input))

    def send(self, wait: str, value: object, *, key: str | None = None) -> None:
        (into,) = self.flow.graph.nodes[wait].writes
        given = Given({into: self.flow.fields[into]}, {into: value})
        known = None if key is None else Key(key, secret=b"")  # nothing of a simulation is stored
        self.act(lambda state: deliver_once(state, wait, given, known, self.store.blob, by=PROGRAM))


class _TreeBudgets:
    """The threads of a simulation take turns, so none has a reservation open while another runs."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def read(self, *, lock: bool) -> list[SharedBudget]:
        own = Use.of(self._simulation.transcript.thread)
        found: list[SharedBudget] = []
        owner: Simulation | None = self._simulation
        while owner:
            if {*(limits := owner.transcript.thread.limits)} != {None}:
                found.append(SharedBudget(limits, Use(*map(sub, owner.spent(), own))))
            owner = owner.parent
        return found


@contextmanager
def scratch_workspace(thread_id: UUID) -> Iterator[None]:
    """Give nodes a temporary copy of the thread's repository, since recorded tool calls refer to its files."""
    real = Repository(thread_id)
    with tempfile.TemporaryDirectory(prefix="vidima-") as scratch, overridden(workspaces=Path(scratch)):
        real.copy_to(Repository(thread_id))
        yield


def named(model: Model, name: str, price: Price | None) -> Model:
    """`model`, or if it is the default and VIDIMA_MODEL is not set, one like it with this name and price."""
    settings: dict[str, Any] = {**model.settings, "max_tokens": model.given_max_tokens}
    return model if model.has_name else Model(name, price=price, **settings)


def typed_patch(flow: Flow[Any], changes: Iterable[Change]) -> Patch:
    """Stored changes, as the patch that their node returned."""
    writes = []
    for verb, name, value in changes:
        if name not in flow.fields:
            raise StateError(f"its recorded result writes `{name}`, which is not a field of the flow")
        field = flow.fields[name]
        writes.append(Write(field, Verb(verb), field.codec.decode(value if isinstance(field, Append) else [value])))
    return Patch(*writes)


def recorded_patch(flow: Flow[Any], changes: Iterable[Change]) -> Patch:
    """Stored changes, for a node to return in place of running. Their values are not validated again."""
    writes = typed_patch(flow, changes)._writes
    return Patch(*(Write(field, verb, list(map(Stored, field.codec.store(values)))) for field, verb, values in writes))


def _with_passkey(decision_input: DecisionInput, thread_id: UUID, subject: Json) -> DecisionInput:
    """Sign the decision with a software passkey, so that the gate's real checks run."""
    salt = os.urandom(SALT_BYTES)
    key = Ed25519PrivateKey.generate()
    intent: dict[str, Any] = {
        "chain": str(thread_id),
        "manifest": decision_input.manifest_digest,
        "outcome": decision_input.outcome,
        "actor": decision_input.by.id,
        "comment_ref": sha256(salt + decision_input.comment.encode()).hex() if decision_input.comment.strip() else None,
    }
    if decision_input.items:
        intent["items"], _ = decision_input.items.claim(thread_id, subject, salt)
    client = CollectedClientData.create(
        CollectedClientData.TYPE.GET, challenge_for(intent, ""), f"https://{_PASSKEY_SITE}"
    )
    device = AuthenticatorData.create(
        sha256(_PASSKEY_SITE.encode()), AuthenticatorData.FLAG.UP | AuthenticatorData.FLAG.UV, 0
    )
    public_key = EdDSA.from_cryptography_key(key.public_key())  # type: ignore[no-untyped-call]
    assertion = Assertion(
        prepared_at="",
        enrolled=0,
        rp_id=_PASSKEY_SITE,
        credential_id="",
        public_key=websafe_encode(cbor.encode(public_key)),
        authenticator_data=websafe_encode(device),
        client_data=websafe_encode(client),
        signature=websafe_encode(key.sign(device + client.hash)),
    )
    claims = {PASSKEY: assertion.model_dump(), "signed_in": decision_input.authenticated}
    return replace(decision_input, authenticated=PASSKEY, comment_salt=salt, claims=claims)
