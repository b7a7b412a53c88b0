"""The interface between the executor and a thread's storage. The database and simulations implement it."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from workflow.machine.chain import EventRecord
from workflow.machine.patches import StoredPatch
from workflow.machine.state import CallRecord, ThreadState
from workflow.machine.steps import Job
from workflow.signing.keys import Keyring

T = TypeVar("T")


class Store(Protocol):
    """The storage of one thread."""

    def change(self, rule: Callable[[ThreadState], T]) -> T:
        """Apply a rule and commit what it did, or nothing if it raises. The rule may be applied more than once."""

    def holding(self, job: Job) -> AbstractContextManager[None]:
        """Keep the job's lease while its code runs, up to its timeout."""

    def patches(self, place: str) -> list[StoredPatch]:
        """At least every patch that the visit at `place` sees."""

    def blob(self, digest: str) -> bytes:
        """Raises `Unverified` if it is missing or altered."""

    def calls_of(self, steps: Collection[int]) -> list[CallRecord]: ...

    def nodes_of(self, steps: Collection[int]) -> dict[int, str]: ...

    def calls_at(self, place: str) -> list[CallRecord]:
        """The calls of every attempt at a visit, oldest first."""

    def events(self, kinds: Collection[str]) -> list[EventRecord]: ...

    def keys(self) -> Keyring: ...
