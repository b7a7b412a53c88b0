"""A batch's results, one for each row of its file and in that order: the row as it was sent, and its thread."""

from collections.abc import Iterator
from decimal import Decimal
from types import NoneType
from typing import Any, NamedTuple

from workflow.batches.progress import standing
from workflow.definition.annotations import is_model, plain_types
from workflow.definition.loading import flow_with
from workflow.definition.typenames import describe
from workflow.engine.history import state_of
from workflow.errors import Unverified
from workflow.models import Definition
from workflow.models.batch import Batch, BatchRow, RowState
from workflow.money import usd_text

ROWS_A_QUERY = 500
OWN_COLUMNS = ("line", "thread", "status", "reason", "cost_usd", "outcome")

Result = dict[str, Any]


class Cell(NamedTuple):
    text: str
    number: Decimal | None


class StateColumn(NamedTuple):
    path: tuple[str, ...]
    is_decimal: bool  # which the state holds as a string


def results(batch: Batch) -> Iterator[tuple[list[Cell], Result]]:
    """Each with the row's cells, which are gone once it is erased."""
    rows = batch.rows.select_related("thread").defer("held").order_by("line")
    line = 0
    while some := list(rows.filter(line__gt=line)[:ROWS_A_QUERY]):
        yield from ((_cells(row), _result(row)) for row in some)
        line = some[-1].line


def why_not_started(row: BatchRow) -> str:
    unstarted = {
        RowState.PENDING: "It has not started yet.",
        RowState.CANCELLED: "The batch was cancelled before it started.",
        RowState.STARTED: "Its thread has expired.",
    }
    return (row.sent or {}).get("problem") or row.note or unstarted[RowState(row.state)]


def _cells(row: BatchRow) -> list[Cell]:
    kept = row.sent["cells"] if row.sent else []
    return [Cell(each, None) if isinstance(each, str) else Cell(each[0], Decimal(each[1])) for each in kept]


def _result(row: BatchRow) -> Result:
    if (thread := row.thread) is None:
        result = {"line": row.line, "thread": None, "status": standing(row.state, None)}
        return result | {"reason": why_not_started(row), "cost_usd": None, "outcome": None, "state": {}}
    try:
        reason = "Its content was erased." if thread.erased_at else thread.reason
        state = state_of(thread)
    except Unverified as fault:
        reason, state = f"Its content cannot be read: {fault}.", {}
    cost = None if thread.unpriced_calls else usd_text(thread.cost_nanos)
    if row.state == RowState.REPEATED:
        reason, cost = f"{row.note} Its thread is {thread.status}. {reason}".rstrip(), None
    return {
        "line": row.line,
        "thread": str(thread.id),
        "status": standing(row.state, thread.status),
        "reason": reason,
        "cost_usd": cost,
        "outcome": thread.outcome,
        "state": state,
    }


def state_columns(batch: Batch) -> list[StateColumn]:
    """Each value that gets a column. With the flow's code at hand, a model's members get one each."""
    flow = flow_with(batch.fingerprint)
    stored = Definition.objects.filter(pk=batch.fingerprint).first()
    columns = []
    for name, field in (stored.graph.fields if stored else {}).items():
        kind: Any = flow.fields[name].annotation if flow and field.rule != "append" else None
        if is_model(kind):
            for key, member in kind.model_fields.items():
                is_decimal = _is_decimal({describe(each) for each in plain_types(member.annotation)})
                columns.append(StateColumn((name, member.serialization_alias or key), is_decimal))
        elif field.rule != "local":
            columns.append(StateColumn((name,), _is_decimal(set(field.type.split(" | ")))))
    return columns


def _is_decimal(alternatives: set[str]) -> bool:
    return alternatives <= set(map(describe, (Decimal, int, float, NoneType)))
