"""What the sweeper does for batches, and the events that they follow."""

from django.db.models import Exists, OuterRef

from workflow.batches.erasing import erase_cells, forget_rows
from workflow.batches.feeding import feed_batches
from workflow.batches.orders import carry_out_orders
from workflow.batches.repeats import forget_digests
from workflow.batches.uploads import KEPT_FOR
from workflow.engine import clock
from workflow.engine.chores import add_chore
from workflow.engine.keys import KEYS_FORGOTTEN
from workflow.models.batch import Batch, BatchRow, Upload
from workflow.rules.words import Kind
from workflow.signals import announced


def install() -> None:
    announced.connect(erase_cells, sender=Kind.THREAD_ERASED)
    announced.connect(forget_digests, sender=KEYS_FORGOTTEN)
    add_chore(feed_batches, every_seconds=1)
    add_chore(carry_out_orders, every_seconds=2)
    add_chore(forget_content, every_seconds=60)


def forget_content() -> None:
    """Uploads that nobody started, the rest of files whose threads are erased, and batches whose threads expired."""
    long_ago = clock.now() - KEPT_FOR
    Upload.objects.filter(created_at__lt=long_ago).delete()
    threads = BatchRow.objects.filter(batch=OuterRef("id"), thread__isnull=False)
    settled = Batch.objects.filter(feeding=False)
    erased = settled.exclude(name="").filter(Exists(threads), ~Exists(threads.filter(thread__erased_at=None)))
    forget_rows(BatchRow.objects.filter(batch__in=erased))
    erased.update(name="", headings=None, digest=None)
    settled.filter(~Exists(threads), fed_at__lt=long_ago).delete()
