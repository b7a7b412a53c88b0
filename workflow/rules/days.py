"""What the threads of one flow spend together in a day. Flows with no daily budget never come here."""

from typing import NamedTuple, Protocol


class DayTotal(NamedTuple):
    day: str  # in UTC, as 2026-01-31
    spent_nanos: int = 0
    reserved_nanos: int = 0


class DayLedger(Protocol):
    def read(self, day: str) -> DayTotal: ...

    def lock(self, day: str) -> DayTotal:
        """No other thread of the flow reserves until this change has committed."""
