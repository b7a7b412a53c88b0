from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from review.models import UnknownOutcome
from tests.harness import pass_time, run, work
from vidima import END, START, Append, Flow, Input, Patch, Replace, State, Sum


class Line(BaseModel):
    sku: str
    count: int


class Order(State):
    customer: Input[str]
    amount_usd: Input[Decimal]
    receipt: Replace[str]
    warning: Replace[str] = Replace("none")
    lines: Append[Line]
    fees_usd: Sum[Decimal]


@pytest.fixture
def shop(transactional_db):
    """`shop.lose()` gives a thread whose approved payment lost its worker. The probe sees `shop.ledger`."""
    flow, shop = Flow("order", Order), SimpleNamespace(paid=[], ledger={}, compensated=[])
    check = flow.gate("check", subject=Order.amount_usd)

    def find(order, ctx):
        return Order.receipt.set(shop.ledger[ctx.key]) if ctx.key in shop.ledger else None

    @flow.non_idempotent(approval=check, writes=[Order.receipt, Order.warning, Order.lines, Order.fees_usd], probe=find)
    def pay(order, ctx, amount):
        """Pay the supplier."""
        shop.paid.append(ctx.key)
        return Order.receipt.set(f"R-{ctx.attempt}") | Order.lines.add(Line(sku="tea", count=2))

    @flow.pure()
    def compensate(order, ctx):
        shop.compensated.append(ctx.failure)
        return Patch()

    flow.chain(START, check)
    flow.outcomes(check, approved=pay, rejected=END)
    flow.fallback(pay, error=compensate)
    flow.chain(pay, END)
    flow.chain(compensate, END)

    def lose(customer="Maya Lindqvist"):
        thread = run(flow, customer=customer, amount_usd="18.40")
        thread.answer("approved", comment="The invoice matches.")
        worker = thread.claim(flow)
        pass_time(minutes=1)
        work()
        doubt = UnknownOutcome.objects.get(thread_id=thread.id)
        return SimpleNamespace(thread=thread, worker=worker, doubt=doubt, url=f"/reconcile/{doubt.id}/")

    shop.lose = lose
    return shop


@pytest.fixture
def admin(person, client_of):
    return client_of(person("alma", "admin"))
