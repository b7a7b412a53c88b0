"""A payment under a rate and a limit for each vendor. It appends when it was in the service to calls.txt."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from vidima import END, START, Flow, Input, Limit, Patch, State

RATE, PER_SECONDS = 5, 0.4
ERP = Limit("erp", rate=RATE, per=timedelta(seconds=PER_SECONDS))
VENDOR = Limit("vendor", at_once=1, key=lambda bill: bill.vendor)


class Bill(State):
    name: Input[str]
    vendor: Input[str]


def note(bill, what):
    with Path("calls.txt").open("a") as file:
        file.write(f"{time.monotonic()} {what} {bill.vendor} {bill.name}\n")


def paying(kind):
    flow = Flow(f"limited.{kind}", Bill)

    @getattr(flow, kind)(limits=[ERP, VENDOR])
    def pay(bill, ctx):
        note(bill, "began")
        if bill.name == "killed":
            note(bill, "ended")
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        while Path(f"hold-{bill.name}-pay").exists():
            time.sleep(0.05)
        note(bill, "ended")
        return Patch()

    flow.chain(START, pay, END)
    return flow


idempotent, non_idempotent = paying("idempotent"), paying("non_idempotent")
