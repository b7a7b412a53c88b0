"""What a worker does with a message."""

import contextlib
import os
import secrets
import socket
import time
from uuid import UUID

from workflow.config import config
from workflow.engine.definitions import code_for
from workflow.engine.reading import NoSuchThread
from workflow.engine.shutdown import stopping
from workflow.engine.store import DatabaseStore
from workflow.rules.claiming import claim, postpone
from workflow.rules.jobs import Job, Worker
from workflow.rules.run import Run
from workflow.running.driver import drive, worker_for
from workflow.running.performer import Performer


def drive_thread(thread_id: UUID) -> None:
    """Run what is due in a thread, for one time slice. Where nothing is due, nothing happens."""
    if stopping.is_set():
        return
    store, name = DatabaseStore(thread_id), f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
    slice_ends = time.monotonic() + config().slice_seconds

    def begin(run: Run) -> tuple[Performer, Worker, Job | None] | None:
        if (flow := code_for(run.thread.definition_id)) is None:
            postpone(run)
            return None
        performer = Performer(flow, store)
        worker = worker_for(performer, name)
        return performer, worker, claim(run, worker)

    # A message may outlive its thread, or come from another database.
    with contextlib.suppress(NoSuchThread):
        if begun := store.change(begin):
            drive(*begun, may_go_on=lambda: not stopping.is_set() and time.monotonic() < slice_ends)
