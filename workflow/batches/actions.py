"""Start and cancel batches, and retry or cancel many threads in a bulk action.

A command starts a batch's rows itself. The sweeper starts those of an upload, keeping a short queue for the workers.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import IO, Any, NamedTuple
from uuid import UUID, uuid4

from django.db import Error, OperationalError, transaction
from django.db.models import Exists, OuterRef

from workflow.actions import cancel_thread, retry_thread, start_row
from workflow.batches.repeats import (
    ChoiceNeeded,
    Earlier,
    Repeats,
    batch_keys,
    find_repeats,
    input_defaults,
    key_digest,
    started_before,
)
from workflow.batches.rows import CheckedFile, forget_rows, read_within_limit, sent_rows, storable
from workflow.definition.attachments import files_as_base64, holding_base64
from workflow.definition.stored_json import Json
from workflow.errors import FlowError, InvalidInput, Refused, cause_of
from workflow.machine.enums import LIVE, Actor, Phase, Priority, checked_comment, one_line
from workflow.machine.reasons import Code
from workflow.models import Branch, Definition, Permit, Thread
from workflow.models.operations import (
    Batch,
    BatchRow,
    BulkAction,
    BulkActionItem,
    RepeatChoice,
    RowState,
    Upload,
    save_rows,
)
from workflow.runtime.flow import Flow
from workflow.store import clock
from workflow.store.queries import code_for, ensure_registered
from workflow.store.transaction import bounded_transaction, installation_chain, is_lock_timeout, lock_free_threads

RETRY, CANCEL = "retry", "cancel"
_BULK_VERBS = {RETRY: (retry_thread, "Retrying"), CANCEL: (cancel_thread, "Cancelling")}
_LOCK_SECONDS = 0.5  # for which the sweeper waits, before it goes on to the other batches
_ITEMS_PER_QUERY = 100
SECONDS_IN_REQUEST = 2  # how long a page works on a bulk action; the sweeper does the rest

BATCH_CANCELLED = "batch.cancelled"

ROWS_A_COMMIT = 25  # small, so that workers do not wait long for SQLite's single write lock

# Keeps the broker's queue short, lets batches take turns, and leaves most rows unstarted for a cancel.
QUEUED_AT_MOST = 300
IN_LINE_AT_MOST = 5_000  # permits that a batch's threads wait for; many, since rows with other keys could run
HELD_FORMAT = 2

KEPT_FOR = timedelta(hours=1)

logger = logging.getLogger("vidima.batches")


class Start(NamedTuple):
    stored: dict[str, Json]
    keys: list[str]


class Starts(NamedTuple):
    rows: dict[int, Start]  # by line
    file_keys: list[str]
    batch_key: str | None
    repeats: Repeats
    choice: RepeatChoice | None


def starts_of(flow: Flow[Any], checked: CheckedFile, key: str | None, choice: RepeatChoice | None = None) -> Starts:
    """Raises `ChoiceNeeded`: a repeated row may be a mistake or a second payment, and only the user knows which."""
    keys, batch_key = batch_keys(flow.graph.fingerprint, checked, key), key_digest(key)
    repeats = find_repeats(flow, checked).under_key(batch_key, keys.rows)
    if choice is None and repeats.need_choice(has_key=key is not None):
        raise ChoiceNeeded(repeats)
    rows = {row.line: Start(row.stored, keys.rows[row.line]) for row in checked.rows}
    return Starts(rows, keys.file, batch_key, repeats, choice)


@transaction.atomic
def record_batch(
    flow: Flow[Any], checked: CheckedFile, starts: Starts, *, name: str, by: Actor, id: UUID | None = None
) -> Batch:
    """Create a batch with no row started, or return the existing one for the same rows and key."""
    ensure_registered(flow)
    skipped = _skipped_lines(checked)
    fields = {
        "id": id or uuid4(),
        "flow": flow.name,
        "version": flow.version,
        "fingerprint": flow.graph.fingerprint,
        "name": one_line(name, 200),
        "headings": list(map(storable, checked.table.header.headings)),
        "size": len(starts.rows) + len(skipped),
        "key_digest": starts.batch_key,
        "input_defaults": input_defaults(flow),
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
    else:  # an interrupted command's rows take this run's choice, and get back what an erasure took from them
        Batch.objects.select_for_update().get(id=batch.id)
        left = set(batch.rows.filter(state=RowState.PENDING, held=None).values_list("line", flat=True))
        rows = [row for row in _new_rows(batch, checked, starts, {}) if row.line in left]
        save_rows(rows, ["digest", "sent", *(["repeat"] if starts.choice else [])])
    return batch


def _skipped_lines(checked: CheckedFile) -> dict[int, str]:
    """The reason for each skipped line. The reasons contain no content."""
    inputs: dict[int, list[str]] = {}
    for problem in checked.problems:
        inputs.setdefault(problem.line, []).extend(filter(None, [problem.input]))
    return {line: _skip_reason(names) for line, names in inputs.items()} | checked.table.left_out


def _new_rows(batch: Batch, checked: CheckedFile, starts: Starts, skipped: dict[int, str]) -> Iterator[BatchRow]:
    sent = dict(sent_rows(checked))
    for line, digest in starts.repeats.digests.items():
        earlier = starts.repeats.earlier.get(line)
        repeat = starts.choice if starts.choice and earlier else ""
        if earlier and starts.choice != RepeatChoice.START:
            digest = earlier.digest  # by which its earlier thread is found when its turn comes
        yield BatchRow(batch=batch, line=line, sent=sent[line], state=RowState.PENDING, digest=digest, repeat=repeat)
    for line, note in skipped.items():
        yield BatchRow(batch=batch, line=line, sent=sent.get(line), state=RowState.BAD, digest="", note=note)


def _skip_reason(inputs: list[str]) -> str:
    return Code.INVALID_INPUTS(*inputs) if any(inputs) else Code.NOT_A_ROW()


def start_all(batch: Batch, flow: Flow[Any], starts: Starts) -> Iterator[int]:
    """Start the pending rows from this process, which holds their values. Yields the count for each commit."""
    while count := start_next(batch, flow, lambda row: starts.rows[row.line]):
        yield count


@transaction.atomic
def start_next(batch: Batch, flow: Flow[Any], start_of: Callable[[BatchRow], Start]) -> int:
    """A row and its thread commit together, so each row starts once despite crashes and concurrent callers."""
    if not Batch.objects.filter(id=batch.id).update(fed_at=clock.now(), trouble=""):  # also locks the batch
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
            row.note = Code.ALREADY_STARTED(first.line, str(first.batch_id))
            shared.append(first.thread_id)
            continue
        try:
            row.thread_id, is_new = start_row(flow, *start, by=by)
            row.state = RowState.STARTED
            shared += [] if is_new else [row.thread_id]
        except InvalidInput as invalid:  # a deploy since the upload removed an input's default
            row.state = RowState.BAD
            row.note = _skip_reason(list(invalid.problems))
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


def keep_upload(flow: Flow[Any], file: IO[bytes], *, name: str, by: Actor) -> Upload:
    body = read_within_limit(file)
    name = one_line(name, 200)
    return Upload.objects.create(id=uuid4(), flow=flow.name, name=name, body=body, by=by.id, created_at=clock.now())


def start_upload(
    upload: Upload, flow: Flow[Any], checked: CheckedFile, *, by: Actor, key: str | None, choice: RepeatChoice | None
) -> Batch | None:
    """Returns None if the upload no longer exists, as on the second click of a double click."""
    try:
        starts = starts_of(flow, checked, key, choice)
    except ChoiceNeeded:
        if Upload.objects.filter(id=upload.id).exists():
            raise
        return None  # the earlier batch is that of the first click
    with transaction.atomic():
        if not Upload.objects.filter(id=upload.id).delete()[0]:
            return None
        batch = record_batch(flow, checked, starts, name=upload.name, by=by, id=upload.id)
        _leave_to_sweeper(batch, starts)
    return batch


@transaction.atomic
def _leave_to_sweeper(batch: Batch, starts: Starts) -> None:
    """Store the values of the pending rows, so that the sweeper can start them."""
    Batch.objects.filter(id=batch.id).update(feeding=True)
    rows = list(batch.rows.filter(state=RowState.PENDING))
    for row in rows:
        stored, keys = starts.rows[row.line]
        row.held = {"format": HELD_FORMAT, "keys": keys, "values": stored}
        if files := files_as_base64(stored):
            row.held["files"] = files
    save_rows(rows, ["held"])


def feed_batches() -> None:
    """Start rows of each batch in turn, until every batch is finished or has a full queue."""
    waiting: list[UUID] = []  # for a lock, such as that of an earlier thread that one of their rows repeats
    started = True
    while started:
        started = False
        for batch in Batch.objects.filter(feeding=True).exclude(id__in=waiting).order_by("created_at"):
            try:
                started |= _feed(batch) > 0
            except OperationalError as error:
                if not is_lock_timeout(error):
                    raise
                waiting.append(batch.id)


def _feed(batch: Batch) -> int:
    queued = Branch.objects.filter(
        phase=Phase.READY, priority=Priority.LOW, due_at__isnull=False, thread__batch_rows__batch=batch.id
    )
    if queued[:QUEUED_AT_MOST].count() >= QUEUED_AT_MOST:
        return 0
    if Permit.objects.filter(free_at=None, thread_id__in=batch.rows.values("thread_id")).count() >= IN_LINE_AT_MOST:
        return 0
    try:
        if flow := code_for(batch.fingerprint):
            with bounded_transaction(lock_seconds=_LOCK_SECONDS):
                return start_next(batch, flow, _held_start)
        trouble = Code.SWEEPER_LACKS_CODE(batch.flow, batch.version)
    except FlowError as error:
        trouble = Code.TEXT(str(error))
    Batch.objects.filter(id=batch.id).exclude(trouble=trouble).update(trouble=trouble)
    return 0


def _held_start(row: BatchRow) -> Start:
    assert row.held is not None
    return Start(holding_base64(row.held["values"], row.held.get("files", ())), row.held["keys"])


@transaction.atomic
def cancel_batch(batch: Batch, *, by: Actor, reason: str) -> BulkAction:
    """Stop further rows from starting. Returns the bulk action that cancels the threads that have not ended."""
    # Without its digest, the same file under the same key makes a new batch, for the rows that never started.
    changes = {"cancelled_at": clock.now(), "cancelled_by_name": str(by), "feeding": False, "digest": None}
    if not Batch.objects.filter(id=batch.id, cancelled_at=None).update(trouble="", **changes):
        raise Refused("This batch is already cancelled.")
    dropped = batch.rows.filter(state=RowState.PENDING).update(state=RowState.CANCELLED, held=None)
    own = Thread.objects.filter(batch_rows__batch=batch, batch_rows__state=RowState.STARTED)
    live = list(own.filter(status__in=LIVE).values_list("id", flat=True))
    if not dropped and not live:
        raise Refused("Every row of this batch has ended, so there is nothing to cancel.")
    action = create_bulk_action(CANCEL, live, by=by, reason=reason)
    with installation_chain() as chain:
        data = {"batch": str(batch.id), "rows": dropped, "threads": len(live), "reason_ref": chain.put_blob(reason)}
        chain.append(BATCH_CANCELLED, by, data)
    return action


def create_bulk_action(verb: str, thread_ids: Iterable[UUID], *, by: Actor, reason: str) -> BulkAction:
    reason = checked_comment(reason, needed_for=_BULK_VERBS[verb][1])
    if "\0" in reason:
        raise Refused("The reason holds a null character.")
    with transaction.atomic():
        action = BulkAction.objects.create(verb=verb, reason=reason, by=by.id, by_name=by.name)
        items = [BulkActionItem(thread_id=thread_id, order=action) for thread_id in sorted(thread_ids)]
        BulkActionItem.objects.bulk_create(
            items, batch_size=2_000, update_conflicts=True, unique_fields=["thread"], update_fields=["order"]
        )
    return action


def run_bulk_action(action: BulkAction, *, seconds: float = float("inf")) -> bool:
    """Work for up to `seconds`, and return whether it is finished. Several processes may run one action.

    A locked thread is left for the sweeper's next run.
    """
    until = time.monotonic() + seconds
    items = BulkActionItem.objects.filter(order_id=action.id)
    locked: set[UUID] = set()
    while some := list(items.exclude(thread_id__in=locked).values_list("thread_id", flat=True)[:_ITEMS_PER_QUERY]):
        for thread_id in some:
            if time.monotonic() > until:
                return False
            with transaction.atomic():
                if not lock_free_threads([thread_id]):
                    locked.add(thread_id)
                elif items.filter(thread_id=thread_id).delete()[0]:
                    _apply(action, thread_id)
    BulkAction.objects.filter(id=action.id).exclude(
        Exists(BulkActionItem.objects.filter(order=OuterRef("id")))
    ).delete()
    return not locked


def run_bulk_actions() -> None:
    """Run each action in turn, until all are finished or only locked threads are left."""
    while pending := list(BulkAction.objects.order_by("id")):
        before = BulkActionItem.objects.count()
        for action in pending:
            run_bulk_action(action, seconds=1)
        if BulkActionItem.objects.count() == before:
            return


def _apply(action: BulkAction, thread_id: UUID) -> None:
    try:
        _BULK_VERBS[action.verb][0](thread_id, by=Actor(action.by, action.by_name), reason=action.reason)
    except Refused:
        logger.debug("Thread %s was skipped, because its status has changed.", thread_id)
    except Error:
        raise
    except Exception as error:  # one damaged thread must not hold up the rest
        logger.error("Thread %s could not be changed (%s).", thread_id, cause_of(error))
