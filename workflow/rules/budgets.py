"""What a thread may still spend: its own ceilings, and its flow's for the day."""

from datetime import UTC
from typing import NamedTuple

from workflow.definition.values import Budget
from workflow.money import from_nanos
from workflow.rules.days import DayTotal
from workflow.rules.run import Run

TOOL = "tool"
_UNLIMITED = Budget()


class Left(NamedTuple):
    """None where there is no ceiling."""

    nanos: int | None
    tokens: int | None
    tool_calls: int | None
    nanos_today: int | None


def remaining(run: Run) -> Budget:
    """What is left once every call in flight has cost its worst."""
    thread = run.thread
    if {thread.budget_nanos, thread.budget_tokens, thread.budget_tool_calls, run.graph.daily_nanos} == {None}:
        return _UNLIMITED
    after = left(run, today(run), reserved=True)
    nanos = min((amount for amount in (after.nanos, after.nanos_today) if amount is not None), default=None)
    return Budget(usd=None if nanos is None else from_nanos(nanos), tokens=after.tokens, tool_calls=after.tool_calls)


def today(run: Run, *, lock: bool = False) -> DayTotal | None:
    """With what this change has added. None where no daily budget applies."""
    if run.graph.daily_nanos is None or run.days is None:
        return None
    day = run.now.astimezone(UTC).date().isoformat()
    parts = [run.days.lock(day) if lock else run.days.read(day), *(c for c in run.journal.day_charges if c.day == day)]
    return DayTotal(day, sum(part.spent_nanos for part in parts), sum(part.reserved_nanos for part in parts))


def left(run: Run, day: DayTotal | None, *, reserved: bool) -> Left:
    thread = run.thread
    ceilings = (thread.budget_nanos, thread.budget_tokens, thread.budget_tool_calls)
    calls = run.open_calls.values() if reserved and ceilings != (None, None, None) else ()
    used = (
        thread.cost_nanos + sum(call.reserved_nanos or 0 for call in calls),
        thread.input_tokens + thread.output_tokens + sum(call.reserved_tokens for call in calls),
        thread.tool_calls + sum(call.kind == TOOL for call in calls),
        day.spent_nanos + (day.reserved_nanos if reserved else 0) if day else 0,
    )
    pairs = zip((*ceilings, run.graph.daily_nanos if day else None), used, strict=True)
    return Left(*(None if ceiling is None else max(ceiling - spent, 0) for ceiling, spent in pairs))
