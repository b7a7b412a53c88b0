"""What the engine needs of the pauses that all workers share. `workflow/store/outages.py` keeps them."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple, Protocol

from workflow.config import config

MAX_PROBE_SECONDS = 15


class Turn(NamedTuple):
    """When a branch that waits for a provider may look again."""

    at: datetime
    endpoint: str


class Outages(Protocol):
    """An endpoint is one model at one address. See `workflow/calls/endpoints.py`."""

    def admit(self, endpoint: str) -> bool:
        """Whether a call may be sent now. After a pause, that uses one of the endpoint's permits."""

    def refused(self, endpoint: str, reason: str, *, retry_after: float) -> bool:
        """Pause the endpoint. Returns False if it has been failing for too long to wait for."""

    def answered(self, endpoint: str, *, took: float) -> None:
        """Report a call that was sent `took` seconds ago."""

    def next_turn(self, endpoints: Collection[str]) -> Turn | None:
        """Join the queue for the endpoint that may be tried first. None if the branch may start now."""


def probe_interval(failing_seconds: float) -> float:
    """As long as the failure has lasted so far, so that the interval doubles."""
    return min(max(failing_seconds, config().backoff_seconds), MAX_PROBE_SECONDS)
