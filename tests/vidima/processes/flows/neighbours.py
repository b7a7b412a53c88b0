"""Flows of one node, which writes down its process and then does what the input `does` says, on its first attempt.

It appends "<name> <pid>" to visits.txt. Then, unless it is stuck, it waits while the file hold-<name>-act exists.
"""

import ctypes
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from django.db import connection, transaction

from vidima import END, START, Flow, Input, Patch, State
from workflow.models import Pause


class Visit(State):
    name: Input[str]
    does: Input[str] = Input("")


def block_in_c(library):
    """Locking a plain mutex twice never returns, and no signal ends the wait. PyDLL keeps the interpreter lock."""
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        library(None).pthread_mutex_lock(mutex)


def query():
    assert not Pause.objects.exists()
    with transaction.atomic():
        Pause.objects.count()


def keep_session():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(16)")


ACTS = {
    "": lambda: None,
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "block": lambda: block_in_c(ctypes.CDLL),
    "freeze": lambda: block_in_c(ctypes.PyDLL),
    "query": query,
    "keep_session": keep_session,
}


def flow_for(name, kind, *, is_gated=False, **options):
    flow = Flow(name, Visit)

    gate = flow.gate("gate", subject=Visit.name) if is_gated else None

    @getattr(flow, kind)(**options)
    def act(visit, ctx):
        with Path("visits.txt").open("a") as visits:
            visits.write(f"{visit.name} {os.getpid()}\n")
        if ctx.attempt == 1:
            ACTS[visit.does]()
        while Path(f"hold-{visit.name}-act").exists():
            time.sleep(0.1)
        return Patch()

    flow.chain(START, gate or act)
    flow.chain(act, END)
    if gate:
        flow.outcomes(gate, approved=act, rejected=END)
    return flow


SOON = timedelta(seconds=0.5)
look_up = flow_for("look_up", "recorded", attempts=1)
alone = flow_for("alone", "recorded", isolated=True)
pay = flow_for("pay", "non_idempotent")
reviewed = flow_for("reviewed", "non_idempotent", is_gated=True)
quick_look_up = flow_for("quick_look_up", "recorded", timeout=SOON)
quick_pay = flow_for("quick_pay", "non_idempotent", timeout=SOON)
