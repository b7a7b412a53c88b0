"""The interface between the executor and a thread's storage. The database and simulations implement it."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar
from uuid import UUID

from workflow.definition.graph import Graph
from workflow.definition.state import State
from workflow.machine.chain import EventRecord
from workflow.machine.estimates import Estimate, Signals
from workflow.machine.outages import Outages
from workflow.machine.patches import PatchRef
from workflow.machine.state import CallRecord, ThreadState
from workflow.machine.steps import Job
from workflow.runtime.cache import StateCache
from workflow.signing.keys import Keyring

T = TypeVar("T")


class Store(Protocol):
    """The storage of one thread."""

    cache: StateCache

    @property
    def outages(self) -> Outages | None: ...

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        """Apply a rule and commit what it did, or nothing if it raises. The rule may be applied more than once."""

    def holding(self, job: Job) -> AbstractContextManager[None]:
        """Keep the job's lease while its code runs, up to its timeout."""

    def patches_by(self, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
        """The patches of these nodes, newest first, from the step numbered `up_to` back."""

    def patches_at(self, places: Collection[str]) -> list[PatchRef]:
        """The completed steps at these places, with a patch or without."""

    def patches_under(self, place: str) -> list[PatchRef]:
        """The completed steps of the branches that the visit at `place` split into."""

    def blobs(self, digests: Collection[str]) -> dict[str, bytes]:
        """Raises `Unverified` if any is missing or altered."""

    def blob(self, digest: str) -> bytes:
        """Raises `Unverified` if it is missing or altered."""

    def snapshot(self, field: str) -> bytes | None:
        """What `save_snapshot` was last given, unless it has been dropped or altered."""

    def save_snapshot(self, field: str, body: bytes) -> None: ...

    def write_chunk(self, call: int, piece: int, body: bytes) -> None:
        """Store a part of a call's text for those who follow the thread. It is no part of the record."""

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]: ...

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]: ...

    def calls_at(self, place: str) -> list[CallRecord]:
        """The calls of every attempt at a visit, oldest first."""

    def events(self, kinds: Collection[str]) -> list[EventRecord]: ...

    def events_at(self, seqs: Collection[int]) -> list[EventRecord]: ...

    def starts_with_approval(self, opened: int, *, after: int) -> list[EventRecord]:
        """At least each `step.started` event past seq `after` that has the request `opened` among its approvals."""

    def register(self, graph: Graph) -> None:
        """Store the definition of a flow that this thread is about to call."""

    def child_state(self, child: UUID, flow: Any) -> State:
        """The state of a completed child, with the types of the version that it ran."""

    def estimate(self, flow: str, gate: str, signals: Signals) -> Estimate:
        """By the gate's newest fit, if it has one."""

    def keys(self) -> Keyring: ...

    def keyed_hash(self, text: str) -> str:
        """The same on every machine, and of no use for guessing the text without the installation's secret."""
