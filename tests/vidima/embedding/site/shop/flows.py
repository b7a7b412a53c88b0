from django.db.models import F

from shop.models import Order
from vidima import END, START, Flow, Input, Patch, Replace, State


class Return(State):
    order: Input[int]
    amount: Replace[int]


flow = Flow("returns", Return)


@flow.recorded(writes=[Return.amount])
def price(state, ctx):
    return Return.amount.set(Order.objects.get(id=state.order).total)


sign_off = flow.gate("sign_off", subject=Return.amount)


@flow.non_idempotent(approval=sign_off)
def refund(state, ctx, amount):
    Order.objects.filter(id=state.order).update(refunded=F("refunded") + amount.value)
    return Patch()


flow.chain(START, price, sign_off)
flow.outcomes(sign_off, approved=refund, rejected=END)
flow.chain(refund, END)
