"""A batch keeps the cells of its file for the results. They are content, and go with the threads' content."""

from django.db.models import Q, QuerySet

from workflow.models.batch import Batch, BatchRow, RowState
from workflow.rules.records import ThreadRecord


def erase_cells(thread: ThreadRecord, **_: object) -> None:
    """Runs in the erasure's transaction."""
    own = BatchRow.objects.filter(thread=thread.id)
    forget_rows(own)
    # A row that never started may be about the same person: this thread may be its corrected copy.
    older = Q(flow=thread.flow, created_at__lte=thread.created_at)
    batches = Batch.objects.filter(older | Q(id__in=own.values("batch")))
    without_thread = BatchRow.objects.filter(thread=None, sent__isnull=False, batch__in=batches)
    forget_rows(without_thread.exclude(state=RowState.PENDING))
    # Those of an interrupted command. If it is run again and they start, their digests are worked out again.
    without_thread.filter(state=RowState.PENDING, held=None).update(sent=None, digest=None)


def forget_rows(rows: QuerySet[BatchRow]) -> None:
    """The digest goes too, since anyone who may upload a file could use it to confirm a guess."""
    rows.update(sent=None, digest="")
