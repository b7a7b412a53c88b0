"""What a test can read of a thread."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, TypeVar

from vidima.testing import edges
from workflow.definition.state import State
from workflow.money import from_nanos
from workflow.rules.patches import unpack
from workflow.rules.records import CallRecord, EventRecord, StepRecord
from workflow.simulation.simulation import Simulation
from workflow.simulation.transcript import Edge

S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class Cost:
    usd: Decimal | None  # None where a price is unknown
    model_input_tokens: int
    model_output_tokens: int
    tool_calls: int


class View(Generic[S]):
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
        return self._transcript.thread.reason

    @property
    def outcome(self) -> str | None:
        """How its last gate ended: "approved", "rejected" or "expired"."""
        return self._transcript.thread.outcome

    @property
    def unread(self) -> list[tuple[str, Any]]:
        """Each value that was sent and that no wait has taken, after the name of its wait. Oldest first."""
        flow, store = self._simulation.flow, self._simulation.store
        kept = [each for wait in flow.graph.nodes for each in store.deliveries(wait) if each.step is None]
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
        return list(self._transcript.steps.values())

    @property
    def calls(self) -> list[CallRecord]:
        return list(self._transcript.calls.values())

    @property
    def events(self) -> list[EventRecord]:
        return list(self._transcript.events)

    def content(self, ref: str) -> str:
        """What a record refers to, such as a call's `request_ref` or a step's `error_ref`."""
        return self._transcript.text(ref)

    def _note(self, took: list[Edge]) -> None:
        graph = self._simulation.flow.graph
        ways = ((node.name, *way) for node in graph.nodes.values() for way in node.ways_out())
        edges.note(f"{graph.name} v{graph.version}", ways, (edge[:3] for edge in took))
