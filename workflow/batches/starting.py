"""Recording a batch, and starting a thread for each of its rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from django.db import transaction

from workflow.batches.checking import CheckedFile
from workflow.batches.erasing import forget_rows
from workflow.batches.keys import batch_keys
from workflow.batches.repeats import ChoiceNeeded, Earlier, Repeats, find_repeats, started_before
from workflow.batches.sent_rows import sent_rows, storable
from workflow.definition.flow import Flow
from workflow.definition.stored_json import Json
from workflow.engine import clock
from workflow.engine.definitions import ensure_registered
from workflow.engine.starting import start_row
from workflow.errors import InvalidInput
from workflow.models import Definition, Thread
from workflow.models.batch import Batch, BatchRow, RepeatChoice, RowState, save_rows
from workflow.rules.actors import Actor
from workflow.rules.remarks import one_line

ROWS_A_COMMIT = 25  # few enough that SQLite's one write lock soon passes to the workers


class Start(NamedTuple):
    stored: dict[str, Json]
    keys: list[str]


class Starts(NamedTuple):
    rows: dict[int, Start]  # by line
    file_keys: list[str]
    repeats: Repeats
    choice: RepeatChoice | None


def starts_of(flow: Flow[Any], checked: CheckedFile, key: str | None, choice: RepeatChoice | None = None) -> Starts:
    """Raises `ChoiceNeeded`. Equal rows may be a mistake or a second payment, and only the sender knows which."""
    repeats = find_repeats(flow, checked)
    if choice is None and repeats.need_choice(has_key=key is not None):
        raise ChoiceNeeded(repeats)
    keys = batch_keys(flow.graph.fingerprint, checked, key)
    rows = {row.line: Start(row.stored, keys.rows[row.line]) for row in checked.rows}
    return Starts(rows, keys.file, repeats, choice)


@transaction.atomic
def record_batch(
    flow: Flow[Any], checked: CheckedFile, starts: Starts, *, name: str, by: Actor, id: UUID | None = None
) -> Batch:
    """A batch with no row started yet or, for the same rows under the same key, the one that there is."""
    ensure_registered(flow)
    skipped = _skipped(checked)
    fields = {
        "id": id or uuid4(),
        "flow": flow.name,
        "version": flow.version,
        "fingerprint": flow.graph.fingerprint,
        "name": one_line(name, 200),
        "headings": list(map(storable, checked.table.header.headings)),
        "size": len(starts.rows) + len(skipped),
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
        BatchRow.objects.bulk_create(_new_rows(batch, checked, starts, skipped), batch_size=2_000)
    return batch


def _skipped(checked: CheckedFile) -> dict[int, str]:
    """Why, by line, in words that are free of content."""
    inputs: dict[int, list[str]] = {}
    for problem in checked.problems:
        inputs.setdefault(problem.line, []).extend(filter(None, [problem.input]))
    return {line: _why(names) for line, names in inputs.items()} | checked.table.left_out


def _new_rows(batch: Batch, checked: CheckedFile, starts: Starts, skipped: dict[int, str]) -> Iterator[BatchRow]:
    sent = dict(sent_rows(checked))
    for line, digest in starts.repeats.digests.items():
        repeat = starts.choice if starts.choice and line in starts.repeats.earlier else ""
        yield BatchRow(batch=batch, line=line, sent=sent[line], state=RowState.PENDING, digest=digest, repeat=repeat)
    for line, note in skipped.items():
        yield BatchRow(batch=batch, line=line, sent=sent.get(line), state=RowState.BAD, digest="", note=note)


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
    _lock_flow(batch.flow)
    earlier = started_before(batch, rows)
    shared: list[UUID] = []
    for row in rows:
        start = start_of(row)
        row.held = None
        first = earlier.get(row.digest or "")
        if first and first.thread_id and _is_skipped_for(first, row, has_key=bool(start.keys)):
            row.thread_id, row.state = first.thread_id, RowState.REPEATED
            row.note = f"Already started from line {first.line} of batch {first.batch_id}."
            shared.append(first.thread_id)
            continue
        try:
            row.thread_id, is_new = start_row(flow, *start, by=by)
            row.state = RowState.STARTED
            shared += [] if is_new else [row.thread_id]
        except InvalidInput as invalid:  # a deploy since the upload took an input's default away
            row.state = RowState.BAD
            row.note = _why(list(invalid.problems))
    save_rows(rows, ["thread", "state", "note", "held"])
    # Under the threads' locks, so that an erasure either is seen here or sees these rows.
    threads = Thread.objects.select_for_update(no_key=True).filter(id__in=shared).values_list("id", "erased_at")
    forget_rows(batch.rows.filter(thread__in=[id for id, erased_at in threads if erased_at]))
    if not rows:
        Batch.objects.filter(id=batch.id).update(feeding=False)
    return len(rows)


def _lock_flow(name: str) -> None:
    """Batches of one flow start rows in turn, so two that were sent at the same moment see each other's threads."""
    Definition.objects.select_for_update(no_key=True).filter(flow=name).order_by("created_at").only("pk").first()


def _is_skipped_for(first: Earlier, row: BatchRow, *, has_key: bool) -> bool:
    return row.repeat == RepeatChoice.SKIP if row.repeat else not (has_key and first.has_key)


def thread_ids(batch: Batch) -> list[UUID]:
    """In row order."""
    return list(batch.rows.exclude(thread=None).order_by("line").values_list("thread_id", flat=True))


def _why(inputs: list[str]) -> str:
    return f"Its {', '.join(inputs)} is not valid." if any(inputs) else "The line could not be read as a row."
