"""A performer whose calls are answered from elsewhere, and which can stop the whole simulation."""

from collections.abc import Iterable
from typing import Any, NoReturn

from workflow.definition.codec import Stored
from workflow.definition.fields import Append, Patch, Write
from workflow.definition.flow import Flow
from workflow.errors import Interruption, StateError
from workflow.rules.jobs import Job, Result
from workflow.rules.patches import Change, Verb
from workflow.running.performer import Performer
from workflow.simulation.store import MemoryStore


class _Halted(Interruption):
    pass


class SimulatedPerformer(Performer):
    store: MemoryStore
    job: Job  # the one in hand

    def __init__(self, flow: Flow[Any], store: MemoryStore) -> None:
        super().__init__(flow, store)
        self._halted_by: Exception | None = None

    def perform(self, job: Job) -> Result:
        self.job, self._halted_by = job, None
        try:
            return super().perform(job)
        finally:
            if self._halted_by:
                raise self._halted_by from self._halted_by.__cause__

    def halt(self, error: Exception) -> NoReturn:
        """Raise `error` out of the simulation. Neither the node's handlers nor the engine's retries get to see it."""
        self._halted_by = error
        raise _Halted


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
