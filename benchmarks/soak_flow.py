"""The soak's flow. Its effects go to the example service, whose ledger records a repeated payment as two."""

import os
import random
import signal
import threading
import time
from decimal import Decimal
from pathlib import Path

from vidima import END, START, Choice, Flow, Input, Patch, Replace, State, tool
from vidima.examples.services import client as services
from workflow.runtime import failpoints

ATTEMPTS = 20  # so that no thread fails just by being unlucky three times
DUE_KILLS = Path(os.environ["VIDIMA_HOME"], "due-kills")  # the saboteur adds a file for each
TICK_SECONDS = 0.2


class Order(State):
    number: Input[int]
    amount: Replace[Decimal]


flow = Flow("soak", Order)


def kill_in_shared_commit(point, _):
    """While a kill is due, a pool's threads finish their nodes on the same tick, so that they commit together."""
    if threading.current_thread() is threading.main_thread() or not (due := next(DUE_KILLS.iterdir(), None)):
        return
    if point == failpoints.Point.AFTER_CODE:
        time.sleep(-time.time() % TICK_SECONDS)
    elif point == failpoints.Point.IN_SHARED_COMMIT:
        due.unlink(missing_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)


DUE_KILLS.mkdir(parents=True, exist_ok=True)
failpoints.hook = kill_in_shared_commit


def linger():
    """Widens the moments before and after an outside call, so that faults land in them."""
    time.sleep(random.uniform(0.01, 0.1))


@tool(version="1")
def quote(number: int) -> Decimal:
    linger()
    return Decimal(number + 1)


@flow.recorded(writes=[Order.amount], attempts=ATTEMPTS)
def price(order, ctx):
    return Order.amount.set(ctx.call(quote, order.number))


review = flow.gate("review", subject=Order.amount)


def _pay(amount, ctx):
    linger()
    services.pay(amount, ticket=ctx.thread_id, reference=ctx.key)
    linger()
    return Patch()


@flow.non_idempotent()
def pay(order, ctx):
    return _pay(order.amount, ctx)


@flow.non_idempotent(approval=review, probe=lambda order, ctx: Patch() if services.amount_paid(ctx.key) else None)
def pay_approved(order, ctx, amount):
    return _pay(amount.value, ctx)


@flow.pure(attempts=ATTEMPTS)
def paid(order, ctx):
    return Patch()


@flow.idempotent(attempts=ATTEMPTS)
def mail(order, ctx):
    services.send_mail(f"Paid {order.amount}", ticket=ctx.thread_id, key=ctx.key)
    linger()
    return Patch()


@flow.pure(attempts=ATTEMPTS)
def book(order, ctx):
    return Patch()


@flow.pure(attempts=ATTEMPTS)
def close(order, ctx):
    return Patch()


@flow.route(price, review=review, pay=pay)
def every_third(order, ctx):
    return Choice("pay" if order.number % 3 else "review", because="every third order is reviewed")


flow.chain(START, price)
flow.outcomes(review, approved=pay_approved, rejected=END)
flow.chain(pay, paid)
flow.chain(pay_approved, paid)
flow.fork(paid, to=[mail, book], join=close)
flow.chain(mail, close)
flow.chain(book, close, END)
