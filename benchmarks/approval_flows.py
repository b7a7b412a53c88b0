"""The flows of benchmarks/approval.py: a slow call, and a payment that writes down when it started."""

import time
from pathlib import Path

from vidima import END, START, Approved, Context, Flow, Input, Patch, State


class Work(State):
    name: Input[str]


slow, payment = Flow("slow", Work), Flow("payment", Work)
review = payment.gate("review", subject=Work.name)


@slow.recorded()
def call(work: Work, ctx: Context) -> Patch:
    time.sleep(120)
    return Patch()


@payment.non_idempotent(approval=review)
def pay(work: Work, ctx: Context, approved: Approved[str]) -> Patch:
    with Path("paid.txt").open("a") as paid:
        paid.write(f"{time.time()}\n")
    return Patch()


slow.chain(START, call, END)
payment.chain(START, review)
payment.outcomes(review, approved=pay, rejected=END)
payment.chain(pay, END)
