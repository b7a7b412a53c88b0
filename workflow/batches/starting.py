"""Recording a batch, and starting a thread for each of its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import transaction

from workflow.batches.checking import CheckedFile
from workflow.batches.keys import batch_keys
from workflow.definition.flow import Flow
from workflow.definition.stored_json import Json
from workflow.engine import clock
from workflow.engine.definitions import ensure_registered
from workflow.engine.starting import start_row
from workflow.errors import InvalidInput
from workflow.models.batch import Batch, BatchRow, RowState
from workflow.rules.actors import Actor
from workflow.rules.remarks import one_line

ROWS_A_COMMIT = 25  # few enough that SQLite's one write lock soon passes to the workers


class Start(NamedTuple):
    stored: dict[str, Json]
    keys: list[str]


class Starts(NamedTuple):
    rows: dict[int, Start]  # by line
    file_keys: list[str]


def starts_of(flow: Flow[Any], checked: CheckedFile, key: str | None) -> Starts:
    keys = batch_keys(flow.graph.fingerprint, checked, key)
    return Starts({row.line: Start(row.stored, keys.rows[row.line]) for row in checked.rows}, keys.file)


@transaction.atomic
def record_batch(
    flow: Flow[Any], checked: CheckedFile, starts: Starts, *, name: str, by: Actor, id: UUID | None = None
) -> Batch:
    """A batch with no row started yet or, for the same rows under the same key, the one that there is."""
    ensure_registered(flow)
    bad = {problem.line: problem.input for problem in checked.problems}
    fields = {
        "id": id or uuid4(),
        "flow": flow.name,
        "version": flow.version,
        "fingerprint": flow.graph.fingerprint,
        "name": one_line(name, 200),
        "size": len(starts.rows) + len(bad),
        "started_by": by.id,
        "started_by_name": by.name,
        "created_at": clock.now(),
        "fed_at": clock.now(),
    }
    if starts.file_keys:
        same = Batch.objects.filter(digest__in=starts.file_keys)
        batch, is_new = same.get_or_create(defaults={**fields, "digest": starts.file_keys[0]})
    else:
        batch = Batch.objects.create(**fields)
        is_new = True
    if is_new:
        rows = [BatchRow(batch=batch, line=line, state=RowState.PENDING) for line in starts.rows]
        rows += [BatchRow(batch=batch, line=line, state=RowState.BAD, note=_why([each])) for line, each in bad.items()]
        BatchRow.objects.bulk_create(rows, batch_size=2_000)
    return batch


def start_all(batch: Batch, flow: Flow[Any], starts: Starts) -> Iterator[int]:
    """Starts the pending rows from this process, which alone has their values. Yields how many each commit took."""
    while count := start_next(batch, flow, lambda row: starts.rows[row.line]):
        yield count


@transaction.atomic
def start_next(batch: Batch, flow: Flow[Any], start_of: Callable[[BatchRow], Start]) -> int:
    """A row and its thread commit together, so each row starts once, whoever is killed and however many try."""
    if not Batch.objects.filter(id=batch.id).update(fed_at=clock.now(), trouble=""):  # which takes its lock
        return 0
    rows = list(batch.rows.filter(state=RowState.PENDING).order_by("line")[:ROWS_A_COMMIT])
    by = Actor(batch.started_by, batch.started_by_name)
    for row in rows:
        try:
            row.thread_id = start_row(flow, *start_of(row), by=by).id
            row.state = RowState.STARTED
        except InvalidInput as invalid:  # a deploy since the upload took an input's default away
            row.state = RowState.BAD
            row.note = _why(list(invalid.problems))
        row.held = None
    save_rows(rows, ["thread", "state", "note", "held"])
    if not rows:
        Batch.objects.filter(id=batch.id).update(feeding=False)
    return len(rows)


def save_rows(rows: Sequence[BatchRow], fields: list[str]) -> None:
    # An upsert, since bulk_update spells out a CASE for every row and column.
    BatchRow.objects.bulk_create(
        rows, batch_size=2_000, update_conflicts=True, unique_fields=["batch", "line"], update_fields=fields
    )


def thread_ids(batch: Batch) -> list[UUID]:
    """In row order."""
    return list(batch.rows.exclude(thread=None).order_by("line").values_list("thread_id", flat=True))


def _why(inputs: list[str]) -> str:
    return f"Its {', '.join(inputs)} is not valid." if any(inputs) else "The line could not be read as a row."
