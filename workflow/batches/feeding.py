"""An uploaded batch is started by the sweeper, which keeps a little ahead of the workers."""

from django.db import transaction

from workflow.batches.starting import Start, Starts, start_next
from workflow.engine.definitions import code_for
from workflow.errors import FlowError
from workflow.models import Branch
from workflow.models.batch import Batch, BatchRow, RowState, save_rows
from workflow.rules.words import Phase

# So the broker's queue stays short, two batches take turns, and a cancel finds most rows not started.
QUEUED_AT_MOST = 300
HELD_FORMAT = 2


@transaction.atomic
def hand_over(batch: Batch, starts: Starts) -> None:
    """Keep the values of the pending rows, for the sweeper."""
    Batch.objects.filter(id=batch.id).update(feeding=True)
    rows = list(batch.rows.filter(state=RowState.PENDING))
    for row in rows:
        stored, keys = starts.rows[row.line]
        row.held = {"format": HELD_FORMAT, "keys": keys, "values": stored}
    save_rows(rows, ["held"])


def feed_batches() -> None:
    """Each in turn, until none has both rows to start and room for them."""
    while sum(_feed(batch) for batch in Batch.objects.filter(feeding=True).order_by("created_at")):
        pass


def _feed(batch: Batch) -> int:
    queued = Branch.objects.filter(
        phase=Phase.READY, bulk=True, due_at__isnull=False, thread__batch_rows__batch=batch.id
    )
    if queued[:QUEUED_AT_MOST].count() >= QUEUED_AT_MOST:
        return 0
    try:
        if flow := code_for(batch.fingerprint):
            return start_next(batch, flow, _held)
        trouble = f"The sweeper lacks the code of {batch.flow} version {batch.version}. Add it to VIDIMA_FLOWS."
    except FlowError as error:
        trouble = str(error)
    Batch.objects.filter(id=batch.id).exclude(trouble=trouble).update(trouble=trouble)
    return 0


def _held(row: BatchRow) -> Start:
    assert row.held is not None
    return Start(row.held["values"], row.held["keys"])
