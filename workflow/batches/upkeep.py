"""What the sweeper does for batches."""

from django.db.models import Exists, OuterRef

from workflow.batches.feeding import feed_batches
from workflow.batches.orders import carry_out_orders
from workflow.batches.uploads import KEPT_FOR
from workflow.engine import clock
from workflow.engine.chores import add_chore
from workflow.models.batch import Batch, BatchRow, Upload


def install() -> None:
    add_chore(feed_batches, every_seconds=1)
    add_chore(carry_out_orders, every_seconds=2)
    add_chore(forget_content, every_seconds=60)


def forget_content() -> None:
    """Uploads that nobody started, the names of files whose threads are erased, and batches whose threads expired."""
    long_ago = clock.now() - KEPT_FOR
    Upload.objects.filter(created_at__lt=long_ago).delete()
    threads = BatchRow.objects.filter(batch=OuterRef("id"), thread__isnull=False)
    settled = Batch.objects.filter(feeding=False)
    erased = settled.exclude(name="").filter(Exists(threads), ~Exists(threads.filter(thread__erased_at=None)))
    erased.update(name="", digest=None)
    settled.filter(~Exists(threads), fed_at__lt=long_ago).delete()
