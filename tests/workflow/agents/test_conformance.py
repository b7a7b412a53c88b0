"""pydantic-ai's conformance suite for durable engines. docs/agents.md names the case that does not apply."""

import asyncio
from dataclasses import dataclass, field

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from tests.workflow.agents.desk import Job
from vidima import END, START, Agent, Flow
from vidima.testing.thread import kit_settings, person
from workflow.agents.pydantic_ai.durability import VidimaDurability
from workflow.calls.model_call import Prompt
from workflow.machine.enums import Outcome, Phase
from workflow.simulation.recordings import Recordings, recorded
from workflow.simulation.simulation import SimulatedExecutor, Simulation, new_store


class Recovering(SimulatedExecutor):
    """Takes the first calls from an earlier thread's record, and makes the others."""

    def __init__(self, flow, earlier, kept):
        super().__init__(flow, new_store(flow, id=earlier and earlier.thread.id))
        calls = list(earlier.calls.values())[:kept] if earlier else []
        self.recordings = Recordings(recorded(earlier, call) for call in calls)

    def send(self, call):
        if len(self.store.transcript.calls) <= len(self.recordings.calls):
            return self.recordings.take(call.request).answer()
        return call.send()


@dataclass
class Engine:
    """No tool is classed, so each call stops at a gate, after which the run is rebuilt from the thread's state."""

    name = "Vidima"
    records: dict = field(default_factory=dict)

    def durability(self):
        return VidimaDurability()

    async def run(self, agent, prompt):
        flow = Flow("conformance", Job)
        task = Prompt("task", prompt, version="1")
        clerk = Agent(flow, "clerk", task, values=lambda job: {}, answer=Job.answer, pydantic_agent=agent)
        flow.chain(START, clerk.start)
        clerk.then(END)
        return await asyncio.to_thread(self._run, flow, None, None)

    async def recover(self, run, *, after=None):
        return await asyncio.to_thread(self._run, *self.records[run.id], after)

    def _run(self, flow, earlier, kept):
        simulation = Simulation(Recovering(flow, earlier, kept))
        with kit_settings():
            simulation.start([])
            simulation.work()
            while waiting := simulation.branches(Phase.REVIEW):
                simulation.decide(waiting[0], Outcome.APPROVED, by=person("reviewer"))
                simulation.work()
        transcript = simulation.transcript
        self.records.setdefault(id := str(transcript.thread.id), (flow, transcript))
        errors = [transcript.error(step) for step in transcript.steps.values()]
        output = transcript.values().get("answer") or RuntimeError(errors)
        calls = transcript.calls.values()
        done, failed = ([call.name for call in calls if (call.status == "completed") == ok] for ok in (True, False))
        return EngineRun(id, output, done, failed=failed)


@pytest.mark.sqlite
class TestVidima(DurableEngineSuite):
    @pytest.fixture
    def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine()

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    async def test_concurrent_units_keep_their_results(self, engine):
        """The suite skips this for an engine like ours. That is sound only while tool calls run one at a time."""
        spec = engine.durability().engine_spec
        assert spec.steps_identified_by_start_order and spec.sequential_tools_in_durable_context
