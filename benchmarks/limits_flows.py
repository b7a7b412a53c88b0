"""A call under a rate and a limit for each vendor. It appends when it was in the service to calls.txt."""

import os
import time
from datetime import timedelta
from pathlib import Path

from vidima import END, START, Flow, Input, Limit, Patch, State

ERP = Limit("erp", rate=int(os.environ["ERP_RATE"]), per=timedelta(seconds=1))
VENDOR = Limit("vendor", at_once=1, key=lambda bill: bill.vendor)


class Bill(State):
    vendor: Input[int]


flow = Flow("limited", Bill)


@flow.idempotent(limits=[ERP, VENDOR])
def book(bill, ctx):
    began = time.monotonic()
    time.sleep(0.05)
    with Path("calls.txt").open("a") as file:
        file.write(f"{began} {time.monotonic()} {bill.vendor}\n")
    return Patch()


flow.chain(START, book, END)
