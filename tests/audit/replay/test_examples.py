"""Every sample of the demo, with its loops, agent's turns and workspaces, replays alike and passes as a case."""

from importlib import import_module

import pytest

from tests.harness import Handle, work
from vidima import start
from vidima.examples import demo
from vidima.examples.services import client

pytestmark = pytest.mark.sqlite


@pytest.mark.parametrize(
    ("example", "samples"), list(zip(demo.FLOWS[:3], (demo.TICKETS, demo.DISPUTES, demo.RELEASES), strict=True))
)
def test_the_samples_replay_alike_and_pass_as_cases(vidima, service, example, samples):
    flow = import_module(example).flow
    threads = []
    for sample in samples:
        threads.append(thread := Handle(start(flow, sample.values, budget=sample.budget)))
        work()
        if thread.requests():
            thread.decide(sample.outcome or "approved", comment=sample.comment or "As it should be.")
    ledgers = client.ledgers()
    replayed = vidima("replay", "--flow", flow.name)
    assert replayed.stdout == f"{len(threads)} of {len(threads)} threads replay alike.\n"
    assert vidima("case", "add", *(thread.id for thread in threads)).exit_code == 0
    for options in ([], ["--live"]):
        evaluated = vidima("eval", flow.name, *options)
        assert (evaluated.exit_code, "judged at" in evaluated.stdout) == (0, False), evaluated.stdout
    assert client.ledgers() == ledgers
