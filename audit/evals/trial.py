"""One run of one case."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from audit.evals.case import Case, Decision
from audit.evals.live import DidNotRun, LiveSimulation, Purse
from audit.evals.performer import CasePerformer
from workflow.calls.prompts import Prompt
from workflow.definition.editing import edited_subject
from workflow.definition.encoding import encode_inputs
from workflow.definition.flow import Flow
from workflow.definition.stored_json import plain
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.money import from_nanos
from workflow.rules import gates, waits
from workflow.rules.actors import Actor
from workflow.rules.records import BranchRecord
from workflow.rules.words import Outcome, Phase
from workflow.simulation.simulation import new_store
from workflow.simulation.transcript import Transcript
from workflow.simulation.workspaces import scratch_workspace


@dataclass(frozen=True)
class Stop:
    """A gate at which the case has a decision, but for another draft."""

    gate: str
    subject: Any
    decision: Decision


@dataclass(frozen=True)
class Trial:
    """What a check is given."""

    case: Case
    flow: Flow[Any]
    transcript: Transcript
    stop: Stop | None

    @property
    def status(self) -> str:
        return str(self.transcript.thread.status)

    @cached_property
    def path(self) -> list[str]:
        return self.transcript.path()

    @cached_property
    def values(self) -> dict[str, Any]:
        """The state, as JSON values."""
        values: dict[str, Any] = plain(self.transcript.values())
        return values

    @property
    def state(self) -> Any:
        """The state, with the flow's own types."""
        return self.flow.state(self.transcript.values())

    @property
    def usd(self) -> Decimal | None:
        thread = self.transcript.thread
        return None if thread.unpriced_calls else from_nanos(thread.cost_nanos)


def try_case(flow: Flow[Any], case: Case, purse: Purse, *, live: bool, prompts: Mapping[str, Prompt]) -> Trial:
    """Raises `DidNotRun`. The id is the same each time, and so is whatever nodes and spot checks draw from it."""
    id = case.thread or uuid5(NAMESPACE_OID, case.name)
    player = _Player(CasePerformer(flow, new_store(flow, id=id), case, purse, prompts, live=live), case)
    try:
        with scratch_workspace(id):
            player.play()
    except Refused as refusal:
        raise DidNotRun(f"the case does not fit the flow: {refusal}") from None
    return Trial(case, flow, player.transcript, player.stop())


class _Player(LiveSimulation):
    def __init__(self, performer: CasePerformer, case: Case) -> None:
        super().__init__(performer)
        self.case = case
        self._decisions = list(case.decisions)
        self._arrivals = list(case.arrivals)

    def play(self) -> None:
        budget = Budget(**self.case.budget.model_dump()) if self.case.budget else None
        self.start(encode_inputs(self.flow.fields, self.case.input), budget=budget)
        self.work()
        while self._move_one_branch():
            self.work()

    def stop(self) -> Stop | None:
        for branch in self.branches(Phase.REVIEW):
            if decision := next((each for each in self._decisions if each.gate == branch.node), None):
                return Stop(branch.node, plain(self._shown(branch)[0]), decision)
        return None

    def _move_one_branch(self) -> bool:
        """False once the case has nothing for any branch that waits."""
        answered = any(map(self._answer, self.branches(Phase.REVIEW)))
        return answered or any(map(self._arrive, self.branches(Phase.WAITING)))

    def _shown(self, branch: BranchRecord) -> tuple[Any, bool]:
        manifest = self.transcript.manifest(gates.request_of(branch).seq)
        return self.transcript.json(manifest.subject.ref), manifest.against_policy

    def _answer(self, branch: BranchRecord) -> bool:
        subject, against_policy = self._shown(branch)
        for_it = (each for each in self._decisions if each.is_for(plain(subject), against_policy=against_policy))
        if (decision := next((each for each in for_it if each.gate == branch.node), None)) is None:
            return False
        self._decisions.remove(decision)
        if decision.outcome == Outcome.EXPIRED:
            self.act_on(branch, gates.expire)
            return True
        quorum = gates.request_of(branch).quorum
        is_edit = decision.outcome == Outcome.EDITED
        edit = edited_subject(self.flow, branch.node, subject, plain(decision.edit)) if is_edit else None
        for name in decision.by[: quorum if decision.outcome == Outcome.APPROVED else 1]:
            by = Actor(f"user:{len(self.transcript.events)}", name)
            self.decide(branch, decision.outcome, by=by, comment=decision.comment, edit=edit)
        return True

    def _arrive(self, branch: BranchRecord) -> bool:
        if (arrival := next((each for each in self._arrivals if each.wait == branch.node), None)) is None:
            return False
        self._arrivals.remove(arrival)
        if arrival.timed_out or not self.flow.graph.nodes[branch.node].takes_values:
            self.act_on(branch, waits.reach_deadline)
        else:
            self.send(branch.node, arrival.value)
        return True
