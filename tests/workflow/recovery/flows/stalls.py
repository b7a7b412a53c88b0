"""Flows whose first attempt hangs until the file hold-<name>-act is gone, and a worker that freezes holding a lock.

A thread named `killed` kills its worker instead.
"""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from vidima import END, START, Flow, Input, Patch, State
from workflow.runtime import failpoints


class Stall(State):
    name: Input[str]


def hanging(kind):
    flow = Flow(f"hang.{kind}", Stall)

    @getattr(flow, kind)(timeout=timedelta(seconds=2))
    def act(stall, ctx):
        if stall.name == "killed" and ctx.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while ctx.attempt == 1 and Path(f"hold-{stall.name}-act").exists():
            with suppress(Exception):  # as careless code does, and a timeout must get past it
                time.sleep(0.05)
        return Patch()

    flow.chain(START, act, END)
    return flow


pure, recorded, idempotent, non_idempotent = map(hanging, ("pure", "recorded", "idempotent", "non_idempotent"))


def freeze_with_the_lock(point, run):
    from workflow.store.transaction import change

    order = Path("freeze")
    if point == failpoints.Point.BEFORE_COMMIT and run.changeset.steps and order.exists():
        order.rename("frozen")
        change(run.thread.id, lambda _: signal.raise_signal(signal.SIGSTOP))


failpoints.hook = freeze_with_the_lock
