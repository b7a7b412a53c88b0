"""A batch's results, one for each row of its file and in that order. They are read from the threads, never stored."""

from collections.abc import Iterator
from typing import Any

from workflow.batches.progress import standing
from workflow.definition.annotations import is_model
from workflow.definition.loading import flow_with
from workflow.engine.history import state_of
from workflow.errors import Unverified
from workflow.models import Definition
from workflow.models.batch import Batch, BatchRow
from workflow.money import usd_text

ROWS_A_QUERY = 500
OWN_COLUMNS = ("line", "thread", "status", "reason", "cost_usd", "outcome")

Result = dict[str, Any]


def results(batch: Batch) -> Iterator[Result]:
    rows = batch.rows.select_related("thread").defer("held").order_by("line")
    line = 0
    while some := list(rows.filter(line__gt=line)[:ROWS_A_QUERY]):
        yield from map(_result, some)
        line = some[-1].line


def _result(row: BatchRow) -> Result:
    result = {"line": row.line, "thread": None, "status": standing(row.state, None), "reason": row.note}
    if (thread := row.thread) is None:
        return result | {"cost_usd": None, "outcome": None, "state": {}}
    try:
        reason = "Its content was erased." if thread.erased_at else thread.reason
        state = state_of(thread)
    except Unverified as fault:
        reason, state = f"Its content cannot be read: {fault}.", {}
    cost = None if thread.unpriced_calls else usd_text(thread.cost_nanos)
    return result | {
        "thread": str(thread.id),
        "status": thread.status,
        "reason": reason,
        "cost_usd": cost,
        "outcome": thread.outcome,
        "state": state,
    }


def state_columns(batch: Batch) -> list[tuple[str, ...]]:
    """The path to each value that gets a column. With the flow's code at hand, a model's members get one each."""
    flow = flow_with(batch.fingerprint)
    stored = Definition.objects.filter(pk=batch.fingerprint).first()
    paths: list[tuple[str, ...]] = []
    for name, field in (stored.graph.fields if stored else {}).items():
        kind: Any = flow.fields[name].annotation if flow and field.rule != "append" else None
        if is_model(kind):
            paths += [(name, member.serialization_alias or key) for key, member in kind.model_fields.items()]
        elif field.rule != "local":
            paths.append((name,))
    return paths
