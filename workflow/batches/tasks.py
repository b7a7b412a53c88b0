"""The periodic tasks and the event receiver of batches."""

from django.db.models import Exists, OuterRef, Q

from workflow.batches.actions import KEPT_FOR, feed_batches, run_bulk_actions
from workflow.batches.repeats import forget_digests
from workflow.batches.rows import forget_file_names, forget_rows
from workflow.models.operations import Batch, BatchRow, Upload
from workflow.signals import installation_event_recorded
from workflow.store import clock
from workflow.store.keys import KEYS_FORGOTTEN
from workflow.sweeper import add_periodic_task


def install() -> None:
    installation_event_recorded.connect(forget_digests, sender=KEYS_FORGOTTEN)
    add_periodic_task(feed_batches, every_seconds=1)
    add_periodic_task(run_bulk_actions, every_seconds=2)
    add_periodic_task(forget_content, every_seconds=60)


def forget_content() -> None:
    """Delete unused uploads, the remaining content of fully erased batches, and batches whose threads expired."""
    long_ago = clock.now() - KEPT_FOR
    Upload.objects.filter(created_at__lt=long_ago).delete()
    forget_file_names(BatchRow.objects.filter(Q(digest="") | Q(digest=None), thread__erased_at__isnull=False))
    threads = BatchRow.objects.filter(batch=OuterRef("id"), thread__isnull=False)
    settled = Batch.objects.filter(feeding=False)
    erased = settled.exclude(name="", headings=None).filter(
        Exists(threads), ~Exists(threads.filter(thread__erased_at=None))
    )
    forget_rows(BatchRow.objects.filter(batch__in=erased))
    erased.update(name="", headings=None, digest=None, key_digest=None)
    settled.filter(~Exists(threads), fed_at__lt=long_ago).delete()
