"""An uploaded batch is started by the sweeper, which keeps a little ahead of the workers."""

from functools import partial
from typing import Any

from django.db import transaction

from workflow.batches.starting import Start, save_rows, start_next
from workflow.definition.flow import Flow
from workflow.definition.loading import flow_with
from workflow.errors import FlowError, InvalidInput
from workflow.models import Branch
from workflow.models.batch import Batch, BatchRow, RowState
from workflow.rules.words import Phase

# So the broker's queue stays short, two batches take turns, and a cancel finds most rows not started.
QUEUED_AT_MOST = 300
HELD_FORMAT = 1


@transaction.atomic
def hand_over(batch: Batch, flow: Flow[Any], starts: dict[int, Start]) -> None:
    """Keep the values of the pending rows, for the sweeper."""
    Batch.objects.filter(id=batch.id).update(feeding=True)
    rows = list(batch.rows.filter(state=RowState.PENDING))
    for row in rows:
        values, key = starts[row.line]
        stored = {name: flow.fields[name].codec.encode([value])[0] for name, value in values.items()}
        row.held = {"format": HELD_FORMAT, "key": key, "values": stored}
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
        if flow := flow_with(batch.fingerprint):
            return start_next(batch, flow, partial(_held, flow))
        trouble = f"The sweeper lacks the code of {batch.flow} version {batch.version}. Add it to VIDIMA_FLOWS."
    except FlowError as error:
        trouble = str(error)
    Batch.objects.filter(id=batch.id).exclude(trouble=trouble).update(trouble=trouble)
    return 0


def _held(flow: Flow[Any], row: BatchRow) -> Start:
    assert row.held is not None
    values = {}
    for name, stored in row.held["values"].items():
        try:
            values[name] = flow.fields[name].decode(stored)
        except ValueError:
            raise InvalidInput({name: "it is no longer valid"}) from None
    return Start(values, row.held["key"])
