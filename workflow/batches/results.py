"""A batch's progress and cost, and its results as xlsx, CSV or JSON Lines.

Results have one row for each row of the file, in the same order. No text in them can become a spreadsheet formula.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import reduce
from itertools import accumulate, count
from types import NoneType
from typing import Any, NamedTuple

from django.db.models import Count, Sum

from workflow.batches.sheets import Number, Value, as_csv, as_workbook
from workflow.definition.types import describe, is_model, plain_types
from workflow.errors import Unverified
from workflow.machine.enums import LIVE, Actor, Status
from workflow.machine.wording import sentence
from workflow.models import Definition
from workflow.models.operations import Batch, BatchRow, RowState
from workflow.money import from_nanos, usd_text
from workflow.store import clock
from workflow.store.queries import code_for, state_of
from workflow.store.transaction import record_export

EXPIRED = "expired"
STANDINGS = (
    *(Status.COMPLETED, Status.FAILED, Status.CANCELLED, RowState.BAD, RowState.REPEATED, EXPIRED),
    *(Status.REVIEW, Status.RECONCILIATION, Status.EVENT, Status.RUNNING, RowState.PENDING),
)
INTERRUPTED_AFTER = timedelta(minutes=1)

_ROWS_PER_QUERY = 500
OWN_COLUMNS = ("line", "thread", "status", "reason", "cost_usd", "outcome")

Result = dict[str, Any]


def standing(state: str, thread_status: str | None) -> str:
    """The status of a row: its thread's status, if the row started a thread."""
    if state == RowState.REPEATED:
        return state
    return thread_status or (EXPIRED if state == RowState.STARTED else state)


@dataclass
class Progress:
    batch: Batch
    counts: Counter[str] = field(default_factory=Counter)  # rows by status
    cost_nanos: int = 0
    unpriced_calls: int = 0

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.unpriced_calls else from_nanos(self.cost_nanos)

    @property
    def parts(self) -> list[tuple[str, int]]:
        return [(str(each), self.counts[each]) for each in STANDINGS if self.counts[each]]

    @property
    def spans(self) -> list[tuple[str, int, int]]:
        """The segments of the progress bar: status, offset and count."""
        starts = accumulate((count for _, count in self.parts), initial=0)
        return [(each, start, count) for (each, count), start in zip(self.parts, starts, strict=False)]

    @property
    def through(self) -> int:
        """The number of rows that have ended or are waiting."""
        return self.batch.size - self.counts[Status.RUNNING] - self.counts[RowState.PENDING]

    @property
    def is_open(self) -> bool:
        return any(self.counts[each] for each in (*LIVE, RowState.PENDING))

    @property
    def status(self) -> str:
        if self.batch.cancelled_at:
            return "cancelling" if self.is_open else "cancelled"
        if self.counts[RowState.PENDING] and not self.batch.feeding:
            return "interrupted" if clock.now() - self.batch.fed_at > INTERRUPTED_AFTER else "running"
        if self.through < self.batch.size:
            return "running"
        return "waiting" if self.is_open else "finished"


def progress_of(batches: Sequence[Batch]) -> list[Progress]:
    found = {batch.id: Progress(batch) for batch in batches}
    groups = BatchRow.objects.filter(batch__in=found).values_list("batch", "state", "thread__status")
    totals = groups.annotate(count=Count("*"), nanos=Sum("thread__cost_nanos"), unpriced=Sum("thread__unpriced_calls"))
    for batch_id, state, status, rows, nanos, unpriced in totals:
        progress = found[batch_id]
        progress.counts[standing(state, status)] += rows
        if state != RowState.REPEATED:
            progress.cost_nanos += int(nanos or 0)
            progress.unpriced_calls += unpriced or 0
    return list(found.values())


def export_results(batch: Batch, kind: str, *, by: Actor) -> Iterator[bytes]:
    """The export is recorded before any of the file is produced."""
    record_export(by, "batch results", batch=str(batch.id), flow=batch.flow)
    return FORMATS[kind](batch)


class Cell(NamedTuple):
    text: str
    number: Decimal | None


class StateColumn(NamedTuple):
    path: tuple[str, ...]
    is_decimal: bool  # which the state holds as a string


def results(batch: Batch) -> Iterator[tuple[list[Cell], Result]]:
    """Each row's original cells, which are empty after an erasure, and its result."""
    rows = batch.rows.select_related("thread").defer("held").order_by("line")
    line = 0
    while some := list(rows.filter(line__gt=line)[:_ROWS_PER_QUERY]):
        yield from ((_cells(row), _result(row)) for row in some)
        line = some[-1].line


def why_not_started(row: BatchRow) -> str:
    unstarted = {
        RowState.PENDING: "It has not started yet.",
        RowState.CANCELLED: "The batch was cancelled before it started.",
        RowState.STARTED: "Its thread has expired.",
    }
    return (row.sent or {}).get("problem") or sentence(row.note) or unstarted[RowState(row.state)]


def _cells(row: BatchRow) -> list[Cell]:
    kept = row.sent["cells"] if row.sent else []
    return [Cell(each, None) if isinstance(each, str) else Cell(each[0], Decimal(each[1])) for each in kept]


def _result(row: BatchRow) -> Result:
    if (thread := row.thread) is None:
        result = {"line": row.line, "thread": None, "status": standing(row.state, None)}
        return result | {"reason": why_not_started(row), "cost_usd": None, "outcome": None, "state": {}}
    try:
        reason = "Its content was erased." if thread.erased_at else sentence(thread.reason)
        state = state_of(thread)
    except Unverified as fault:
        reason, state = f"Its content cannot be read: {fault}.", {}
    cost = None if thread.unpriced_calls else usd_text(thread.cost_nanos)
    if row.state == RowState.REPEATED:
        reason, cost = f"{sentence(row.note)} Its thread is {thread.status}. {reason}".rstrip(), None
    return {
        "line": row.line,
        "thread": str(thread.id),
        "status": standing(row.state, thread.status),
        "reason": reason,
        "cost_usd": cost,
        "outcome": thread.outcome,
        "state": state,
    }


def _state_columns(batch: Batch) -> list[StateColumn]:
    """Those of the batch's own definition, and then of any that its threads have been moved or upgraded to."""
    in_use = Definition.objects.filter(pk__in=batch.rows.values("thread__definition"))
    later = in_use.exclude(pk=batch.fingerprint).order_by("created_at")
    columns: dict[tuple[str, ...], StateColumn] = {}
    for definition in (*Definition.objects.filter(pk=batch.fingerprint), *later):
        for column in _columns_of(definition):
            columns.setdefault(column.path, column)
    return list(columns.values())


def _columns_of(definition: Definition) -> Iterator[StateColumn]:
    """If the flow's code is loaded, each member of a model gets a column."""
    flow = code_for(definition.fingerprint)
    for name, spec in definition.graph.fields.items():
        kind: Any = flow.fields[name].annotation if flow and spec.rule != "append" else None
        if is_model(kind):
            for key, member in kind.model_fields.items():
                is_decimal = _is_decimal({describe(each) for each in plain_types(member.annotation)})
                yield StateColumn((name, member.serialization_alias or key), is_decimal)
        elif spec.rule != "local":
            yield StateColumn((name,), _is_decimal(set(spec.type.split(" | "))))


def _is_decimal(alternatives: set[str]) -> bool:
    return alternatives <= set(map(describe, (Decimal, int, float, NoneType)))


def _as_json_lines(batch: Batch) -> Iterator[bytes]:
    headings = _distinct(batch.headings or [])
    for cells, result in results(batch):
        sent = {heading: cell.text for heading, cell in zip(headings, cells, strict=False)}
        yield f"{json.dumps(result | {'file': sent})}\n".encode()


def _as_csv(batch: Batch) -> Iterator[bytes]:
    return as_csv(_table(batch))


def _as_xlsx(batch: Batch) -> Iterator[bytes]:
    return as_workbook(_table(batch), title="Results", uncut="the JSON Lines results have all of it")


FORMATS: dict[str, Callable[[Batch], Iterator[bytes]]] = {"xlsx": _as_xlsx, "csv": _as_csv, "jsonl": _as_json_lines}


def _table(batch: Batch) -> Iterator[list[Value]]:
    """The columns are the line, the file's own columns, the row's outcome and its thread's state."""
    line, *outcome = OWN_COLUMNS
    headings = _distinct([f"file.{each}" if each in OWN_COLUMNS else each for each in batch.headings or []])
    columns = _state_columns(batch)
    names = [".".join(column.path) for column in columns]
    taken = {*OWN_COLUMNS, *headings}
    yield [*_distinct([line, *headings, *outcome, *(f"state.{name}" if name in taken else name for name in names)])]
    for cells, result in results(batch):
        sent = [*map(_sent_value, cells), *[""] * len(headings)][: len(headings)]
        own = [_value(result[name], is_decimal=name == "cost_usd") for name in outcome]
        yield [_value(result[line]), *sent, *own, *(_state_value(result["state"], column) for column in columns)]


def _distinct(headings: list[str]) -> list[str]:
    """No two columns share a name, so a program can read them by name."""
    names: dict[str, None] = {}
    repeats = count(2)
    for position, heading in enumerate(headings, 1):
        name = first = heading or f"column {position}"
        while name in names:
            name = f"{first} ({next(repeats)})"
        names[name] = None
    return list(names)


def _sent_value(cell: Cell) -> Value:
    return cell.text if cell.number is None or not cell.number.is_finite() else Number(cell.number)


def _state_value(state: dict[str, Any], column: StateColumn) -> Value:
    return _value(reduce(_member, column.path, state), is_decimal=column.is_decimal)


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else value


def _value(value: object, *, is_decimal: bool = False) -> Value:
    if value is None:
        return ""
    if type(value) in (int, float) or (is_decimal and isinstance(value, str)):
        number = Number(str(value))
        return number if number.is_finite() else str(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
