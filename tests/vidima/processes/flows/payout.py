"""A flow that writes down each run of a node, and can be held inside any of them.

A node appends "<name> <node>" to journal.txt, then waits for as long as the file hold-<name>-<node> exists.
"""

import time
from pathlib import Path

from vidima import END, START, Choice, Flow, Input, Patch, Replace, State


class Payout(State):
    name: Input[str]
    needs_review: Input[bool] = Input(False)
    amount: Replace[int]


flow = Flow("payout", Payout)


def note(name, node):
    with Path("journal.txt").open("a") as journal:
        journal.write(f"{name} {node}\n")
    while Path(f"hold-{name}-{node}").exists():
        time.sleep(0.02)


@flow.pure(writes=[Payout.amount])
def price(payout, ctx):
    note(payout.name, "price")
    return Payout.amount.set(5)


@flow.recorded()
def look_up(payout, ctx):
    note(payout.name, "look_up")
    return Patch()


review = flow.gate("review", subject=Payout.amount)


@flow.non_idempotent()
def pay(payout, ctx):
    note(payout.name, "pay")
    return Patch()


@flow.idempotent()
def notify(payout, ctx):
    note(payout.name, "notify")
    return Patch()


@flow.route(look_up, review=review, pay=pay)
def after_look_up(payout, ctx):
    return Choice("review" if payout.needs_review else "pay", because="as asked")


flow.chain(START, price, look_up)
flow.outcomes(review, approved=pay, rejected=END)
flow.chain(pay, notify, END)
