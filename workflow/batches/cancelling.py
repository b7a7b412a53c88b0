from django.db import transaction

from workflow.batches.orders import CANCEL, place_order
from workflow.engine import clock
from workflow.engine.changing import installation_chain
from workflow.errors import Refused
from workflow.models import Thread
from workflow.models.batch import Batch, RowState
from workflow.models.order import Order
from workflow.rules.actors import Actor
from workflow.rules.words import LIVE

BATCH_CANCELLED = "batch.cancelled"


@transaction.atomic
def cancel_batch(batch: Batch, *, by: Actor, reason: str) -> Order:
    """No further row starts. The order that is returned cancels the threads that have not ended."""
    # Without its digest, the same file under the same key makes a new batch, for the rows that never started.
    changes = {"cancelled_at": clock.now(), "cancelled_by_name": str(by), "feeding": False, "digest": None}
    if not Batch.objects.filter(id=batch.id, cancelled_at=None).update(trouble="", **changes):
        raise Refused("This batch is already cancelled.")
    dropped = batch.rows.filter(state=RowState.PENDING).update(state=RowState.CANCELLED, held=None)
    own = Thread.objects.filter(batch_rows__batch=batch, batch_rows__state=RowState.STARTED)
    live = list(own.filter(status__in=LIVE).values_list("id", flat=True))
    if not dropped and not live:
        raise Refused("Every row of this batch has ended, so there is nothing to cancel.")
    order = place_order(CANCEL, live, by=by, reason=reason)
    with installation_chain() as chain:
        data = {"batch": str(batch.id), "rows": dropped, "threads": len(live), "reason_ref": chain.keep(reason)}
        chain.append(BATCH_CANCELLED, by, data)
    return order
