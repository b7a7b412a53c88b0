"""Calls to live models, under a run's spending cap."""

import threading
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from workflow.calls.models import Model
from workflow.calls.outgoing import CallFailed, Outgoing
from workflow.calls.prompts import Prompt
from workflow.definition.flow import Flow
from workflow.errors import BadReply
from workflow.money import usd_text
from workflow.rules.records import BranchRecord
from workflow.rules.spending import Reply, Request
from workflow.rules.words import CallStatus
from workflow.simulation.models import FREE, named
from workflow.simulation.performer import SimulatedPerformer
from workflow.simulation.simulation import Simulation
from workflow.simulation.store import MemoryStore

LONGEST_PAUSE_SECONDS = 60
UNNAMED = "(unnamed)"


class DidNotRun(Exception):
    """There is nothing to judge. That is an error, and never a pass."""


class Purse:
    """A call reserves its worst case, so the cap is never passed. The first that does not fit ends the run."""

    def __init__(self, cap_nanos: int) -> None:
        self.cap_nanos, self.spent_nanos = cap_nanos, 0
        self.closed_because = ""
        self._counting = threading.Lock()

    def reserve(self, request: Request) -> bool:
        with self._counting:
            if request.worst_nanos is None:
                self.closed_because = (
                    f"{request.model} has no known price, which the spending cap needs; "
                    "give it `price=` or set VIDIMA_MODEL_PRICE"
                )
            elif self.spent_nanos + request.worst_nanos > self.cap_nanos:
                self.closed_because = f"the next call could pass the run's spending cap of ${usd_text(self.cap_nanos)}"
            elif not self.closed_because:
                self.spent_nanos += request.worst_nanos
            return not self.closed_because

    def settle(self, request: Request, reply: Reply) -> None:
        if reply.status != CallStatus.LOST and reply.cost_nanos is not None:
            with self._counting:
                self.spent_nanos += reply.cost_nanos - (request.worst_nanos or 0)


class LivePerformer(SimulatedPerformer):
    def __init__(self, flow: Flow[Any], store: MemoryStore, purse: Purse, prompts: Mapping[str, Prompt]) -> None:
        """`prompts` take the place of the flow's own of the same names."""
        super().__init__(flow, store)
        self.purse, self.prompts = purse, prompts
        self.unanswered: dict[tuple[str, str], str] = {}  # by place and prompt, an error that no retry got past

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        model = named(model, UNNAMED, FREE)  # so that `send` is reached, and the lack is an error and no outcome
        if other := self.prompts.get(prompt.name):
            prompt = Prompt(prompt.name, other.template, version=other.version, system=other.system or prompt.system)
        return prompt, model

    def send(self, outgoing: Outgoing[Any]) -> Reply:
        request = outgoing.request
        if request.model == UNNAMED:
            self.halt(DidNotRun("no model is named; set VIDIMA_MODEL, or pass `model=`"))
        if not self.purse.reserve(request):
            self.halt(DidNotRun(self.purse.closed_because))
        self.unanswered.pop((self.job.place, request.name), None)
        try:
            reply = outgoing.send()
        except CallFailed as failure:
            self.purse.settle(request, failure.reply)
            if not isinstance(failure.error, BadReply):  # a poor reply is the model's answer, and is judged
                problem = ": ".join(filter(None, [failure.reply.reason, failure.reply.error]))
                self.unanswered[self.job.place, request.name] = f"the call to {request.model} failed: {problem}"
            raise
        self.purse.settle(request, reply)
        return reply


class LiveSimulation(Simulation):
    performer: LivePerformer

    def work(self) -> None:
        super().work()
        for problem in self.performer.unanswered.values():
            raise DidNotRun(problem)

    def back_off(self, branch: BranchRecord, until: datetime) -> None:
        if self.performer.unanswered:  # a provider that is busy needs the time to be real
            time.sleep(min((until - self.store.now).total_seconds(), LONGEST_PAUSE_SECONDS))
        super().back_off(branch, until)
