"""Three levels of threads, with steps, messages and people's actions in a random order."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import product

import pytest

from audit.replay import replay
from audit.verifier.history import ThreadHistory
from tests.workflow.children.trips import Tour, trips
from vidima import CANCEL, END, FAIL, START, Flow, NotPerformed
from vidima.testing.script import ScriptedExecutor
from vidima.testing.thread import kit_settings, person, settle
from workflow.definition.state import encode_inputs
from workflow.errors import Refused
from workflow.machine import lifecycle
from workflow.machine.enums import ENDED, Answer, Outcome, Phase
from workflow.runtime.executor import drive
from workflow.simulation.simulation import Simulation, new_store

OTTO = person("otto")


def holidays(trip):
    flow = Flow("holidays", Tour)
    call = flow.call("trip", trip, inputs=lambda state, ctx: {"city": ctx.item(Tour.cities)})
    confirm = flow.gate("confirm", subject=Tour.cities)
    flow.map(START, over=Tour.cities, to=call, join=confirm)
    flow.chain(call, confirm)
    flow.outcomes(confirm, approved=END, rejected=FAIL)
    return flow


def act(thread, rule):
    with suppress(Refused):
        thread.act(partial(rule, reason="because", by=OTTO))


def possible(root, claimed, chance, approvals):
    def perform(job):
        claimed.remove(job)
        drive(job[0].executor, *job[1:], may_go_on=lambda: False)

    yield from (partial(perform, job) for job in claimed)
    for thread in root.tree():
        if thread.store.outgoing:
            yield thread.send_oldest
        for branch in thread.branches(Phase.READY):
            yield lambda thread=thread, branch=branch: claimed.append((thread, *thread.claim(branch)))
        for branch in thread.branches(Phase.REVIEW):
            outcome = Outcome.APPROVED if chance.random() < approvals else Outcome.REJECTED
            yield partial(thread.decide, branch, outcome, by=person("ada"), comment="seen")
        for branch in thread.branches(Phase.RECONCILE):
            yield partial(settle, thread, branch, Answer.RUN_AGAIN, [])


@pytest.mark.parametrize(("seed", "rejected"), [*product([*range(10), 187], [FAIL]), *product(range(4), [CANCEL])])
def test_every_effect_happens_at_most_once_and_is_undone_exactly_once(seed, rejected):
    chance, trip, claimed = random.Random(seed), trips(child_gate=True, fallback=seed % 2, rejected=rejected), []
    trip.faults |= {node: [NotPerformed("no")] * chance.choice([0, 0, 1, 2]) for node in ("check", "pay", "unbook")}
    flow, approvals = holidays(trip.flow), 0.5 if rejected is CANCEL else 0.9
    root = Simulation(ScriptedExecutor(flow, new_store(flow), {}))
    with kit_settings():
        root.start(encode_inputs(flow.fields, {"cities": ["a", "b"]}))
        root.step(*root.branches(Phase.READY))  # counts the items
        for _ in range(chance.randrange(10, 110)):
            if (actions := list(possible(root, claimed, chance, approvals))) and chance.random() < 0.9:
                chance.choice(actions)()
            else:
                act(chance.choice(root.tree()), lifecycle.cancel if chance.random() < 0.1 else lifecycle.retry)
        act(root, lifecycle.cancel)
        while actions := list(possible(root, claimed, chance, approvals)):
            chance.choice(actions)()

    did, top = Counter(trip.did), root.transcript.thread
    assert all(each.transcript.thread.status in ENDED for each in root.tree())
    assert did["book a"] <= 1
    if top.status != "completed":
        done = [did[name] for name in ("book a", "book b", "pay", "hold")]
        assert [did[name] for name in ("unbook a 12", "unbook b 12", "refund", "release")] == done
    for thread in root.tree():
        history = ThreadHistory(thread.transcript.thread.id, thread.store.keys().trusted, thread.flow.graph)
        for event in thread.transcript.events:
            history.add(event)
        assert replay(thread.transcript, thread.flow).difference is None
