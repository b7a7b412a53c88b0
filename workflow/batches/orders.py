"""Retrying or cancelling many threads, a few at a time, so that it outlives the request or command that asked."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from uuid import UUID

from django.db import Error, transaction
from django.db.models import Exists, OuterRef

from workflow.disk import cause_of
from workflow.engine.controls import cancel_thread, retry_thread
from workflow.errors import Refused
from workflow.models.order import Order, OrderItem
from workflow.rules.actors import Actor
from workflow.rules.remarks import checked_remark

RETRY, CANCEL = "retry", "cancel"
_ACTS = {RETRY: (retry_thread, "Retrying"), CANCEL: (cancel_thread, "Cancelling")}
_READ_AT_ONCE = 100
SECONDS_IN_REQUEST = 2  # how long a page works on an order; the sweeper does the rest

logger = logging.getLogger("vidima.batches")


def place_order(verb: str, thread_ids: Iterable[UUID], *, by: Actor, reason: str) -> Order:
    reason = checked_remark(reason, needed_for=_ACTS[verb][1])
    if "\0" in reason:
        raise Refused("The reason holds a null character.")
    with transaction.atomic():
        order = Order.objects.create(verb=verb, reason=reason, by=by.id, by_name=by.name)
        items = [OrderItem(thread_id=thread_id, order=order) for thread_id in sorted(thread_ids)]
        OrderItem.objects.bulk_create(
            items, batch_size=2_000, update_conflicts=True, unique_fields=["thread"], update_fields=["order"]
        )
    return order


def carry_out(order: Order, *, seconds: float = float("inf")) -> bool:
    """Whether it is done. Several processes may work on one order."""
    until = time.monotonic() + seconds
    items = OrderItem.objects.filter(order_id=order.id)
    while some := list(items.values_list("thread_id", flat=True)[:_READ_AT_ONCE]):
        for thread_id in some:
            if time.monotonic() > until:
                return False
            with transaction.atomic():
                if items.filter(thread_id=thread_id).delete()[0]:
                    _act(order, thread_id)
    Order.objects.filter(id=order.id).exclude(Exists(OrderItem.objects.filter(order=OuterRef("id")))).delete()
    return True


def carry_out_orders() -> None:
    while orders := list(Order.objects.order_by("id")):
        for order in orders:
            carry_out(order, seconds=1)


def _act(order: Order, thread_id: UUID) -> None:
    try:
        with suppress(Refused):  # it has moved on since the order was placed
            _ACTS[order.verb][0](thread_id, by=Actor(order.by, order.by_name), reason=order.reason)
    except Error:
        raise
    except Exception as error:  # one damaged thread must not hold up the rest
        logger.error("Thread %s could not be changed (%s).", thread_id, cause_of(error))
